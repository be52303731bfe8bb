//! Telling a program that repeats itself from one that does not.
//!
//! Trading idle segments for new ones keeps a pool small, but a loop would trade the same memory for
//! ever. There, growing once is the better bargain. A large request is *familiar* if its stream has
//! asked for that size before with just as many bytes live.

/// More large requests than a step of any model makes.
const REMEMBERED_REQUESTS: usize = 1 << 16;

/// So many familiar requests in a row are a step that repeats, and not just a layer.
const LONG_STREAK: usize = 128;

/// Eight bits for each request, so that at most one new request in twenty seems familiar.
const WORDS: usize = REMEMBERED_REQUESTS / 8;

#[derive(Debug)]
pub struct LoopDetector {
    /// A Bloom filter, with both of a request's bits in one word.
    seen: Box<[u64]>,
    distinct: usize,
    /// How many of the latest requests were familiar.
    streak: usize,
}

impl Default for LoopDetector {
    fn default() -> Self {
        Self { seen: vec![0; WORDS].into(), distinct: 0, streak: 0 }
    }
}

impl LoopDetector {
    /// Notes a large request from a stream that has `live` bytes in large blocks.
    #[inline]
    pub fn note(&mut self, size: usize, live: usize) {
        let mix = |word: u64| (word ^ word >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let hash = mix(mix(size as u64) ^ live as u64);
        let bits = 1 << (hash >> 58) | 1 << (hash >> 52 & 63);
        let word = &mut self.seen[(hash >> 32) as usize % WORDS];
        if *word & bits == bits {
            self.streak += 1;
        } else if self.distinct < REMEMBERED_REQUESTS {
            *word |= bits;
            (self.distinct, self.streak) = (self.distinct + 1, 0);
        } else {
            *self = Self::default();
        }
    }

    /// Whether a long run of requests, or half of all that there have been, has just been repeated.
    pub fn is_looping(&self) -> bool {
        self.streak > LONG_STREAK.min(self.distinct / 2)
    }
}
