//! The calling thread's Python frames, read from CPython's own structures.
//!
//! No GIL is needed. Only a thread itself changes its chain of frames, each frame keeps its code alive, and
//! the parts of a code object that are read never change. `PyCode_Addr2Line` also reads tables that another
//! thread builds when tracing starts, so lines are decoded here.

use std::ffi::{CStr, c_int, c_ulong, c_void};
use std::sync::OnceLock;
use std::{iter, mem, ptr, slice};

use tensalloc_heap::os::process::find_symbol;

use super::line_table::line_at;
use crate::interpreter::read_before_exit;

/// The offsets that differ between versions, from their headers.
struct Layout {
    /// In `PyThreadState`: `cframe`, which later versions lack. In that, or in the state: `current_frame`.
    cframe: Option<usize>,
    current_frame: usize,
    /// In `_PyInterpreterFrame`.
    code: usize,
    previous: usize,
    owner: usize,
    /// In `PyCodeObject`: `co_firstlineno` and `co_code_adaptive`.
    first_line: usize,
    bytecode: usize,
    /// The sizes of `PyASCIIObject` and `PyCompactUnicodeObject`.
    text_headers: [usize; 2],
}

const OLDEST: c_ulong = 0x030b;
#[rustfmt::skip]
static LAYOUTS: [Layout; 4] = [
    Layout { cframe: Some(56), current_frame: 8, code: 32, previous: 48, owner: 69, first_line: 72, bytecode: 184, text_headers: [48, 72] },
    Layout { cframe: Some(56), current_frame: 0, code: 0, previous: 8, owner: 70, first_line: 68, bytecode: 192, text_headers: [40, 56] },
    Layout { cframe: None, current_frame: 72, code: 0, previous: 8, owner: 70, first_line: 68, bytecode: 200, text_headers: [40, 56] },
    Layout { cframe: None, current_frame: 72, code: 0, previous: 8, owner: 74, first_line: 68, bytecode: 208, text_headers: [40, 56] },
];

// The offsets that all four versions share.
const OBJECT_TYPE: usize = 8;
const OBJECT_LEN: usize = 16;
const TYPE_BASIC_SIZE: usize = 32;
const FRAME_INSTRUCTION: usize = 56;
const CODE_FILE: usize = 112;
const CODE_NAME: usize = 128;
const CODE_LINES: usize = 136;
const BYTES_DATA: usize = 32;
const TEXT_HASH: usize = 24;
const TEXT_STATE: usize = 32;
/// From 3.12, a frame with this owner or a later one is on the C stack, and marks an entry to the loop.
const OWNED_BY_C: u8 = 3;

/// # Safety
///
/// A live structure at `base` has a `T` at `offset`.
unsafe fn field<T>(base: usize, offset: usize) -> T {
    // SAFETY: the caller's contract.
    unsafe { ptr::with_exposed_provenance::<T>(base + offset).read_volatile() }
}

/// Written outside the heap's calls. Reading it never waits.
static INTERPRETER: OnceLock<Interpreter> = OnceLock::new();

pub fn bind() {
    if let Some(found) = Interpreter::find() {
        INTERPRETER.get_or_init(|| found);
    }
}

/// The process's CPython. None of these functions locks or allocates.
pub struct Interpreter {
    layout: &'static Layout,
    code_type: usize,
    thread_state: unsafe extern "C" fn() -> usize,
    is_finalizing: unsafe extern "C" fn() -> c_int,
}

