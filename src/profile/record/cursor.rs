//! Hands out the bytes of a heap recording, and says who may set it up or take it down.
//!
//! Both are in one word, so that a writer learns in one step that the file is open, where to
//! write, and that the file will stay mapped until it is done.
//!
//! ```text
//! Idle --claim--> Owned --open--> Open --close--> Closed --reclaim--> Owned --release--> Idle
//! ```

use crate::sync::{Acquire, AtomicU64, Relaxed, Release, const_fn};

/// Bits 0 to 39 are the next offset, 40 to 61 count live reservations, and the rest is the phase.
#[derive(Clone, Copy)]
struct State(u64);

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Idle,
    Owned,
    Open,
    Closed,
}

impl State {
    const IDLE: Self = Self(0);
    const WRITER: u64 = 1 << 40;
    const PHASE: u64 = 1 << 62;

    fn offset(self) -> u64 {
        self.0 % Self::WRITER
    }

    fn writers(self) -> u64 {
        self.0 % Self::PHASE / Self::WRITER
    }

    fn is(self, phase: Phase) -> bool {
        self.0 / Self::PHASE == phase as u64
    }

    fn with_phase(self, phase: Phase) -> Self {
        Self(self.0 % Self::PHASE + phase as u64 * Self::PHASE)
    }

    fn with_writer_of(self, bytes: u8) -> Self {
        Self(self.0 + Self::WRITER + u64::from(bytes))
    }
}

/// The position and phase of a recording.
///
/// If one reservation happens before another, its offset is lower. That is what keeps a free ahead
/// of the allocation that reuses its address. Callers close the cursor well before 2^40 bytes.
pub struct Cursor {
    state: AtomicU64,
}

#[allow(clippy::new_without_default, reason = "it lives in a static")]
impl Cursor {
    const_fn! {
        /// An idle cursor.
        pub fn new() -> Self {
            Self { state: AtomicU64::new(State::IDLE.0) }
        }
    }

    /// Makes the caller the owner of an idle cursor, or returns `false`.
    pub fn claim(&self) -> bool {
        self.advance(Phase::Idle, |state| state.with_phase(Phase::Owned)).is_some()
    }

    /// Lets writers in, starting at `offset`. For the owner, which it then no longer is.
    pub fn open(&self, offset: u32) {
        // Release: pairs with the Acquire in `advance`, and publishes the file.
        self.state.store(State(offset.into()).with_phase(Phase::Open).0, Release);
    }

    /// Whether a reservation would succeed.
    #[inline]
    pub fn is_open(&self) -> bool {
        // Acquire: pairs with the Release in `open`, for what is read before reserving.
        State(self.state.load(Acquire)).is(Phase::Open)
    }

    /// The next `bytes`, if the cursor is open.
    pub fn reserve(&self, bytes: u8) -> Option<Reservation<'_>> {
        let before = self.advance(Phase::Open, |state| state.with_writer_of(bytes))?;
        Some(Reservation { cursor: self, offset: before.offset() })
    }

    /// The last `bytes`, if the cursor is open. It is closed afterwards.
    pub fn close(&self, bytes: u8) -> Option<Reservation<'_>> {
        let before = self
            .advance(Phase::Open, |state| state.with_writer_of(bytes).with_phase(Phase::Closed))?;
        Some(Reservation { cursor: self, offset: before.offset() })
    }

    /// Makes the caller the owner of a closed cursor, or returns `false`. Calls `wait` until the
    /// last reservation is dropped.
    pub fn reclaim(&self, wait: impl Fn()) -> bool {
        if self.advance(Phase::Closed, |state| state.with_phase(Phase::Owned)).is_none() {
            return false;
        }
        // Acquire: pairs with the Release in `Reservation::drop`.
        while State(self.state.load(Acquire)).writers() > 0 {
            wait();
        }
        true
    }

    /// Makes the cursor idle. For the owner, or for the only thread of a forked child.
    pub fn release(&self) {
        // Release: pairs with the next owner's Acquire in `advance`.
        self.state.store(State::IDLE.0, Release);
    }

    /// Applies `change` if the phase is `from`, and returns the state before.
    fn advance(&self, from: Phase, change: impl Fn(State) -> State) -> Option<State> {
        // Acquire: pairs with the Release in `open` and in `release`.
        let update = |word| State(word).is(from).then(|| change(State(word)).0);
        self.state.fetch_update(Acquire, Relaxed, update).ok().map(State)
    }
}

/// Bytes that one writer has to itself. The cursor cannot be reclaimed while this lives.
pub struct Reservation<'a> {
    cursor: &'a Cursor,
    /// Where they start.
    pub offset: u64,
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        // Release: pairs with the Acquire in `reclaim`, so the write is over before the unmapping.
        self.cursor.state.fetch_sub(State::WRITER, Release);
    }
}
