//! The library's C symbols: the driver's, as `cuda.h` declares them, and the simulator's own.
//!
//! None can be called from Rust. A function's safety conditions are those of `cuda.h`, which is
//! what makes a pointer argument a valid reference or null.

#![allow(non_snake_case, reason = "the names are the driver's")]

mod blas;
mod contexts;
mod control;
mod copies;
mod graphs;
mod mapping;
mod memory;
mod pools;
mod streams;

use std::cell::Cell;
use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;

use crate::model::Machine;
use crate::status::{Result, invalid, require};

/// Where a call puts a result.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Out<'a, T: Copy>(Option<&'a Cell<MaybeUninit<T>>>);

impl<T: Copy> Out<'_, T> {
    fn set(self, value: T) -> Result {
        self.0
            .map(|out| out.set(MaybeUninit::new(value)))
            .ok_or_else(|| invalid("a result pointer is null"))
    }

    /// For a result that the caller may decline with null.
    fn offer(self, value: T) {
        self.0.into_iter().for_each(|out| out.set(MaybeUninit::new(value)));
    }
}

/// A C string.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Text(*const c_char);

impl Text {
    fn get(&self) -> Result<&str> {
        require!(!self.0.is_null(), "a string is null");
        // SAFETY: a `Text` is only ever an argument, which the C caller ends with a NUL.
        unsafe { CStr::from_ptr(self.0) }.to_str().map_err(|_| invalid("a string is not UTF-8"))
    }
}

fn given<T>(argument: Option<T>) -> Result<T> {
    argument.ok_or_else(|| invalid("an argument is null"))
}

/// `CUmemLocation`.
#[repr(C)]
struct Location {
    sort: u32,
    ordinal: i32,
}

impl Location {
    fn device(&self, machine: &Machine) -> Result<usize> {
        require!(self.sort == 1, "the location is not a device");
        machine.device(self.ordinal)
    }
}

/// The start of both `CUmemAllocationProp` and `CUmemPoolProps`.
#[repr(C)]
struct Properties {
    sort: u32,
    handle_types: u32,
    location: Location,
}

impl Properties {
    fn device(&self, machine: &Machine) -> Result<usize> {
        require!(self.sort == 1, "the type is not CU_MEM_ALLOCATION_TYPE_PINNED");
        self.location.device(machine)
    }
}

/// `CUmemAccessDesc`.
#[repr(C)]
struct Grant {
    location: Location,
    flags: u32,
}

/// An array of grants.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Grants(*const Grant);

impl Grants {
    /// # Safety
    ///
    /// The array has `count` entries.
    unsafe fn read(self, count: usize, machine: &Machine) -> Result<Vec<(usize, u8)>> {
        require!(!self.0.is_null() && count > 0, "there are no access descriptions");
        let read = |grant: &Grant| {
            require!(matches!(grant.flags, 0 | 1 | 3), "unknown access flags {}", grant.flags);
            Ok((grant.location.device(machine)?, grant.flags as u8))
        };
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts(self.0, count) }.iter().map(read).collect()
    }
}
