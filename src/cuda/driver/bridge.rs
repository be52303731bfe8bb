//! Contexts and streams as cudarc's safe types.

use core::mem::ManuallyDrop;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use cudarc::driver::{CudaContext, CudaStream};

use super::error::{Cause, Result};
use super::library::call;
use super::{Context, OwnedStream, StreamRef};

/// Who a `CudaContext` is for. Each holds a switch for event tracking and the last error, and a
/// [`Marker`](super::Marker) must have both to itself.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Holder {
    Caller,
    Markers,
}

pub(super) fn named<T>(
    name: &'static str,
    answer: Result<T, cudarc::driver::DriverError>,
) -> Result<T> {
    answer.map_err(|error| Cause::Call { name, code: error.0 as u32 }.into())
}

impl Context {
    /// The primary context that cudarc's `context` stands for; `None` if it stands for another.
    pub fn of_cudarc(context: &CudaContext) -> Result<Option<Self>> {
        let ordinal = u16::try_from(context.ordinal()).unwrap_or(u16::MAX);
        Ok(Some(Self::open(ordinal)?).filter(|primary| primary.is(context)))
    }

    /// Whether cudarc's `context` stands for this one.
    #[inline]
    pub fn is(self, context: &CudaContext) -> bool {
        self.raw() == context.cu_ctx()
    }

    /// The legacy default stream, for cudarc's calls.
    pub fn cudarc_default_stream(self) -> Result<Arc<CudaStream>> {
        Ok(self.cudarc(Holder::Caller)?.default_stream())
    }

    pub(super) fn cudarc(self, holder: Holder) -> Result<Arc<CudaContext>> {
        static MADE: Mutex<BTreeMap<(u16, Holder), Arc<CudaContext>>> = Mutex::new(BTreeMap::new());

        // First, so that cudarc leaves the caller's context alone and a forked child takes no lock.
        let _entered = self.enter()?;
        let mut made = MADE.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(context) = made.get(&(self.ordinal(), holder)) {
            return Ok(context.clone());
        }
        let context = named("cuDevicePrimaryCtxRetain", CudaContext::new(self.ordinal().into()))?;
        // cudarc tracks events only while a context counts a stream of its own. `fork` adds to that
        // count without waiting for the device, as `new_stream` would.
        let parent = OwnedStream::new(self)?;
        // SAFETY: the wrapper is gone before `parent` is, and the fork is never used or dropped.
        unsafe {
            let parent = context.wrap_borrowed_stream(parent.as_ref().raw());
            let fork = ManuallyDrop::new(named("cuStreamCreate", parent.fork())?);
            let _ = call!(cuStreamDestroy_v2(fork.cu_stream()));
        }
        made.insert((self.ordinal(), holder), context.clone());
        Ok(context)
    }
}

impl<'a> StreamRef<'a> {
    /// Borrows cudarc's `stream`; `None` if it is not of a primary context. `likely` saves a look-up.
    pub fn of_cudarc(stream: &'a CudaStream, likely: Context) -> Result<Option<Self>> {
        let context = match likely.is(stream.context()) {
            true => Some(likely),
            false => Context::of_cudarc(stream.context())?,
        };
        // SAFETY: the stream is borrowed for as long.
        Ok(context.map(|context| unsafe { Self::new(context, stream.cu_stream().cast()) }))
    }

    /// Whether cudarc's `stream` is this one.
    #[inline]
    pub fn is(self, stream: &CudaStream) -> bool {
        self.raw() == stream.cu_stream() && self.context().is(stream.context())
    }

    /// # Safety
    ///
    /// The stream is not destroyed while the result is in use.
    pub(super) unsafe fn lend(self) -> Result<Arc<CudaStream>> {
        let context = self.context().cudarc(Holder::Caller)?;
        // SAFETY: the caller's contract.
        Ok(unsafe { context.wrap_borrowed_stream(self.raw()) })
    }
}
