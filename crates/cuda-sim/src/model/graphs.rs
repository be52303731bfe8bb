//! Graphs, their launches, and the user objects that they keep alive.

use std::sync::Arc;

use super::clock::Clock;
use super::events::Record;
use super::memory::Route;
use super::streams::Stream;
use super::{Handle, HostFunction, Job, Machine, Mode, Point, Work};
use crate::status::{Result, Status, require};
use crate::violation::Kind;

/// Captured work. It follows the earlier nodes of its lane.
pub struct Node {
    pub lane: usize,
    pub work: Work,
    /// A node of another lane that it follows too.
    pub after: Option<usize>,
    /// An event outside the graph, whose latest record at the launch it follows.
    pub event: Option<Handle>,
}

#[derive(Clone, Default)]
pub struct Graph {
    pub nodes: Arc<[Node]>,
    /// An entry for each reference that it holds.
    pub objects: Vec<Handle>,
}

#[derive(Clone)]
pub struct Executable {
    graph: Graph,
    /// The queues of lanes 1 and up. Lane 0 runs on the stream of the launch.
    queues: Vec<usize>,
    /// The end of the last launch, which the next one follows.
    end: Point,
}

pub struct UserObject {
    destructor: HostFunction,
    /// The references of the program, and of graphs and launches.
    owned: u64,
    lent: u64,
    /// The launches that held it, which its destructor proves complete.
    launches: Clock,
}

impl Machine {
    pub fn destroy_graph(&mut self, graph: Handle) -> Result {
        self.check_ended(graph)?;
        let graph = self.graphs.remove(graph)?;
        self.release_objects(graph.objects);
        Ok(())
    }

    fn check_ended(&self, graph: Handle) -> Result {
        if self.captures.contains_key(&graph) {
            return Err(
                Status::ILLEGAL_STATE.blame(Kind::Capture, "the graph is still being captured")
            );
        }
        Ok(())
    }

    pub fn instantiate(&mut self, graph: Handle) -> Result<Handle> {
        let context = self.current()?;
        self.check_ended(graph)?;
        let graph = self.graphs.get(graph)?.clone();
        self.retain_objects(&graph.objects, &Clock::default())?;
        let branches = graph.nodes.iter().map(|node| node.lane).max().unwrap_or(0);
        let queues = (0..branches).map(|_| self.queues.open(context)).collect();
        Ok(self.executables.insert(Executable { graph, queues, end: Point::default() }))
    }

    pub fn check_executable(&self, executable: Handle) -> Result {
        self.executables.get(executable).map(drop)
    }

    pub fn destroy_executable(&mut self, executable: Handle) -> Result {
        let executable = self.executables.remove(executable)?;
        executable.queues.into_iter().for_each(|queue| self.queues.close(queue));
        self.release_objects(executable.graph.objects);
        Ok(())
    }

    pub fn launch_graph(&mut self, handle: Handle, stream: Stream) -> Result {
        self.forbid_on_captured(stream)?;
        let Executable { graph, queues, end } = self.executables.get(handle)?.clone();
        let (mut works, mut outside) = (Vec::new(), Vec::new());
        for node in graph.nodes.iter() {
            let mut work = node.work.clone();
            for (place, mode) in work.accesses_mut().filter(|(place, _)| !place.is_pageable()) {
                // A graph holds addresses. New memory may take the place of memory that was released, but
                // captured memory that lives on elsewhere was taken from the graph by mistake.
                match self.locate(place.address, place.len, mode, place.route) {
                    Ok(now) if now == *place || self.is_replaced(place, &now) => *place = now,
                    _ => {
                        let message =
                            format!("the memory that was captured at {:#x} is gone", place.address);
                        return Err(Status::ILLEGAL_ADDRESS.blame(Kind::GraphMemory, message));
                    }
                }
            }
            works.push(work);
            outside.push(
                match node
                    .event
                    .map(|event| self.events.get(event))
                    .transpose()?
                    .map(|it| &it.record)
                {
                    Some(Record::Queued(point)) => Some(point.clone()),
                    _ => None,
                },
            );
        }

        self.enqueue_after(stream, Work::Marker, vec![end])?;
        let mut points: Vec<Point> = Vec::new();
        for ((node, work), outside) in graph.nodes.iter().zip(works).zip(outside) {
            let queue = node.lane.checked_sub(1).map_or(stream.queue, |branch| queues[branch]);
            let after = outside.or(node.after.map(|after| points[after].clone()));
            self.submit(queue, work, after.as_slice());
            points.push(self.queues.tail(queue).clone());
        }
        let end = self.queues.tail(stream.queue).clone();
        if !graph.objects.is_empty() {
            self.retain_objects(&graph.objects, &end.clock)?;
            self.submit(stream.queue, Work::Release(graph.objects), &[]);
        }
        self.executables.get_mut(handle)?.end = end;
        Ok(())
    }

