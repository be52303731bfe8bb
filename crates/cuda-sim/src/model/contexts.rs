//! Devices' contexts, and peer access between them.

use std::collections::BTreeSet;

use super::handles::{Handle, Tag};
use super::{Backing, Machine};
use crate::config::MAX_DEVICES;
use crate::status::{Result, Status};
use crate::violation::Kind;

/// A primary context has its device's ordinal, and others follow. Its handle outlives a reset.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ContextId(pub u32);

impl ContextId {
    pub fn handle(self) -> Handle {
        Handle::new(Tag::Context, 0, self.0.into())
    }

    pub fn legacy_stream_id(self) -> u64 {
        u64::from(self.0) + 1
    }

    pub fn of(handle: Handle) -> Option<Self> {
        Some(Self(handle.index() as u32)).filter(|context| context.handle() == handle)
    }
}

#[derive(Default)]
pub struct Context {
    pub device: usize,
    /// The contexts whose blocks this one may use.
    pub peers: BTreeSet<ContextId>,
    destroyed: bool,
}

impl Machine {
    pub fn device(&self, ordinal: i32) -> Result<usize> {
        let device = usize::try_from(ordinal).ok().filter(|&device| device < self.devices.len());
        Ok(device.ok_or(Status::INVALID_DEVICE)?)
    }

    /// The device that a `CUdevice` stands for.
    pub fn device_at(&self, handle: i32) -> Result<usize> {
        self.device(handle.saturating_sub(self.config.first_handle.into()))
    }

    pub fn device_handle(&self, device: usize) -> i32 {
        device as i32 + i32::from(self.config.first_handle)
    }

    /// The device of a context, if that is alive.
    pub fn device_of(&self, context: ContextId) -> Result<usize> {
        let index = context.0 as usize;
        let device = match self.retained.get(index) {
            Some(&retained) => (retained > 0 && index < self.devices.len()).then_some(index),
            None => self.contexts.get(&context).filter(|it| !it.destroyed).map(|it| it.device),
        };
        device.ok_or_else(|| {
            Status::CONTEXT_IS_DESTROYED.blame(Kind::Context, "the context is not retained")
        })
    }

    pub fn context(&self, handle: Handle) -> Result<ContextId> {
        let context = ContextId::of(handle)
            .ok_or(Status::INVALID_CONTEXT.blame(Kind::Context, "not a context"))?;
        self.device_of(context).map(|_| context)
    }

    /// The caller's context, which must be alive.
    pub fn current(&self) -> Result<ContextId> {
        let none = || Status::INVALID_CONTEXT.blame(Kind::Context, "no context is current");
        let context = self.caller.context.ok_or_else(none)?;
        self.device_of(context).map(|_| context)
    }

    pub fn current_device(&self) -> Result<usize> {
        self.device_of(self.current()?)
    }

    /// A bit for each primary context that is alive.
    pub fn live_primaries(&self) -> u32 {
        (0..self.devices.len()).map(|device| u32::from(self.retained[device] > 0) << device).sum()
    }

    pub fn retain_primary(&mut self, device: i32) -> Result<ContextId> {
        let device = self.device_at(device)?;
        self.retained[device] += 1;
        Ok(ContextId(device as u32))
    }

    /// Returns the context if that was its last reference.
    pub fn release_primary(&mut self, device: i32) -> Result<Option<ContextId>> {
        let device = self.device_at(device)?;
        let context = ContextId(device as u32);
        self.device_of(context)?;
        self.retained[device] -= 1;
        Ok((self.retained[device] == 0).then_some(context))
    }

    pub fn create_context(&mut self, device: i32) -> Result<ContextId> {
        let last = self.contexts.last_key_value().map_or(0, |(context, _)| context.0);
        let context = ContextId(last.max(MAX_DEVICES as u32) + 1);
        self.contexts
            .insert(context, Context { device: self.device_at(device)?, ..Context::default() });
        Ok(context)
    }

    /// Destroys an idle context with its streams, events and blocks.
    pub fn destroy_context(&mut self, context: ContextId) -> Result {
        self.contexts.insert(context, Context { destroyed: true, ..Context::default() });
        self.events.live.retain(|_, event| event.context != context);
        self.destroy_streams_of(context);
        let blocks = self
            .space
            .regions
            .iter()
            .filter(|(_, region)| region.backing == Backing::Block { context });
        let blocks: Vec<u64> = blocks.map(|(&address, _)| address).collect();
        blocks.into_iter().try_for_each(|address| self.free(address))
    }

    pub fn can_reach(&self, device: usize, owner: usize) -> bool {
        device == owner || self.config.peer_access
    }

    pub fn set_peer_access(&mut self, peer: Handle, enabled: bool) -> Result {
        let (context, peer) = (self.current()?, self.context(peer)?);
        if self.device_of(context)? == self.device_of(peer)? || !self.config.peer_access {
            return Err(Status::PEER_ACCESS_UNSUPPORTED.into());
        }
        let peers = &mut self.contexts.entry(context).or_default().peers;
        match enabled {
            true if !peers.insert(peer) => Err(Status::PEER_ACCESS_ALREADY_ENABLED.into()),
            false if !peers.remove(&peer) => Err(Status::PEER_ACCESS_NOT_ENABLED.into()),
            _ => Ok(()),
        }
    }
}
