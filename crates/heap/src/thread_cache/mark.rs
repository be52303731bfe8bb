//! The word that a free by pointer leaves at the start of a small block, to notice a second free.
//!
//! A live block may hold the same word, so it only ever prompts a search of the bin and the span.

use crate::os::pointer;

/// No address, no small number and no text. Its upper half is all ones, so that on x86-64 it fits
/// in the instruction that stores or compares it.
const FREED: u64 = 0xffff_ffff_9e37_a5c1;

/// # Safety
///
/// A small block starts at `block`.
#[inline]
pub unsafe fn is_set(block: usize) -> bool {
    // SAFETY: the caller's contract. The heap wrote the word when it handed the block out. The
    // program may since have stored padding there, so the read is volatile: it is of the machine's
    // memory, and either answer is handled.
    unsafe { pointer(block).cast::<u64>().read_volatile() == FREED }
}

/// # Safety
///
/// `block` is a small block that the caller holds, and whose contents nobody needs.
#[inline]
pub unsafe fn set(block: usize) {
    // SAFETY: the caller's contract.
    unsafe { pointer(block).cast::<u64>().write(FREED) }
}

/// Spares a block that the program does not write the search when it is freed.
///
/// # Safety
///
/// As for [`set`].
#[inline]
pub unsafe fn clear(block: usize) {
    // SAFETY: the caller's contract.
    unsafe { pointer(block).cast::<u64>().write(0) }
}
