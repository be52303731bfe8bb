//! C++'s `operator new` and `operator delete`, by their names in the Itanium ABI.
//!
//! Four of them are basic: plain and aligned `new` and `delete`. The standard defines each of the
//! others as a call to another, and a program that replaces only some counts on that. So they call
//! through the dynamic symbol, and get the program's version if it has one.

use core::ffi::{CStr, c_void};
use core::mem;

use tensalloc::internal::global::warn;

use tensalloc_heap::on_load::on_load;

use crate::malloc::ALIGN;
use crate::runtime::Symbol;
use crate::{Heap, runtime};

type New = unsafe extern "C-unwind" fn(size: usize) -> *mut u8;
type NewAligned = unsafe extern "C-unwind" fn(size: usize, align: usize) -> *mut u8;
type Delete = unsafe extern "C" fn(block: *mut u8);
type DeleteAligned = unsafe extern "C" fn(block: *mut u8, align: usize);
/// A `const std::nothrow_t&`.
type Nothrow = *const c_void;
type Handler = unsafe extern "C-unwind" fn();

/// The definition of one of our operators that the loader has chosen for the process.
macro_rules! chosen {
    ($operator:ident: $type:ty) => {{
        static BOUND: $type = $operator;
        // SAFETY: it is a static. Volatile, or the compiler would call our own directly.
        unsafe { (&raw const BOUND).read_volatile() }
    }};
}

/// `std::get_new_handler()`.
fn new_handler() -> Option<Handler> {
    let get = runtime::find(c"_ZSt15get_new_handlerv")?;
    // SAFETY: that is the function's type, and it has no preconditions.
    unsafe {
        mem::transmute::<*mut c_void, unsafe extern "C" fn() -> Option<Handler>>(get.as_ptr())()
    }
}

/// Calls the new-handler until there is memory. Without a handler, throws `std::bad_alloc`.
#[inline(never)]
extern "C-unwind" fn new_slowly(size: usize, align: usize) -> *mut u8 {
    loop {
        let block = Heap::allocate_slowly(size, align, false);
        if !block.is_null() {
            return block;
        }
        handle_no_memory(size);
    }
}

#[cold]
#[inline(never)]
fn handle_no_memory(size: usize) {
    if let Some(handler) = new_handler() {
        // SAFETY: an exception passes only through frames that may unwind and have nothing to drop.
        return unsafe { handler() };
    }
    throw_bad_alloc();
    warn(format_args!("no memory for `new` of {size} bytes, and no C++ runtime to throw with"));
    std::process::abort()
}

/// Returns only if there is no C++ runtime.
///
/// One that is linked into a plugin has only the parts that the plugin uses. Those include an
/// `operator new`, which throws if it is asked for too much.
fn throw_bad_alloc() {
    const TOO_MUCH: usize = 1 << 62;
    // SAFETY: those are the functions' types, and they unwind as a new-handler does.
    unsafe {
        if let Some(throw) = runtime::find(c"_ZSt17__throw_bad_allocv") {
            mem::transmute::<*mut c_void, Handler>(throw.as_ptr())();
        } else if let Some(new) = runtime::find(c"_Znwm") {
            mem::transmute::<*mut c_void, New>(new.as_ptr())(TOO_MUCH);
        } else if let Some(new) = runtime::find(c"_ZnwmSt11align_val_t") {
            mem::transmute::<*mut c_void, NewAligned>(new.as_ptr())(TOO_MUCH, ALIGN);
        }
    }
}

#[inline(always)]
fn new(size: usize, align: usize) -> *mut u8 {
    Heap::try_allocate(size, align).unwrap_or_else(|| new_slowly(size, align))
}

/// A nothrow `new`: a call to the throwing one that catches its exception.
///
/// Rust cannot catch it. So where one may come, from a new-handler or from the program's own operator,
/// `call` is given the runtime's version of the function, `theirs`, which does just that.
#[inline]
fn new_nothrow(
    (size, align): (usize, usize),
    is_ours: bool,
    theirs: &Symbol,
    call: impl FnOnce(*mut c_void) -> *mut u8,
) -> *mut u8 {
    if is_ours {
        let block = Heap::allocate(size, align);
        if !block.is_null() || new_handler().is_none() {
            return block;
        }
    }
    match theirs.find() {
        Some(operator) => call(operator.as_ptr()),
        None => Heap::allocate(size, align),
    }
}

/// `operator new(size_t)`
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn _Znwm(size: usize) -> *mut u8 {
    new(size, ALIGN)
}

/// `operator new(size_t, align_val_t)`
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn _ZnwmSt11align_val_t(size: usize, align: usize) -> *mut u8 {
    new(size, align.max(ALIGN))
}

