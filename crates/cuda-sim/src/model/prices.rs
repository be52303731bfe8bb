//! What memory calls cost on an idle H100 (driver 580), in nanoseconds.

const MIB: u64 = 1 << 20;

/// The sizes at which a [`Price`] was measured.
const SIZES: [u64; 5] = [2 * MIB, 8 * MIB, 32 * MIB, 128 * MIB, 1024 * MIB];

pub struct Price([u64; 5]);

pub const CREATE: Price = Price([9_500, 10_700, 11_900, 13_400, 23_400]);
pub const MAP: Price = Price([700, 800, 900, 900, 900]);
/// For each mapping and device: one call over many mappings costs as much as many calls.
pub const SET_ACCESS: Price = Price([26_800, 29_100, 30_800, 30_900, 63_600]);
/// For each mapping.
pub const UNMAP: Price = Price([19_200, 20_000, 21_000, 19_100, 29_100]);
pub const RELEASE: Price = Price([11_800, 16_600, 25_500, 56_500, 374_200]);
pub const ALLOC: Price = Price([44_200, 48_900, 63_500, 60_000, 121_400]);
pub const FREE: Price = Price([36_100, 44_000, 62_200, 87_500, 398_900]);

/// Measured only on a busy card. Freeing a range was not measured, and is taken to cost the same.
pub const RESERVE: u64 = 36_700;
/// Half of a pair of `cuMemAllocAsync` and `cuMemFreeAsync` that does not grow the pool.
pub const POOL_CALL: u64 = 336;

// For each MiB, from calls on 64 MiB.
pub const HOST_ALLOC: u64 = 428_700;
pub const HOST_FREE: u64 = 109_600;
pub const REGISTER: u64 = 16_200;
pub const UNREGISTER: u64 = 17_300;

impl Price {
    /// Linear between the measured sizes, and beyond the largest.
    pub fn at(&self, size: u64) -> u64 {
        let above = SIZES.partition_point(|&measured| measured < size).clamp(1, SIZES.len() - 1);
        let (low, high) = (self.0[above - 1] as f64, self.0[above] as f64);
        let share =
            size.saturating_sub(SIZES[above - 1]) as f64 / (SIZES[above] - SIZES[above - 1]) as f64;
        (low + (high - low) * share) as u64
    }
}

pub fn by_mib(price: u64, size: u64) -> u64 {
    price * size.div_ceil(MIB)
}