    /// Reports if a graph that can still be launched uses the physical memory behind these bytes.
    pub fn expect_private(&mut self, address: u64, len: u64) -> Result {
        let mine = self.locate(address, len, Mode::Read, Route::Owner)?.extents;
        let graphs =
            self.graphs.live.values().chain(self.executables.live.values().map(|it| &it.graph));
        let accesses =
            graphs.flat_map(|graph| graph.nodes.iter()).flat_map(|node| node.work.accesses());
        let mut captured = accesses.flat_map(|(place, _)| &place.extents);
        if captured.any(|theirs| {
            mine.iter().any(|mine| mine.start < theirs.end && theirs.start < mine.end)
        }) {
            return Err(Status::INVALID_VALUE
                .blame(Kind::GraphMemory, format!("a live graph uses {address:#x}")));
        }
        Ok(())
    }

    pub fn create_object(
        &mut self,
        destructor: HostFunction,
        references: u32,
        flags: u32,
    ) -> Result<Handle> {
        require!(
            references > 0 && flags == 1,
            "it needs a reference and CU_USER_OBJECT_NO_DESTRUCTOR_SYNC"
        );
        Ok(self.objects.insert(UserObject {
            destructor,
            owned: references.into(),
            lent: 0,
            launches: Clock::default(),
        }))
    }

    /// Changes the number of references that the program holds.
    pub fn count_object(&mut self, handle: Handle, change: i64) -> Result {
        let object = self.objects.get_mut(handle)?;
        require!(
            object.owned as i64 + change >= 0,
            "the caller holds only {} references",
            object.owned
        );
        object.owned = object.owned.wrapping_add_signed(change);
        self.destroy_if_unused(handle);
        Ok(())
    }

    pub fn give_object(
        &mut self,
        graph: Handle,
        object: Handle,
        count: u32,
        moved: bool,
    ) -> Result {
        let references = vec![object; count as usize];
        self.graphs.get(graph)?;
        require!(
            count > 0 && (!moved || self.objects.get(object)?.owned >= count.into()),
            "bad count {count}"
        );
        self.retain_objects(&references, &Clock::default())?;
        self.graphs.get_mut(graph)?.objects.extend(references);
        self.count_object(object, if moved { -i64::from(count) } else { 0 })
    }

    fn retain_objects(&mut self, objects: &[Handle], launch: &Clock) -> Result {
        for &object in objects {
            let object = self.objects.get_mut(object)?;
            object.lent += 1;
            object.launches.join(launch);
        }
        Ok(())
    }

    pub(super) fn release_objects(&mut self, objects: Vec<Handle>) {
        for object in objects {
            self.objects.get_mut(object).expect("a reference keeps it alive").lent -= 1;
            self.destroy_if_unused(object);
        }
    }

    fn destroy_if_unused(&mut self, handle: Handle) {
        if self.objects.get(handle).is_ok_and(|object| object.owned + object.lent == 0)
            && let Ok(object) = self.objects.remove(handle)
        {
            self.queues.known.join(&object.launches);
            self.queues.jobs.push(Job { function: object.destructor, queue: None });
        }
    }
}
