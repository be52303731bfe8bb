//! Counting, trimming and limiting what a device holds.

use std::mem::MaybeUninit;

use tensalloc::cuda::Pool;
use tensalloc::internal::cuda::unless_forked;
use tensalloc::storage::Error;

use crate::boundary::{fill, status};
use crate::device::DeviceCode;
use crate::error::{Result, Status};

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
    resident: usize,
    peak: usize,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tensalloc_get_stats(
    device: DeviceCode,
    out: *mut Stats,
    out_size: usize,
) -> Status {
    status(|| {
        let (live, cached, resident, peak) = match device.gpu()? {
            None => {
                let heap = tensalloc::stats();
                (heap.live, heap.cached, heap.resident, heap.peak)
            }
            Some(ordinal) => {
                let pool = existing(ordinal)?.map(Pool::stats).unwrap_or_default();
                (pool.live, pool.cached, pool.resident, pool.peak)
            }
        };
        // SAFETY: by the header, `out` has `out_size` bytes.
        unsafe { fill(out, out_size, Stats { live, cached, resident, peak }) }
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
