//! Makes a problem of any bytes, and holds the planner's answers to those of `naive`.

pub mod naive;

use std::ops::ControlFlow;
use std::time::Duration;

use tensalloc::plan::{Buffer, Flaw, Plan, PlanError, Problem};

/// The bytes that describe one buffer.
pub type Seed = [u8; 6];

/// With no more buffers than this, every order of them is tried.
const MOST_FOR_BRUTE_FORCE: usize = 6;

/// Returns what happened, so that a test can see that the rare things do.
pub fn run(style: u8, seeds: &[Seed]) -> Vec<&'static str> {
    let buffers = decode(style, seeds);
    let hostile = is_hostile(style);
    let planned = Problem::new(buffers.clone()).and_then(|it| Ok((it.greedy()?, it)));
    let (greedy, problem) = match planned {
        Ok(planned) => planned,
        Err(PlanError::Buffer { index, flaw }) if hostile => {
            assert!(index < buffers.len() && flaw != Flaw::NotInPlace);
            return vec!["a refusal"];
        }
        Err(error) => panic!("{error} for {buffers:?}"),
    };
    assert_sound(&buffers, &greedy);
    assert_eq!(problem.greedy().as_ref(), Ok(&greedy));

    let has_chains = buffers.iter().any(|buffer| buffer.overwrites.is_some());
    let exact = !has_chains && !hostile && buffers.len() <= MOST_FOR_BRUTE_FORCE;
    let budget = if exact { Duration::MAX } else { Duration::from_millis(1) };
    let mut plan = greedy.clone();
    problem.improve(&mut plan, budget, |_| ControlFlow::Continue(())).unwrap();
    assert_sound(&buffers, &plan);
    assert!(plan.total() <= greedy.total());
    if exact {
        let least = naive::least_total(&buffers);
        assert!(plan.is_optimal() && plan.lower_bound() <= least, "{buffers:?}");
        assert!(plan.total() - least < naive::shared_alignment(&buffers), "{buffers:?}");
    }
    let events = [
        (has_chains, "a chain"),
        (exact && plan.total() < greedy.total(), "an improvement"),
        (exact && plan.total() - plan.lower_bound() >= 64, "a proof above the bound"),
    ];
    let mut events: Vec<_> = events.into_iter().filter(|it| it.0).map(|it| it.1).collect();
    events.extend(seeds.iter().take(4).map(|seed| disturb(&problem, &plan, seed)));
    events
}

pub fn assert_sound(buffers: &[Buffer], plan: &Plan) {
    assert_eq!(naive::total(buffers, plan.offsets()), Some(plan.total()), "{buffers:?}");
    assert!((naive::peak(buffers)..=plan.total()).contains(&plan.lower_bound()), "{buffers:?}");
}

/// Moves one buffer to the edge of another, where the checker must agree with the naive one.
fn disturb(
    problem: &Problem,
    plan: &Plan,
    &[moved, other, side, nudge, ..]: &Seed,
) -> &'static str {
    let (buffers, mut offsets) = (problem.buffers(), plan.offsets().to_vec());
    let [moved, other] = [moved, other].map(|index| usize::from(index) % buffers.len());
    let edge = match side % 2 {
        0 => offsets[other] + naive::extent(&buffers[other]),
        _ => offsets[other].wrapping_sub(naive::extent(&buffers[moved])),
    };
    offsets[moved] = edge.wrapping_add(u64::from(nudge % 3)).wrapping_sub(1);
    let expected = naive::total(buffers, &offsets);
    let checked = problem.check(offsets.clone());
    assert_eq!(checked.as_ref().ok().map(Plan::total), expected, "{buffers:?} at {offsets:?}");
    match checked {
        Ok(mut plan) => {
            // The search may start from any plan.
            let budget = Duration::from_millis(1);
            problem.improve(&mut plan, budget, |_| ControlFlow::Continue(())).unwrap();
            assert_sound(buffers, &plan);
            "a harmless move"
        }
        Err(PlanError::Overlap(..)) => "an overlap",
        Err(_) => "a misplaced buffer",
    }
}

/// Whether the buffers may be invalid, or near the limits of 64 bits.
fn is_hostile(style: u8) -> bool {
    style >= 224
}

/// The bits of `style` turn on mixed alignments, a shared one, padding, overwrites and long lives.
fn decode(style: u8, seeds: &[Seed]) -> Vec<Buffer> {
    let [mixed, shared, padded, chained, long] = [0, 1, 2, 3, 4].map(|bit| style >> bit & 1 == 1);
    let (grain, times) = (if shared { 64 } else { 1 }, 2 + seeds.len() as u64);
    let (mut buffers, mut open) = (Vec::<Buffer>::new(), Vec::new());
    for seed in seeds {
        let [start, length, size, alignment, padding, kind] = seed.map(u64::from);
        let length = 1 + length % if long { times } else { 4 };
        let lower = start % times;
        let mut buffer = Buffer::new(lower..lower + length, size % 16 * grain + size / 240);
        buffer.alignment =
            grain * if mixed { [1, 1, 2, 3, 4, 8][alignment as usize % 6] } else { 1 };
        buffer.padding = if padded { padding % 4 } else { 0 };
        if chained && kind % 2 == 0 && !open.is_empty() {
            let (index, inset) = open.swap_remove(start as usize % open.len());
            let older: Buffer = buffers[index];
            let lower = (older.upper - kind / 2 % 2).max(older.lower + 1);
            let offset = padding % (older.size / grain + 1) * grain;
            let size = buffer.size.min(older.size - offset);
            let fits = u64::is_multiple_of(inset + offset, buffer.alignment);
            buffer = Buffer::new(lower..lower + length, size)
                .aligned(if fits { buffer.alignment } else { grain })
                .padded(buffer.padding.min(older.padding))
                .overwriting(index, offset);
            open.push((buffers.len(), inset + offset));
        } else {
            open.push((buffers.len(), 0));
        }
        buffers.push(buffer);
    }
    if is_hostile(style) {
        buffers.iter_mut().zip(seeds).for_each(|(buffer, seed)| spoil(buffer, seed));
    }
    buffers
}

fn spoil(buffer: &mut Buffer, &[other, offset, value, _, _, kind]: &Seed) {
    let edges = [0, 1 << 61, 1 << 62, Problem::MAX_BYTES - 64, Problem::MAX_BYTES, u64::MAX];
    let value = edges[usize::from(value) % edges.len()];
    match kind / 4 {
        0..4 => buffer.size = value,
        4..8 => buffer.alignment = value,
        8 => buffer.padding = value,
        9 => buffer.lower = value,
        10 => buffer.upper = value,
        11 => *buffer = buffer.overwriting(other.into(), value),
        12 => *buffer = buffer.overwriting(usize::from(other % 4), u64::from(offset % 4)),
        _ => {}
    }
}