impl Interpreter {
    pub fn get() -> Option<&'static Self> {
        INTERPRETER.get()
    }

    #[expect(clippy::missing_transmute_annotations, reason = "the fields have the types")]
    fn find() -> Option<Self> {
        let symbol = |name: &CStr| Some(find_symbol(name)).filter(|symbol| !symbol.is_null());
        let address = |name| symbol(name).map(<*mut c_void>::expose_provenance);
        // SAFETY: each symbol has the type that CPython's headers give it.
        unsafe {
            let version = field::<c_ulong>(address(c"Py_Version")?, 0) >> 16;
            let layout = LAYOUTS.get(version.checked_sub(OLDEST)? as usize)?;
            let code_type = address(c"PyCode_Type")?;
            // A free-threaded or a tracing build has larger objects.
            (field::<usize>(code_type, TYPE_BASIC_SIZE) == layout.bytecode).then_some(())?;
            let is_finalizing =
                symbol(c"Py_IsFinalizing").or_else(|| symbol(c"_Py_IsFinalizing"))?;
            Some(Self {
                layout,
                code_type,
                thread_state: mem::transmute(symbol(c"PyGILState_GetThisThreadState")?),
                is_finalizing: mem::transmute(is_finalizing),
            })
        }
    }

    pub fn is_exiting(&self) -> bool {
        // SAFETY: it may be called at any time.
        unsafe { (self.is_finalizing)() != 0 }
    }

    /// The pointer at `offset` in the thread's state, or in what that leads to, unless it is null.
    ///
    /// An exiting interpreter frees the states of its daemon threads, which may still be in a call without
    /// the GIL. It says that it is exiting first, so only a word that was read before then is followed.
    ///
    /// # Safety
    ///
    /// `base` is the thread's state, or came from this.
    unsafe fn follow_state(&self, base: usize, offset: usize) -> Option<usize> {
        // SAFETY: the caller's contract. A state that has just been freed is still a small block of a heap.
        let read = || unsafe { field::<usize>(base, offset) };
        read_before_exit(read, || self.is_exiting()).filter(|&word| word != 0)
    }

    /// The structure that has the thread's `current_frame`.
    fn holder(&self) -> Option<usize> {
        // SAFETY: the call may be made at any time, and returns null or this thread's state.
        unsafe {
            let state = Some((self.thread_state)()).filter(|&state| state != 0)?;
            self.layout.cframe.map_or(Some(state), |at| self.follow_state(state, at))
        }
    }

    /// Each frame's address, and whether it only marks an entry to the loop.
    fn chain(&self) -> impl Iterator<Item = (usize, bool)> {
        let layout = self.layout;
        // SAFETY: a link is null or a frame that this thread is inside.
        let follow =
            |base, offset| Some(unsafe { field(base, offset) }).filter(|&it: &usize| it != 0);
        // SAFETY: the holder is the state, or came from it.
        let current = |holder| unsafe { self.follow_state(holder, layout.current_frame) };
        let first = self.holder().and_then(current);
        iter::successors(first, move |&frame| follow(frame, layout.previous))
            // SAFETY: as above.
            .map(|frame| (frame, unsafe { field::<u8>(frame, layout.owner) } >= OWNED_BY_C))
    }

    /// An address in the native frame of the innermost interpreter loop.
    pub fn loop_address(&self) -> Option<usize> {
        match self.layout.cframe {
            Some(_) => self.holder(),
            None => self.chain().find(|&(_, is_entry)| is_entry).map(|(frame, _)| frame),
        }
    }

    /// The frames, innermost first.
    pub fn frames(&'static self) -> impl Iterator<Item = Frame> {
        self.chain().filter(|&(_, is_entry)| !is_entry).filter_map(move |(frame, _)| {
            // SAFETY: the frame is live, and holds null or an object, which 3.14 tags in its low bits.
            unsafe {
                let code = field::<usize>(frame, self.layout.code) & !3;
                let is_code = code != 0 && field::<usize>(code, OBJECT_TYPE) == self.code_type;
                is_code.then(|| Frame {
                    interpreter: self,
                    code,
                    at: field(frame, FRAME_INSTRUCTION),
                })
            }
        })
    }
}

/// An instruction of a code object that the thread is running.
#[derive(Clone, Copy)]
pub struct Frame {
    interpreter: &'static Interpreter,
    code: usize,
    at: usize,
}

impl Frame {
    /// Tells it from other frames, also from those of a code object that had its address before.
    pub fn identity(self) -> u64 {
        // SAFETY: the code object is live, and so is its file's name.
        let words: [usize; 6] = unsafe {
            let [file, name, lines] =
                [CODE_FILE, CODE_NAME, CODE_LINES].map(|at| field(self.code, at));
            let line = field::<u32>(self.code, self.interpreter.layout.first_line);
            [self.at, file, name, lines, field(file, TEXT_HASH), line as usize]
        };
        let mix = |hash: u64, word| {
            (hash.rotate_left(26) ^ word as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        };
        words.into_iter().fold(0, mix)
    }

    pub fn line(self) -> u32 {
        let offset = self.at.wrapping_sub(self.code + self.interpreter.layout.bytecode);
        // SAFETY: the code object is live, and its table is a `bytes`, which has its data behind its header.
        let (table, first_line) = unsafe {
            let table: usize = field(self.code, CODE_LINES);
            let data = ptr::with_exposed_provenance(table + BYTES_DATA);
            let first_line = field(self.code, self.interpreter.layout.first_line);
            (slice::from_raw_parts(data, field(table, OBJECT_LEN)), first_line)
        };
        // A frame that has not started is outside its instructions.
        line_at(table, first_line, offset / 2).unwrap_or(first_line)
    }

    pub fn file(self) -> impl Iterator<Item = u8> + Clone {
        self.text(CODE_FILE)
    }

    pub fn function(self) -> impl Iterator<Item = u8> + Clone {
        self.text(CODE_NAME)
    }

    /// A string of the code object's, as UTF-8. An instance of a subclass of `str` reads as empty.
    fn text(self, offset: usize) -> impl Iterator<Item = u8> + Clone {
        // SAFETY: the code object is live, and has a string there.
        let (text, len, state): (usize, usize, u8) = unsafe {
            let text = field(self.code, offset);
            (text, field(text, OBJECT_LEN), field(text, TEXT_STATE))
        };
        let (width, is_compact, is_ascii) = (state >> 2 & 7, state & 0x20 != 0, state & 0x40 != 0);
        let start = text + self.interpreter.layout.text_headers[usize::from(!is_ascii)];
        (0..if is_compact { len } else { 0 }).flat_map(move |nth| {
            // SAFETY: a compact string has its characters behind its header.
            let point = unsafe {
                match width {
                    1 => field::<u8>(start, nth).into(),
                    2 => field::<u16>(start, 2 * nth).into(),
                    _ => field::<u32>(start, 4 * nth),
                }
            };
            let mut bytes = [0; 4];
            let len = char::from_u32(point).unwrap_or('\u{fffd}').encode_utf8(&mut bytes).len();
            bytes.into_iter().take(len)
        })
    }
}
