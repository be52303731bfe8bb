//! Counting, trimming and limiting what a device holds.

use std::mem::MaybeUninit;
use std::ptr::NonNull;

use tensalloc::cuda::Pool;
use tensalloc::internal::cuda::unless_forked;
use tensalloc::storage::Error;

use crate::boundary::{fill, required, status};
use crate::device::DeviceCode;
use crate::error::{Failure, Result, Status};

/// The GPU's pool, if it has been used. A forked child's would seem empty, and ignore a limit.
fn existing(ordinal: u16) -> Result<Option<&'static Pool>> {
    unless_forked().map_err(Error::from)?;
    Ok(Pool::existing(ordinal))
}

/// `tensalloc_stats`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Stats {
    live: usize,
    cached: usize,
    resident: usize,
    peak: usize,
    purges: usize,
    purged: usize,
    moves: usize,
    moved: usize,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tensalloc_get_stats(
    device: DeviceCode,
    out: *mut Stats,
    out_size: usize,
) -> Status {
    status(|| {
        let stats = match device.gpu()? {
            None => {
                let tensalloc::Stats {
                    live,
                    cached,
                    resident,
                    peak,
                    purges,
                    purged,
                    moves,
                    moved,
                    ..
                } = tensalloc::stats();
                Stats { live, cached, resident, peak, purges, purged, moves, moved }
            }
            Some(ordinal) => {
                let pool = existing(ordinal)?.map(Pool::stats).unwrap_or_default();
                let (live, cached, resident, peak) =
                    (pool.live, pool.cached, pool.resident, pool.peak);
                Stats { live, cached, resident, peak, ..Stats::default() }
            }
        };
        // SAFETY: by the header, `out` has `out_size` bytes.
        unsafe { fill(out, out_size, stats) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn tensalloc_reset_peak(device: DeviceCode) -> Status {
    status(|| {
        if device.gpu()?.is_some() {
            return Err(Failure::new(Status::Unsupported, "only the host's peak can be reset"));
        }
        tensalloc::reset_peak();
        Ok(())
    })
}

/// `tensalloc_thread_stats`.
#[derive(Clone, Copy)]
#[repr(C)]
struct ThreadStats {
    allocated: u64,
    freed: u64,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tensalloc_get_thread_stats(out: *mut ThreadStats, out_size: usize) -> Status {
    status(|| {
        // Checked first, since asking starts the counting, and a call that fails changes nothing.
        required(NonNull::new(out), "the struct to fill")?;
        let tensalloc::ThreadStats { allocated, freed, .. } = tensalloc::thread_stats();
        // SAFETY: by the header, `out` has `out_size` bytes.
        unsafe { fill(out, out_size, ThreadStats { allocated, freed }) }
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
