//! Records the last step of a trace and replays it, then prints the block beside the live peak, and the
//! time of an allocation and free beside that of the heap.
//!
//! ```sh
//! cargo run --release --features plan --example replay_cost benches/traces/*.trace
//! ```

use std::collections::HashSet;
use std::error::Error;
use std::fs::File;
use std::io::BufReader;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tensalloc::plan::Arena;
use tensalloc::profile::{Action, trace::Reader};
use tensalloc::storage::{self, Scope};
use tensalloc::{Storage, Tensalloc};

#[global_allocator]
static ALLOC: Tensalloc = Tensalloc;

const BUDGET: Duration = Duration::from_secs(1);
const ROUNDS: usize = 101;

/// A request's size, or `None` for a free, with the index that the storage is kept at.
type Step = Vec<(usize, Option<usize>)>;

/// The last step's events, without the frees of older blocks, and its peak of live bytes.
fn last_step(path: &str) -> Result<(Step, u64), Box<dyn Error>> {
    let (mut step, mut own, mut live, mut peak) = (Step::new(), HashSet::new(), 0, 0);
    for event in Reader::new(BufReader::new(File::open(path)?)) {
        match event?.action {
            Action::Step => (step, own, live, peak) = Default::default(),
            Action::Alloc(block) if block.bytes > 0 => {
                own.insert(block.id);
                live += block.bytes;
                peak = live.max(peak);
                step.push((block.slot, Some(block.bytes.try_into()?)));
            }
            Action::Free(block) if own.remove(&block.id) => {
                live -= block.bytes;
                step.push((block.slot, None));
            }
            _ => {}
        }
    }
    Ok((step, peak))
}

/// Returns the storages that outlive the step.
fn play(step: &Step, slots: usize) -> Result<Vec<Option<Storage>>, storage::Error> {
    let (mut held, builder) = (vec![None; slots], Storage::builder());
    for &(slot, size) in step {
        // SAFETY: nothing reads the bytes.
        held[slot] = size.map(|size| unsafe { builder.uninit(size) }).transpose()?;
    }
    Ok(held)
}

fn main() -> Result<(), Box<dyn Error>> {
    println!("requests  block/peak  fell back   ns: heap  heap in a scope  replay");
    for path in std::env::args().skip(1) {
        let (step, peak) = last_step(&path)?;
        let requests = step.iter().filter(|(_, size)| size.is_some()).count().max(1);
        let slots = step.iter().map(|(slot, _)| slot + 1).max().unwrap_or(0);
        let play = || play(&step, slots);

        let mut arena = Arena::new(Arc::new(Tensalloc));
        let replay = arena.record(|_| play()).0.plan(BUDGET)?;
        let mut times = [(); 3].map(|()| Vec::new());
        for _ in 0..ROUNDS {
            for (kind, times) in times.iter_mut().enumerate() {
                let _scope = (kind == 1).then(|| Scope::enter(Arc::new(Tensalloc)));
                let started = Instant::now();
                drop(if kind == 2 { arena.replay(&replay, |_| play())? } else { play() }?);
                times.push(started.elapsed().as_nanos() / requests as u128);
            }
        }
        let [heap, scoped, replayed] = times.map(|mut it| *it.select_nth_unstable(ROUNDS / 2).1);
        let (ratio, stats) = (replay.size() as f64 / peak as f64, replay.stats());
        let missed = stats.deviated + stats.blocked;
        println!("{requests:8}{ratio:12.4}{missed:11}{heap:11}{scoped:17}{replayed:8}  {path}");
    }
    Ok(())
}
