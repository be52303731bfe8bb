//! Modules and kernels.
//!
//! No PTX is run. A kernel is known by the end of its name, and must declare the parameters that
//! go with that name.

use super::streams::Stream;
use super::{ContextId, Handle, Machine, Mode, Route, Work};
use crate::status::{Fault, Result, Status};
use crate::violation::Kind;

#[derive(Clone, Copy)]
enum Kernel {
    Fill,
    Check,
    Copy,
    Spin,
}

/// Each kernel's name and its parameters: a pointer, a number of either width, or a 32-bit word.
const KERNELS: [(Kernel, &str, &str); 4] = [
    (Kernel::Fill, "fill", "pnw"),
    (Kernel::Check, "check", "pnwp"),
    (Kernel::Copy, "copy", "ppn"),
    (Kernel::Spin, "spin", "n"),
];

pub struct Module {
    context: ContextId,
    /// Each entry's name, and the sizes of its parameters.
    entries: Vec<(String, Vec<usize>)>,
}

pub struct Function {
    module: Handle,
    kernel: Kernel,
    sizes: Vec<usize>,
}

impl Machine {
    pub fn load_module(&mut self, ptx: &str) -> Result<Handle> {
        let context = self.current()?;
        let entries = entries(ptx).ok_or(Status::INVALID_PTX)?;
        Ok(self.modules.insert(Module { context, entries }))
    }

    pub fn unload_module(&mut self, module: Handle) -> Result {
        self.functions.live.retain(|_, function| function.module != module);
        self.modules.remove(module).map(drop)
    }

    pub fn function(&mut self, module: Handle, name: &str) -> Result<Handle> {
        let entries = &self.modules.get(module)?.entries;
        let sizes =
            entries.iter().find(|entry| entry.0 == name).ok_or(Status::NOT_FOUND)?.1.clone();
        let fits = |(sort, size)| matches!((sort, size), ('p' | 'n', &8) | ('w' | 'n', &4));
        let known = KERNELS.iter().find(|(_, ending, sorts)| {
            name.ends_with(ending)
                && sorts.len() == sizes.len()
                && sorts.chars().zip(&sizes).all(fits)
        });
        Ok(self.functions.insert(Function {
            module,
            kernel: known.ok_or(Status::NOT_SUPPORTED)?.0,
            sizes,
        }))
    }

    pub fn parameter_sizes(&self, function: Handle) -> Result<&[usize]> {
        Ok(&self.functions.get(function)?.sizes)
    }

    pub fn launch(&mut self, function: Handle, arguments: &[u64], stream: Stream) -> Result {
        let function = self.functions.get(function)?;
        if self.modules.get(function.module)?.context != stream.context {
            return Err(Status::INVALID_HANDLE
                .blame(Kind::Context, "the kernel and the stream differ in context"));
        }
        // A card would fail some later call. Failing this one points at the culprit.
        let words = |address: u64, words: u64, mode| {
            if !address.is_multiple_of(4) {
                return Err(Status::MISALIGNED_ADDRESS
                    .blame(Kind::BadAccess, format!("{address:#x} is not aligned")));
            }
            let place =
                self.locate(address, words.saturating_mul(4), mode, Route::Direct(stream.context));
            place.map_err(|fault| Fault { status: Status::ILLEGAL_ADDRESS, ..fault })
        };
        let word = |value: u64| (value as u32).to_le_bytes();
        let work = match (function.kernel, arguments) {
            (Kernel::Fill, &[to, count @ 1..=u64::MAX, value]) => {
                Work::fill(words(to, count, Mode::Write)?, word(value))
            }
            (Kernel::Check, &[from, count @ 1..=u64::MAX, value, errors]) => Work::Check {
                from: words(from, count, Mode::Read)?,
                word: word(value),
                errors: words(errors, 1, Mode::Atomic)?,
            },
            (Kernel::Copy, &[to, from, count @ 1..=u64::MAX]) => {
                Work::copy(words(to, count, Mode::Write)?, words(from, count, Mode::Read)?)
            }
            _ => Work::Spin,
        };
        self.enqueue(stream, work)
    }
}

/// Reads the declarations of the form `.entry name(.param .u64 first, ...)`.
fn entries(ptx: &str) -> Option<Vec<(String, Vec<usize>)>> {
    let code =
        ptx.lines().map(|line| line.split("//").next().unwrap_or("")).collect::<Vec<_>>().join(" ");
    let (header, entries) = code.split_once(".entry")?;
    let size = |parameter: &str| match parameter.split_whitespace().nth(1) {
        Some(".u64" | ".s64" | ".b64") => 8,
        Some(".u32" | ".s32" | ".b32" | ".f32") => 4,
        _ => 0,
    };
    let entry = |text: &str| {
        let (name, rest) = text.split_once('(')?;
        Some((name.trim().into(), rest.split_once(')')?.0.split(',').map(size).collect()))
    };
    (header.contains(".version") && header.contains(".target")).then_some(())?;
    entries.split(".entry").map(entry).collect()
}
