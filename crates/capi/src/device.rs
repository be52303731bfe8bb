//! Naming a device, what it holds, and blocks from its pool.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use tensalloc::Device;
use tensalloc::cuda::Pool;
use tensalloc::internal::cuda::unless_forked;
use tensalloc::storage::Error;
use tensalloc_hooks::device as pools;

use crate::boundary::{Out, fill, returning, status};
use crate::error::{Failure, Result, Status};

/// `tensalloc_device`: the kind of device in the upper half, and its ordinal in the lower.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct DeviceCode(i32);

impl DeviceCode {
    const CUDA: i32 = 1 << 16;

    pub fn of(device: Device) -> Self {
        match device {
            Device::Cuda(ordinal) => Self(Self::CUDA + i32::from(ordinal)),
            _ => Self(0),
        }
    }

    /// The GPU's ordinal, or `None` for the host.
    fn gpu(self) -> Result<Option<u16>> {
        match (self.0, u16::try_from(self.0.wrapping_sub(Self::CUDA))) {
            (0, _) => Ok(None),
            (_, Ok(ordinal)) => Ok(Some(ordinal)),
            (code, _) => Err(Failure::invalid(format_args!(
                "{code} is not a device: pass TENSALLOC_HOST or TENSALLOC_CUDA(ordinal)"
            ))),
        }
    }

    pub fn device(self) -> Result<Device> {
        Ok(self.gpu()?.map_or(Device::Host, Device::Cuda))
    }
}

/// Makes sure that `device` has an allocator, to make, fill and copy its storages.
pub fn open(device: Device) -> Result<()> {
    if let Device::Cuda(ordinal) = device {
        pools::pool(ordinal.into())?;
    }
    Ok(())
}

/// The GPU's pool, if it has been used. A forked child's would seem empty, and ignore a limit.
fn existing(ordinal: u16) -> Result<Option<&'static Pool>> {
    unless_forked().map_err(Error::from)?;
    Ok(Pool::existing(ordinal))
}

/// `tensalloc_stats`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Stats {
    live: usize,
    cached: usize,
    reserved: usize,
    peak_reserved: usize,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tensalloc_get_stats(
    device: DeviceCode,
    out: *mut Stats,
    out_size: usize,
) -> Status {
    status(|| {
        let (live, cached, reserved, peak_reserved) = match device.gpu()? {
            None => {
                let heap = tensalloc::stats();
                (heap.live, heap.cached, heap.resident, heap.peak)
            }
            Some(ordinal) => {
                let pool = existing(ordinal)?.map(Pool::stats).unwrap_or_default();
                (pool.live, pool.cached, pool.reserved, pool.peak_reserved)
            }
        };
        // SAFETY: by the header, `out` has `out_size` bytes.
        unsafe { fill(out, out_size, Stats { live, cached, reserved, peak_reserved }) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn tensalloc_trim(device: DeviceCode, out: Option<&mut MaybeUninit<usize>>) -> Status {
    let mut unwanted = MaybeUninit::uninit();
    let released = out.unwrap_or(&mut unwanted).write(0);
    status(|| {
        *released = match device.gpu()? {
            None => tensalloc::trim(),
            Some(ordinal) => existing(ordinal)?.map_or(0, Pool::trim),
        };
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn tensalloc_set_limit(device: DeviceCode, bytes: usize) -> Status {
    let limit = (bytes != usize::MAX).then_some(bytes);
    status(|| {
        match device.gpu()? {
            None => tensalloc::set_limit(limit),
            Some(ordinal) => {
                existing(ordinal)?.map_or_else(|| Pool::global(ordinal), Ok)?.set_limit(limit)
            }
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tensalloc_pool_alloc(
    device: DeviceCode,
    stream: *mut c_void,
    size: usize,
    out: Out<'_, c_void>,
) -> Status {
    returning(out, || {
        let advice = "the host has no pool: pass TENSALLOC_CUDA(ordinal), or use tensalloc_alloc";
        let ordinal = device.gpu()?.ok_or_else(|| Failure::invalid(advice))?;
        // SAFETY: the header's rule for streams.
        Ok(unsafe { pools::allocate(size, ordinal.into(), stream) }?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tensalloc_pool_free(block: *mut c_void) -> Status {
    // SAFETY: by the header, the block's uses are queued.
    status(|| Ok(unsafe { pools::free(block) }?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tensalloc_pool_record_stream(
    block: *mut c_void,
    stream: *mut c_void,
) -> Status {
    // SAFETY: the header's rule for streams.
    status(|| Ok(unsafe { pools::record_stream(block, stream) }?))
}
