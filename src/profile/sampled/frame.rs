//! One call in a stack, and whether the user wrote it.

use std::fmt;

/// Parts of a path that mark installed code: packages, toolchains, the system and this allocator.
const LIBRARY_PATHS: &[&str] = &[
    "/site-packages/",
    "/dist-packages/",
    "/lib/python3",
    "/lib64/python3",
    "<frozen ",
    "/rustc/",
    "/rustlib/",
    "/rust/deps/",
    "/registry/src/",
    "/git/checkouts/",
    "/include/c++/",
    "/usr/include/",
    "/usr/lib/",
    "/usr/lib64/",
    "/libc.so",
    "/ld-linux",
    "/libstdc++.so",
    "/libpython3",
    "/libtensalloc",
    "/python/tensalloc/",
    concat!(env!("CARGO_MANIFEST_DIR"), "/src/"),
    concat!(env!("CARGO_MANIFEST_DIR"), "/crates/heap/"),
];

/// How the names of library functions start, for programs that have symbols and no line numbers.
const LIBRARY_FUNCTIONS: &[&str] = &[
    "alloc::",
    "core::",
    "std::",
    "hashbrown::",
    "tensalloc::",
    "tensalloc_heap::",
    "__rust",
    "__gnu_cxx::",
    "operator new",
];

/// What kind of code a frame runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Language {
    /// Machine code.
    #[default]
    Native,
    /// CPython's bytecode.
    Python,
}

/// One call in a stack. A function that was inlined has a frame of its own.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub struct Frame {
    /// What kind of code it runs.
    pub language: Language,
    /// The function, demangled. Without symbols, the module's name and an offset: `libz.so+0x51f0`.
    pub function: String,
    /// The source file, or empty if that is not known.
    pub file: String,
    /// The line in that file, from 1, or 0 if that is not known.
    pub line: u32,
    /// The path of the program or library. It is empty for Python.
    pub module: String,
}

impl Frame {
    /// A frame of Python code.
    pub fn python(file: &str, line: u32, function: &str) -> Self {
        Self { language: Language::Python, ..Self::native("", file, line, function) }
    }

    /// A frame of machine code.
    pub fn native(module: &str, file: &str, line: u32, function: &str) -> Self {
        let (module, file, function) = (module.into(), file.into(), function.into());
        Self { language: Language::Native, function, file, line, module }
    }

    /// Whether it belongs to an installed package, a standard library or the system, going by its names.
    pub fn is_library(&self) -> bool {
        let is_installed = |path: &str| LIBRARY_PATHS.iter().any(|part| path.contains(part));
        // The methods of traits are named `<Type as Trait>::method`.
        let function = self.function.trim_start_matches('<');
        let is_known = |start: &&str| {
            function.starts_with(start)
                || function.strip_prefix("T as ").is_some_and(|rest| rest.starts_with(start))
        };
        // `#[global_allocator]` makes `__rust_alloc` and its kin, and gives them a line of the user's.
        let is_shim = function.trim_start_matches("__rustc::").starts_with("__rust_");
        is_shim
            || is_installed(&self.file)
            || is_installed(&self.module)
            || self.file.is_empty() && LIBRARY_FUNCTIONS.iter().any(is_known)
    }
}

/// `file:line in function`, or as much of that as is known.
impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.file.as_str(), self.line) {
            ("", _) => f.write_str(&self.function),
            (file, 0) => write!(f, "{file} in {}", self.function),
            (file, line) => write!(f, "{file}:{line} in {}", self.function),
        }
    }
}
