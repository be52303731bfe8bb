//! Fills, copies and kernels.

use std::ffi::c_void;

use super::{Out, Text};
use crate::model::{Handle, LEGACY, Mode, Route, Work};
use crate::process::{Locked, call};
use crate::status::{Result, Status, require};

fn fill(machine: &mut Locked, to: u64, pattern: [u8; 4], len: u64, stream: Handle) -> Result {
    let stream = machine.stream(stream)?;
    if len == 0 {
        return Ok(());
    }
    let to = machine.locate(to, len, Mode::Write, Route::Direct(stream.context))?;
    machine.enqueue(stream, Work::fill(to, pattern))
}

fn fill_words(machine: &mut Locked, to: u64, word: u32, words: u64, stream: Handle) -> Result {
    require!(to.is_multiple_of(4), "{to:#x} is not aligned");
    fill(machine, to, word.to_le_bytes(), words.saturating_mul(4), stream)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD8Async(to: u64, byte: u8, len: u64, stream: Handle) -> Status {
    call!(cuMemsetD8Async, |machine| fill(machine, to, [byte; 4], len, stream))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD8_v2(to: u64, byte: u8, len: u64) -> Status {
    call!(cuMemsetD8, |machine| fill(machine, to, [byte; 4], len, LEGACY))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD32Async(to: u64, word: u32, words: u64, stream: Handle) -> Status {
    call!(cuMemsetD32Async, |machine| fill_words(machine, to, word, words, stream))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD32_v2(to: u64, word: u32, words: u64) -> Status {
    call!(cuMemsetD32, |machine| fill_words(machine, to, word, words, LEGACY))
}

/// One end of a copy.
#[derive(Clone, Copy)]
enum End {
    Device(u64),
    /// Pageable memory, or any that the driver knows.
    Host(u64),
    Peer(u64),
}
use End::{Device, Host, Peer};

/// Without a stream it is one of the synchronous copies, which run on the legacy stream.
fn copy(machine: &mut Locked, to: End, from: End, len: u64, on: Option<Handle>) -> Result {
    let stream = machine.stream(on.unwrap_or(LEGACY))?;
    if len == 0 {
        return Ok(());
    }
    let locate = |end, mode| match end {
        Device(address) => machine.locate(address, len, mode, Route::Staged(stream.context)),
        Host(address) => machine.locate_host(address, len, mode, Route::Staged(stream.context)),
        Peer(address) => machine.locate(address, len, mode, Route::Owner),
    };
    let (to, from) = (locate(to, Mode::Write)?, locate(from, Mode::Read)?);
    // Even a synchronous copy may return early if it is between devices, or from pageable memory.
    let blocks =
        to.is_pageable() || (on.is_none() && (to.on_host || (from.on_host && !from.is_pageable())));
    if blocks {
        machine.forbid_on_captured(stream)?;
    }
    machine.enqueue(stream, Work::copy(to, from))?;
    let end = blocks.then(|| machine.queues.tail(stream.queue).clone());
    end.map_or(Ok(()), |end| machine.wait(&[end]))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyAsync(to: u64, from: u64, len: u64, stream: Handle) -> Status {
    call!(cuMemcpyAsync, |machine| copy(machine, Host(to), Host(from), len, Some(stream)))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyHtoDAsync_v2(to: u64, from: u64, len: u64, stream: Handle) -> Status {
    call!(cuMemcpyHtoDAsync, |machine| copy(machine, Device(to), Host(from), len, Some(stream)))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoHAsync_v2(to: u64, from: u64, len: u64, stream: Handle) -> Status {
    call!(cuMemcpyDtoHAsync, |machine| copy(machine, Host(to), Device(from), len, Some(stream)))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, len: u64, stream: Handle) -> Status {
    call!(cuMemcpyDtoDAsync, |machine| copy(machine, Device(to), Device(from), len, Some(stream)))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyPeerAsync(
    to: u64,
    to_context: Handle,
    from: u64,
    from_context: Handle,
    len: u64,
    stream: Handle,
) -> Status {
    call!(cuMemcpyPeerAsync, |machine| {
        machine.context(to_context).and(machine.context(from_context))?;
        copy(machine, Peer(to), Peer(from), len, Some(stream))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpy(to: u64, from: u64, len: u64) -> Status {
    call!(cuMemcpy, |machine| copy(machine, Host(to), Host(from), len, None))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyHtoD_v2(to: u64, from: u64, len: u64) -> Status {
    call!(cuMemcpyHtoD, |machine| copy(machine, Device(to), Host(from), len, None))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoH_v2(to: u64, from: u64, len: u64) -> Status {
    call!(cuMemcpyDtoH, |machine| copy(machine, Host(to), Device(from), len, None))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoD_v2(to: u64, from: u64, len: u64) -> Status {
    call!(cuMemcpyDtoD, |machine| copy(machine, Device(to), Device(from), len, None))
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleLoadData(module: Out<Handle>, image: Text) -> Status {
    call!(cuModuleLoadData, |machine| module
        .set(machine.load_module(image.get().or(Err(Status::INVALID_IMAGE))?)?))
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleUnload(module: Handle) -> Status {
    call!(cuModuleUnload, |machine| machine.unload_module(module))
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleGetFunction(function: Out<Handle>, module: Handle, name: Text) -> Status {
    call!(cuModuleGetFunction, |machine| function.set(machine.function(module, name.get()?)?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuLaunchKernel(
    function: Handle,
    grid_x: u32,
    grid_y: u32,
    grid_z: u32,
    block_x: u32,
    block_y: u32,
    block_z: u32,
    _shared_bytes: u32,
    stream: Handle,
    parameters: *const *const c_void,
    _extra: *const c_void,
) -> Status {
    call!(cuLaunchKernel, |machine| {
        let stream = machine.stream(stream)?;
        let threads = block_x.saturating_mul(block_y).saturating_mul(block_z);
        require!((1..=1024).contains(&threads), "a block of {threads} threads");
        let grid = [(grid_x, i32::MAX as u32), (grid_y, 65_535), (grid_z, 65_535)];
        require!(
            grid.iter().all(|&(size, most)| (1..=most).contains(&size)),
            "a grid of {grid_x}, {grid_y}, {grid_z}"
        );
        require!(!parameters.is_null(), "there are no parameters");
        // SAFETY: there is a pointer for each parameter that the kernel declares, to a value of its size.
        let read = |(index, &size): (usize, &usize)| unsafe {
            let value = *parameters.add(index);
            if size == 8 {
                value.cast::<u64>().read_unaligned()
            } else {
                value.cast::<u32>().read_unaligned().into()
            }
        };
        let arguments: Vec<u64> =
            machine.parameter_sizes(function)?.iter().enumerate().map(read).collect();
        machine.launch(function, &arguments, stream)
    })
}