/// `operator delete(void*)`
#[unsafe(no_mangle)]
unsafe extern "C" fn _ZdlPv(block: *mut u8) {
    // SAFETY: the caller's contract.
    unsafe { Heap::free(block) }
}

/// `operator delete(void*, align_val_t)`
#[unsafe(no_mangle)]
unsafe extern "C" fn _ZdlPvSt11align_val_t(block: *mut u8, _align: usize) {
    // SAFETY: the caller's contract.
    unsafe { Heap::free(block) }
}

/// Defines operators that only call another.
macro_rules! forward {
    ($(
        $abi:literal $name:ident($($parameter:tt: $kind:ty),+) $(-> $result:ty)?
            = $target:ident: $type:ident($($argument:ident),+);
    )+) => {$(
        #[unsafe(no_mangle)]
        unsafe extern $abi fn $name($($parameter: $kind),+) $(-> $result)? {
            let target = chosen!($target: $type);
            // SAFETY: the caller's contract is the same for both.
            unsafe { target($($argument),+) }
        }
    )+};
}

// `nw` is `new`, `na` is `new[]`, `dl` is `delete` and `da` is `delete[]`.
forward! {
    "C-unwind" _Znam(size: usize) -> *mut u8 = _Znwm: New(size);
    "C-unwind" _ZnamSt11align_val_t(size: usize, align: usize) -> *mut u8
        = _ZnwmSt11align_val_t: NewAligned(size, align);

    "C" _ZdlPvm(block: *mut u8, _: usize) = _ZdlPv: Delete(block);
    "C" _ZdlPvRKSt9nothrow_t(block: *mut u8, _: Nothrow) = _ZdlPv: Delete(block);
    "C" _ZdaPv(block: *mut u8) = _ZdlPv: Delete(block);
    "C" _ZdaPvm(block: *mut u8, _: usize) = _ZdaPv: Delete(block);
    "C" _ZdaPvRKSt9nothrow_t(block: *mut u8, _: Nothrow) = _ZdaPv: Delete(block);

    "C" _ZdlPvmSt11align_val_t(block: *mut u8, _: usize, align: usize)
        = _ZdlPvSt11align_val_t: DeleteAligned(block, align);
    "C" _ZdlPvSt11align_val_tRKSt9nothrow_t(block: *mut u8, align: usize, _: Nothrow)
        = _ZdlPvSt11align_val_t: DeleteAligned(block, align);
    "C" _ZdaPvSt11align_val_t(block: *mut u8, align: usize)
        = _ZdlPvSt11align_val_t: DeleteAligned(block, align);
    "C" _ZdaPvmSt11align_val_t(block: *mut u8, _: usize, align: usize)
        = _ZdaPvSt11align_val_t: DeleteAligned(block, align);
    "C" _ZdaPvSt11align_val_tRKSt9nothrow_t(block: *mut u8, align: usize, _: Nothrow)
        = _ZdaPvSt11align_val_t: DeleteAligned(block, align);
}

/// Defines nothrow operators, each with the throwing ones that the standard has it go through.
macro_rules! nothrow {
    ($($name:ident($size:ident $(, $align:ident)?) = $($target:ident: $type:ident),+;)+) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($size: usize, $($align: usize,)? tag: Nothrow) -> *mut u8 {
            const NAME: &CStr =
                match CStr::from_bytes_with_nul(concat!(stringify!($name), "\0").as_bytes()) {
                    Ok(name) => name,
                    Err(_) => unreachable!(),
                };
            static THEIRS: Symbol = Symbol::new(NAME);

            #[inline]
            fn is_ours() -> bool {
                $(runtime::is_ours(chosen!($target: $type) as usize))&&+
            }

            // A program that has replaced the throwing operator needs the runtime's at every call.
            on_load!(|| if !is_ours() {
                THEIRS.bind();
            });

            new_nothrow(($size, ALIGN $(.max($align))?), is_ours(), &THEIRS, |operator| {
                type Operator = unsafe extern "C" fn($size: usize, $($align: usize,)? Nothrow) -> *mut u8;
                // SAFETY: a function of the same name has the same type and contract.
                unsafe { mem::transmute::<*mut c_void, Operator>(operator)($size, $($align,)? tag) }
            })
        }
    )+};
}

nothrow! {
    _ZnwmRKSt9nothrow_t(size) = _Znwm: New;
    _ZnamRKSt9nothrow_t(size) = _Znam: New, _Znwm: New;
    _ZnwmSt11align_val_tRKSt9nothrow_t(size, align) = _ZnwmSt11align_val_t: NewAligned;
    _ZnamSt11align_val_tRKSt9nothrow_t(size, align)
        = _ZnamSt11align_val_t: NewAligned, _ZnwmSt11align_val_t: NewAligned;
}
