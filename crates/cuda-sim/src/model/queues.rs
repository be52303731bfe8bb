//! Queues of work, and the schedule that runs them.
//!
//! Each stream has a queue, as has each branch of a graph.

use std::collections::VecDeque;

use super::clock::{Clock, Point, Stamp};
use super::work::{HostFunction, Work};
use super::{ContextId, Machine};
use crate::config::Schedule;

struct Operation {
    work: Work,
    after: Vec<Stamp>,
    tick: u64,
}

#[derive(Default)]
struct Queue {
    context: ContextId,
    operations: VecDeque<Operation>,
    /// The last operation that was queued.
    tail: Point,
    done: u64,
    /// Its first operation is a host function that has started.
    calling: bool,
    held: bool,
    closed: bool,
}

/// A host function or a destructor, to be run on a thread of its own.
pub struct Job {
    pub function: HostFunction,
    /// The queue that waits for it.
    pub queue: Option<usize>,
}

pub struct Queues {
    all: Vec<Queue>,
    /// Those that have operations.
    busy: Vec<usize>,
    random: fastrand::Rng,
    tick: u64,
    /// The work that the host has proof is complete. It precedes all that is queued from now on.
    pub known: Clock,
    /// Jobs that are due to start.
    pub jobs: Vec<Job>,
    /// Jobs that have started and not ended.
    pub running_jobs: usize,
    /// Queued operations that can start a job.
    pub queued_jobs: usize,
}

impl Queues {
    pub fn new(seed: u64) -> Self {
        let (random, known) = (fastrand::Rng::with_seed(seed), Clock::default());
        Self {
            all: vec![],
            busy: vec![],
            random,
            tick: 0,
            known,
            jobs: vec![],
            running_jobs: 0,
            queued_jobs: 0,
        }
    }

    /// Starts a queue. It continues one that is closed and known to be empty, to keep clocks short.
    pub fn open(&mut self, context: ContextId) -> usize {
        let spare =
            |it: &Queue| it.closed && it.operations.is_empty() && self.known.covers(it.tail.stamp);
        let index = self.all.iter().position(spare).unwrap_or(self.all.len());
        if index == self.all.len() {
            self.all.push(Queue::default());
        }
        let queue = &mut self.all[index];
        (queue.context, queue.closed, queue.tail.stamp.queue) = (context, false, index);
        index
    }

    pub fn close(&mut self, queue: usize) {
        (self.all[queue].closed, self.all[queue].held) = (true, false);
    }

    pub fn hold(&mut self, queue: usize, held: bool) {
        self.all[queue].held = held;
    }

    pub fn release_all(&mut self) {
        self.all.iter_mut().for_each(|queue| queue.held = false);
    }

    pub fn tick(&mut self) {
        self.tick += 1;
    }

    pub fn tail(&self, queue: usize) -> &Point {
        &self.all[queue].tail
    }

    /// The ends of the queues of a context, or of all.
    pub fn tails(&self, context: Option<ContextId>) -> Vec<Point> {
        let queues =
            self.all.iter().filter(|queue| context.is_none_or(|context| context == queue.context));
        queues.map(|queue| queue.tail.clone()).collect()
    }

    pub fn is_done(&self, stamp: Stamp) -> bool {
        stamp.number == 0 || self.all[stamp.queue].done >= stamp.number
    }

    pub fn pending(&self) -> usize {
        self.busy.iter().map(|&queue| self.all[queue].operations.len()).sum()
    }

    fn first_ready(&self, queue: usize) -> Option<&Operation> {
        let queue = &self.all[queue];
        let first = queue.operations.front().filter(|_| !queue.held && !queue.calling)?;
        first.after.iter().all(|&stamp| self.is_done(stamp)).then_some(first)
    }

    /// Completes the first operation of a queue.
    pub fn finish(&mut self, index: usize) {
        let queue = &mut self.all[index];
        queue.operations.pop_front();
        (queue.done, queue.calling) = (queue.done + 1, false);
        if queue.operations.is_empty() {
            self.busy.retain(|&busy| busy != index);
        }
    }
}

impl Machine {
    /// Checks `work` and queues it, behind the queue's earlier work and `after`.
    pub(super) fn submit(&mut self, index: usize, mut work: Work, after: &[Point]) {
        let mut tail = std::mem::take(&mut self.queues.all[index].tail);
        tail.stamp.number += 1;
        tail.clock.add(tail.stamp);
        tail.clock.join(&self.queues.known);
        after.iter().for_each(|point| tail.clock.join(&point.clock));
        self.admit(&mut work, &tail);

        let queues = &mut self.queues;
        queues.queued_jobs += usize::from(work.starts_jobs());
        let queue = &mut queues.all[index];
        if queue.operations.is_empty() {
            queues.busy.push(index);
        }
        let after = after.iter().map(|point| point.stamp).collect();
        queue.operations.push_back(Operation { work, after, tick: queues.tick });
        queue.tail = tail;
    }

    /// Runs what the schedule says is due.
    pub fn progress(&mut self) {
        let now = self.queues.tick;
        match self.config.schedule {
            Schedule::Eager => self.advance(u64::MAX),
            Schedule::Manual => while self.step(|it| it.work.is_instant()) {},
            Schedule::Lag(lag) => {
                while self.step(|it| it.work.is_instant() || now - it.tick >= lag) {}
            }
            // Most calls run nothing, so that work piles up; a few run it all, so that the pile is bounded.
            Schedule::Random => match self.queues.random.u64(..64) {
                0 => self.advance(u64::MAX),
                draw @ 1..16 => self.advance(1 + draw % 4),
                _ => {}
            },
        }
    }

    /// Runs up to `operations`, on random queues.
    pub fn advance(&mut self, operations: u64) {
        let _ = (0..operations).all(|_| self.step(|_| true));
    }

    /// Runs an operation that `goal` needs, held or not. Returns false if it needs a job to end first.
    pub fn step_towards(&mut self, goal: Stamp) -> bool {
        if self.config.schedule == Schedule::Random
            && self.queues.random.bool()
            && self.step(|_| true)
        {
            return true;
        }
        let mut index = goal.queue;
        while let Some(&needed) =
            self.queues.all[index].operations[0].after.iter().find(|&&it| !self.queues.is_done(it))
        {
            index = needed.queue;
        }
        let free = !self.queues.all[index].calling;
        if free {
            self.queues.hold(index, false);
            self.run_first(index);
        }
        free
    }

    /// Runs one operation that is ready and `due`, if there is one.
    fn step(&mut self, due: impl Fn(&Operation) -> bool) -> bool {
        let queues = &mut self.queues;
        if queues.busy.is_empty() {
            return false;
        }
        let (before, from) = queues.busy.split_at(queues.random.usize(..queues.busy.len()));
        let ready = from
            .iter()
            .chain(before)
            .copied()
            .find(|&queue| queues.first_ready(queue).is_some_and(&due));
        ready.map(|queue| self.run_first(queue)).is_some()
    }

    fn run_first(&mut self, index: usize) {
        let work = std::mem::replace(&mut self.queues.all[index].operations[0].work, Work::Marker);
        self.queues.queued_jobs -= usize::from(work.starts_jobs());
        match self.perform(work) {
            Some(function) => {
                self.queues.all[index].calling = true;
                self.queues.jobs.push(Job { function, queue: Some(index) });
            }
            None => self.queues.finish(index),
        }
    }
}
