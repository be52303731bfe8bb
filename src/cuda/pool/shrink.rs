//! Giving memory back to the driver.

use super::Shared;
use super::mark::Mark;
use super::pieces::{Status, Zone};
use super::state::State;

impl State {
    /// Unmaps the addresses that moved memory has left, where their work is done. It goes from the
    /// oldest on, and gives up after `most` that must stay.
    pub fn unmap_vacated(&mut self, most: usize) {
        let mark_of = |state: &Self, id| match state.pieces[id].status {
            Status::Vacated(mark) => mark,
            status => unreachable!("a vacated piece is {status:?}"),
        };
        let (mut polled, mut staying) = (Vec::new(), Vec::new());
        while staying.len() < most
            && let Some(id) = self.vacated.pop_front()
        {
            let mark = mark_of(self, id);
            if !self.order.is_done(mark) && !polled.contains(&mark.lane) {
                polled.push(mark.lane);
                let _ = self.order.fence_own(mark.lane);
                self.poll(mark.lane);
            }
            let (start, size) = (self.pieces[id].start, self.pieces[id].size);
            // SAFETY: the mark follows every use of these addresses.
            if self.order.is_done(mark) && unsafe { self.backing.unmap(start, size) }.is_ok() {
                self.pieces.put(id, Status::Hole);
            } else {
                staying.push(id);
            }
        }
        staying.into_iter().rev().for_each(|id| self.vacated.push_front(id));
    }

    /// Releases all that is known to be idle, and says how many bytes.
    pub fn give_back(&mut self) -> usize {
        self.gather(None);
        self.unmap_vacated(usize::MAX);
        let released = self.release_idle();
        self.backing.flush();
        released
    }

    /// Releases each unit that is free and whose work is done, and says how many bytes.
    pub fn release_idle(&mut self) -> usize {
        let before = self.backing.reserved - self.backing.paused;
        let runs =
            Zone::ALL.map(|zone| self.pieces.runs(zone, usize::MAX, |mark| mark == Mark::DONE));
        // Such a run is one piece. It keeps its number while it is cut from the end.
        for run in runs.into_iter().flatten().collect::<Vec<_>>() {
            for unit in self.backing.units_in(run.range()).collect::<Vec<_>>().into_iter().rev() {
                // SAFETY: the unit's work is done.
                if unsafe { self.backing.release(unit.start) }.is_ok() {
                    let id = self.pieces.take_range(run.first, unit);
                    match self.backing.range() {
                        Some(_) => self.pieces.put(id, Status::Hole),
                        None => self.pieces.remove(id),
                    }
                }
            }
        }
        before - (self.backing.reserved - self.backing.paused)
    }
}

impl Shared {
    /// Waits for every pending free that can be waited for, then releases all idle memory.
    ///
    /// The lock is not held while the host waits, since a host callback may be freeing a block.
    pub fn shrink(&self) -> usize {
        let Ok(mut state) = self.lock() else {
            return 0;
        };
        state.order.ids().for_each(|lane| state.drain(lane, true));
        state.gather(None);
        let events = state.order.last_events();
        let may_be_capturing = state.order.may_be_capturing() || state.device_events.captures > 0;
        let unproven = state.order.end_epochs_that_await_device();
        let mut devices = [&[self.context], &state.strangers[..]].concat();
        devices.retain(|&device| {
            let is_there =
                |mark: &Mark| state.order[mark.lane].context.is_none_or(|it| it == device);
            unproven.iter().any(is_there)
        });
        drop(state);

        for event in events {
            // The queries below decide what is complete.
            let _ = event.synchronize();
        }
        let is_proven = devices.iter().all(|device| {
            device.synchronize_beside_captures().is_ok()
                || !may_be_capturing && device.synchronize().is_ok()
        });

        let Ok(mut state) = self.lock() else {
            return 0;
        };
        if is_proven {
            state.complete(unproven);
        }
        state.give_back()
    }
}
