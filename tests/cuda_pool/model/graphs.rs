//! Captures, through a pool's stream or behind the pool's back, and their launches.

use std::slice::Iter;

use tensalloc::cuda::Graph;
use tensalloc::internal::cuda::{CaptureMode, GraphExec};

use super::streams::{Kind, OWN};
use super::{Step, World};

enum Exec {
    Own(Graph),
    Foreign(GraphExec),
}

pub struct Recorded {
    exec: Exec,
    slot: usize,
    blocks: Vec<usize>,
}

impl World<'_> {
    /// Takes the next few steps with `slot` capturing.
    pub fn capture(&mut self, slot: usize, argument: usize, steps: &mut Iter<'_, Step>) {
        let line = &self.lines[slot];
        if line.captured.is_some() || !line.goes_by_handle() {
            return;
        }
        let mut blocks = Vec::new();
        let mut record = |world: &mut Self| {
            world.lines[slot].captured = Some(Vec::new());
            // The pool must have met a capture, or it may wait for the whole device.
            if slot >= OWN {
                world.meet(slot);
            }
            // Half of the steps are on the capturing stream.
            let redirect = |step: &Step| {
                [step[0], if step[1] < 128 { slot as u8 } else { step[1] }, step[2], step[3]]
            };
            let inner: Vec<Step> = steps.take(argument % 24).map(redirect).collect();
            world.take_steps(&mut inner.iter(), usize::MAX);
            blocks = world.lines[slot].captured.take().unwrap();
        };
        let exec = match &line.kind {
            Kind::Legacy => return,
            Kind::Counted(stream) => {
                let (stream, sim) = (stream.clone(), self.sim);
                // One failure, as the capture begins or as it ends. Nothing can end it if all fail.
                let failure = self.failure().filter(|_| self.manner >> 5 != 6);
                let (early, late) = if argument < 128 { (failure, None) } else { (None, failure) };
                let injected = sim.stats().injected;
                early.into_iter().for_each(|failure| sim.fail(failure));
                let captured = stream.capture(|| {
                    if self.may_fail {
                        sim.stop_failing();
                    }
                    record(self);
                    late.into_iter().for_each(|failure| sim.fail(failure));
                    Ok(())
                });
                if self.may_fail {
                    sim.stop_failing();
                }
                match captured {
                    Ok((graph, ())) => Exec::Own(graph),
                    Err(error) => return assert!(sim.stats().injected > injected, "{error}"),
                }
            }
            Kind::Raw(_) => {
                let modes = [CaptureMode::Global, CaptureMode::ThreadLocal, CaptureMode::Relaxed];
                line.driver().begin_capture(modes[argument / 24 % 3]).unwrap();
                record(self);
                let graph = self.lines[slot].driver().end_capture().unwrap();
                Exec::Foreign(graph.instantiate().unwrap())
            }
        };
        self.graphs.push(Recorded { exec, slot, blocks });
    }

    fn meet(&self, slot: usize) {
        // SAFETY: the block is freed at once.
        unsafe {
            let block = self.pool.allocate_raw(1, self.lines[slot].driver().handle());
            self.pool.free_raw(block.unwrap_or_default()).unwrap();
        }
    }

    /// Launches a graph behind the work of every stream.
    pub fn launch(&mut self, index: usize) {
        let Some(index) = index.checked_rem(self.graphs.len()) else { return };
        let Recorded { exec, slot, blocks } = &self.graphs[index];
        let line = &self.lines[*slot];
        if self.is_capturing() {
            return;
        }
        // A dropped stream's work has no handle to wait by.
        for context in [0, 7].map(|slot| self.lines[slot].context) {
            context.synchronize().unwrap();
        }
        // SAFETY: no work is pending, and until the launch is done only this line uses the blocks.
        unsafe {
            match exec {
                Exec::Own(graph) => graph.launch(&line.stream()).unwrap(),
                Exec::Foreign(exec) => exec.launch(line.driver()).unwrap(),
            }
        }
        for held in self.blocks.iter_mut().filter(|held| blocks.contains(&held.serial)) {
            (held.launched_on, held.byte) = (Some(line.serial), None);
        }
    }

    pub fn drop_graph(&mut self, index: usize) {
        if let Some(index) = index.checked_rem(self.graphs.len()) {
            self.graphs.swap_remove(index);
        }
    }
}
