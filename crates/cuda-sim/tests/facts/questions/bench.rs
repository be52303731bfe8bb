//! What most questions start from, and the form of an answer.

use std::cell::Cell;
use std::ffi::CStr;

use crate::support::*;

/// Prints one line. Its parts, `value` or `"label" => value`, are evaluated in order.
macro_rules! fact {
    ($name:expr; $($parts:tt)*) => {{
        let mut line = format!("{}:", $name);
        fact!(@parts line $($parts)*);
        println!("{line}");
    }};
    (@parts $line:ident) => {};
    (@parts $line:ident $label:literal => $value:expr $(, $($rest:tt)*)?) => {
        $line += &format!(" {}={}", $label, Answer::text($value));
        fact!(@parts $line $($($rest)*)?);
    };
    (@parts $line:ident $value:expr $(, $($rest:tt)*)?) => {
        $line += &format!(" {}", Answer::text($value));
        fact!(@parts $line $($($rest)*)?);
    };
}

pub trait Answer {
    fn text(self) -> String;
}

impl Answer for CUresult {
    fn text(self) -> String {
        let mut name = std::ptr::null();
        if cu!(cuGetErrorName(self, &mut name)) != CUDA_SUCCESS {
            return "unnamed".into();
        }
        // SAFETY: the driver's names are static C strings.
        unsafe { CStr::from_ptr(name) }.to_string_lossy().into()
    }
}

macro_rules! plain_answers {
    ($($type:ty),*) => {$(
        impl Answer for $type {
            fn text(self) -> String {
                self.to_string()
            }
        }
    )*};
}
plain_answers!(bool, u32, u64, usize, String);

/// A current context, two non-blocking streams and a block.
pub struct Bench<'a> {
    sim: &'a Sim,
    pub context: CUcontext,
    pub a: CUstream,
    pub b: CUstream,
    pub scratch: u64,
    /// The end of the work that was last held.
    held: Cell<CUevent>,
}

impl<'a> Bench<'a> {
    pub fn new(sim: &'a Sim) -> Self {
        let context = enter(0);
        Self { sim, context, a: stream(), b: stream(), scratch: block(MIB), held: event().into() }
    }

    /// Gives a stream work that ends only when the host waits for it.
    pub fn hold(&self, stream: CUstream) {
        self.sim.hold(stream);
        self.held.set(mark(stream));
    }

    pub fn waited(&self) -> bool {
        cu!(cuEventQuery(self.held.get())) == CUDA_SUCCESS
    }

    pub fn drain(&self) {
        ok!(cuCtxSynchronize());
    }

    /// Whether new work on `stream` has to wait for what is held.
    pub fn is_stuck(&self, stream: CUstream) -> bool {
        write(self.scratch, 0, stream);
        cu!(cuEventQuery(mark(stream))) == CUDA_ERROR_NOT_READY
    }

    /// Prints how a call fares while another stream is busy.
    pub fn while_busy(&self, name: &str, call: impl FnOnce() -> CUresult) {
        self.hold(self.a);
        fact!(name; call(), "waited" => self.waited());
        self.drain();
    }
}
