//! A range of a buffer's elements.

use core::ops::{Deref, DerefMut, RangeBounds};
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, SyncOnDrop};

use super::Buffer;
use super::kernel_arg::KernelArg;
use crate::storage::{Error, block};

/// Some elements of a [`Buffer`] that `B` borrows, for use wherever the buffer could be. A use of
/// a part is ordered as a use of the whole.
#[derive(Debug)]
pub struct Part<B> {
    buffer: B,
    /// In bytes.
    offset: usize,
    len: usize,
}

impl<T: Pod> Buffer<T> {
    /// Some of the elements, to read.
    pub fn part(&self, range: impl RangeBounds<usize>) -> Result<Part<&Self>, Error> {
        Part::new(self, range)
    }

    /// Some of the elements, to write. Shared bytes are copied now, so that running out of memory is an
    /// error here and not a null address later.
    pub fn part_mut(&mut self, range: impl RangeBounds<usize>) -> Result<Part<&mut Self>, Error> {
        self.memory.make_writable()?;
        Part::new(self, range)
    }
}

impl<T: Pod, B: Deref<Target = Buffer<T>>> Part<B> {
    fn new(buffer: B, range: impl RangeBounds<usize>) -> Result<Self, Error> {
        let (start, end) = block::ends(range, buffer.len());
        let bytes = |count: usize| count.saturating_mul(size_of::<T>());
        if start > end || end > buffer.len() {
            let (start, end, len) = (bytes(start), bytes(end), bytes(buffer.len()));
            return Err(Error::OutOfBounds { start, end, len });
        }
        Ok(Self { buffer, offset: bytes(start), len: end - start })
    }

    /// As [`Buffer::arg`].
    pub fn arg<'a>(&'a self, stream: &'a CudaStream) -> Result<KernelArg<'a>, Error> {
        Ok(self.buffer.arg(stream)?.advanced(self.offset))
    }
}

impl<T: Pod, B: DerefMut<Target = Buffer<T>>> Part<B> {
    /// As [`Buffer::arg_mut`].
    pub fn arg_mut<'a>(&'a mut self, stream: &'a CudaStream) -> Result<KernelArg<'a>, Error> {
        Ok(self.buffer.arg_mut(stream)?.advanced(self.offset))
    }
}

impl<T: Pod, B: Deref<Target = Buffer<T>>> DeviceSlice<T> for Part<B> {
    fn len(&self) -> usize {
        self.len
    }

    fn stream(&self) -> &Arc<CudaStream> {
        &self.buffer.stream
    }
}

impl<T: Pod, B: Deref<Target = Buffer<T>>> DevicePtr<T> for Part<B> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        let arg = self.buffer.source(stream).map(|it| it.advanced(self.offset));
        KernelArg::or_null(arg, stream, self.buffer.memory.context())
    }
}

impl<T: Pod, B: DerefMut<Target = Buffer<T>>> DevicePtrMut<T> for Part<B> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        let context = self.buffer.memory.context();
        KernelArg::or_null(self.arg_mut(stream), stream, context)
    }
}
