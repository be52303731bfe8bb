//! Where the heap is not ported, nothing is known of what it would reserve.

#[derive(Default)]
pub struct DryRun {}

impl DryRun {
    pub fn on_heap() -> Self {
        Self {}
    }

    pub fn allocate(&mut self, _bytes: u64) -> usize {
        0
    }

    /// # Safety
    ///
    /// None here.
    pub unsafe fn free(&mut self, _address: usize, _bytes: u64) {}

    pub fn reserved(&self) -> Option<u64> {
        None
    }
}
