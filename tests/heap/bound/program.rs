//! Programs made from a seed: phases that each allocate a few kinds of block side by side.

use fastrand::Rng;

use crate::model::fake::{GIB, KIB, MIB};

/// NumPy asks for huge pages under an array of this size or more.
pub const NUMPY_ADVISES: usize = 4 * MIB;

/// What a program writes of a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Touch {
    Nothing,
    All,
    /// All of it with zeros, as `torch.zeros` does.
    Zeros,
    /// One part in so many from its start, as of a buffer.
    Head(usize),
    /// The same at its end, as of a stack.
    Tail(usize),
    /// The same from the start of each of 16 rows, as of a KV cache.
    Rows(usize),
    /// One page in so many, at random, as of a hash table.
    Scattered(usize),
}

/// The blocks that one line of a program allocates.
#[derive(Clone, Copy, Debug)]
pub struct Kind {
    pub size: usize,
    /// Whether each has a size of its own, up to twice `size`.
    pub varies: bool,
    pub zeroed: bool,
    pub touch: Touch,
    /// Whether all of it is read.
    pub is_read: bool,
    /// Whether the program asks for huge pages under it.
    pub is_advised: bool,
    /// Whether `realloc` doubles it, once the next few blocks are in its way.
    pub grows: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Lifetime {
    Program,
    Phase,
    /// As `Phase`, but one block in so many stays.
    Survivors(usize),
    /// Each new block replaces one of so many.
    Churn(usize),
}

#[derive(Clone, Debug)]
pub struct Phase {
    pub kinds: Vec<Kind>,
    /// How many blocks of each kind it allocates.
    pub rounds: usize,
    pub lifetime: Lifetime,
    /// The threads that take turns at its calls.
    pub threads: usize,
    /// The seconds for which it then computes.
    pub seconds: u64,
    /// Whether it allocates all its blocks before it writes any, which it then does from the last.
    pub writes_late: bool,
}

#[derive(Clone, Debug)]
pub struct Program {
    pub seed: u64,
    pub has_few_mappings: bool,
    /// Whether the kernel keeps from it what is resident.
    pub is_sandboxed: bool,
    /// The bytes that it writes between two looks of the reclaimer's.
    pub pace: usize,
    pub phases: Vec<Phase>,
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

impl Kind {
    fn random(rng: &mut Rng) -> Self {
        let octave = if rng.u8(..6) == 0 { 64 << rng.u8(..8) } else { (16 * KIB) << rng.u8(..15) };
        let size = if rng.bool() { octave } else { rng.usize(octave..2 * octave) };
        let one_in = pick(rng, &[2, 3, 8, 32, 256]);
        let partial =
            [Touch::Head, Touch::Tail, Touch::Rows, Touch::Scattered].map(|it| it(one_in));
        let whole = pick(rng, &[Touch::All, Touch::Zeros]);
        let touches = [Touch::Nothing, whole, whole, pick(rng, &partial), pick(rng, &partial)];
        let (touch, zeroed, grows) = (pick(rng, &touches), rng.u8(..3) == 0, rng.u8(..6) == 0);
        // A program that asks for huge pages and then hardly writes them has made its own wrong guess.
        let may_advise = size >= NUMPY_ADVISES && matches!(touch, Touch::Nothing | Touch::All);
        let (varies, is_read, is_advised) =
            (rng.bool(), zeroed && rng.bool(), may_advise && rng.bool());
        Self { size, varies, zeroed, touch, is_read, is_advised, grows }
    }

    /// The most that one block takes.
    fn most(&self) -> usize {
        self.size << (u8::from(self.varies) + u8::from(self.grows))
    }
}

impl Phase {
    fn random(rng: &mut Rng) -> Self {
        let kinds: Vec<_> = (0..pick(rng, &[1, 1, 2, 3])).map(|_| Kind::random(rng)).collect();
        let bytes = pick(rng, &[64 * MIB, 256 * MIB, GIB, 3 * GIB / 2]);
        let rounds = (bytes / kinds.iter().map(Kind::most).sum::<usize>()).clamp(1, 3000);
        let lifetimes = [
            Lifetime::Program,
            Lifetime::Phase,
            Lifetime::Phase,
            Lifetime::Survivors(pick(rng, &[2, 16, 200])),
            Lifetime::Churn(pick(rng, &[1, 8, 64])),
        ];
        let (lifetime, threads) = (pick(rng, &lifetimes), pick(rng, &[1, 1, 1, 8, 300]));
        let (seconds, writes_late) = (pick(rng, &[0, 0, 0, 2, 12]), rng.u8(..4) == 0);
        Self { kinds, rounds, lifetime, threads, seconds, writes_late }
    }
}

impl Program {
    pub fn new(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let phases = (0..rng.usize(1..=4)).map(|_| Phase::random(rng)).collect();
        let (has_few_mappings, is_sandboxed) = (rng.u8(..5) == 0, rng.u8(..8) == 0);
        let pace = pick(rng, &[3 * MIB, 20 * MIB, usize::MAX]);
        Self { seed, has_few_mappings, is_sandboxed, pace, phases }
    }
}
