//! Allocations by their size's power of two.

use serde_json::{Value, json};

/// One for size 0, and one for each bit of a size.
const BANDS: usize = 65;

/// Band `n` holds the sizes under 2ⁿ that no lower band does.
pub fn band(bytes: u64) -> usize {
    (u64::BITS - bytes.leading_zeros()) as usize
}

#[derive(Clone, Copy, Default)]
struct Band {
    count: u64,
    bytes: u64,
    /// Live bytes in this band and those below it, and the most that they have been.
    live_up_to: u64,
    peak_up_to: u64,
}

pub struct Sizes([Band; BANDS]);

impl Default for Sizes {
    fn default() -> Self {
        Self([Band::default(); BANDS])
    }
}

impl Sizes {
    pub fn allocate(&mut self, bytes: u64) {
        let bands = &mut self.0[band(bytes)..];
        bands[0].count += 1;
        bands[0].bytes = bands[0].bytes.saturating_add(bytes);
        for band in bands {
            band.live_up_to += bytes;
            band.peak_up_to = band.peak_up_to.max(band.live_up_to);
        }
    }

    pub fn free(&mut self, bytes: u64) {
        self.0[band(bytes)..].iter_mut().for_each(|band| band.live_up_to -= bytes);
    }

    /// How many blocks `band` and those below it have, and the most bytes that they had live.
    pub fn up_to(&self, band: usize) -> (u64, u64) {
        (self.0[..=band].iter().map(|band| band.count).sum(), self.0[band].peak_up_to)
    }

    /// The bands that have blocks. `at_peak` is the sizes of the blocks alive at the peak.
    pub fn to_json(&self, at_peak: impl Iterator<Item = u64>) -> Value {
        let mut peak = [0; BANDS];
        at_peak.for_each(|bytes| peak[band(bytes)] += bytes);
        let bands = self.0.iter().enumerate().filter(|(_, band)| band.count > 0);
        bands
            .map(|(index, Band { count, bytes, .. })| {
                json!({ "band": index, "count": count, "bytes": bytes, "atPeak": peak[index] })
            })
            .collect()
    }
}
