//! Builds the programs in `c/`, and runs commands with and without the library.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::OnceLock;
use std::{env, fs};

use tensalloc::profile::trace::Reader;

pub fn library() -> PathBuf {
    env::current_exe().unwrap().with_file_name("libtensalloc_preload.so")
}

pub fn preloaded(command: &mut Command) -> &mut Command {
    command.env("LD_PRELOAD", library())
}

/// What a command prints. It must succeed in silence, which a library that fails to load is not.
#[track_caller]
pub fn stdout(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let stderr = String::from_utf8_lossy(&stderr);
    assert!(status.success() && stderr.is_empty(), "{command:?}: {status}\n{stderr}");
    String::from_utf8(stdout).unwrap()
}

/// A program of cases, which is built when the first is run.
pub struct Program {
    source: &'static str,
    linked: Option<&'static str>,
    loaded: Option<&'static str>,
    built: OnceLock<PathBuf>,
}

impl Program {
    pub const fn new(source: &'static str) -> Self {
        Self { source, linked: None, loaded: None, built: OnceLock::new() }
    }

    /// Links it against a shared library.
    pub const fn linking(mut self, source: &'static str) -> Self {
        self.linked = Some(source);
        self
    }

    /// Gives it the path of a shared library, as `PLUGIN`.
    pub const fn loading(mut self, source: &'static str) -> Self {
        self.loaded = Some(source);
        self
    }

    pub fn case(&self, name: &str) -> Command {
        let mut command = Command::new(self.built.get_or_init(|| {
            let shared = |source| compile(source, ["-shared".into(), "-fPIC".into()]);
            let linked = self.linked.map(|source| shared(source).display().to_string());
            let loaded = self.loaded.map(|source| format!("-DPLUGIN={:?}", shared(source)));
            compile(self.source, linked.into_iter().chain(loaded))
        }));
        command.arg(name).env_remove("LD_PRELOAD");
        command
    }
}

fn compile(source: &str, flags: impl IntoIterator<Item = String>) -> PathBuf {
    compile_as(&source.replace('.', "_"), source, flags)
}

pub fn compile_as(name: &str, source: &str, flags: impl IntoIterator<Item = String>) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("preload");
    fs::create_dir_all(&folder).unwrap();
    let output = folder.join(name);
    let (compiler, standard) =
        if source.ends_with(".cpp") { ("c++", "-std=c++17") } else { ("cc", "-std=gnu11") };
    stdout(
        Command::new(compiler)
            .arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/preload/c").join(source))
            // The compiler must neither remove a call nor object to one that is wrong on purpose.
            .args([standard, "-O0", "-fno-builtin", "-w", "-rdynamic", "-pthread", "-ldl"])
            .args(flags)
            .arg("-o")
            .arg(&output),
    );
    output
}

/// The case passes on tensalloc.
pub fn alone(program: &Program, case: &str) -> String {
    stdout(preloaded(&mut program.case(case)))
}

/// The case passes on glibc's allocator and on tensalloc, and prints the same on both.
pub fn as_glibc(program: &Program, case: &str) {
    let expected = stdout(&mut program.case(case));
    assert_eq!(alone(program, case), expected);
}

/// The case prints the same while it is recorded, twice to one path, and each trace can be read.
pub fn recorded(program: &Program, case: &str) {
    let (expected, folder) = (stdout(&mut program.case(case)), tempfile::tempdir().unwrap());
    let mut command = program.case(case);
    preloaded(&mut command).env("TENSALLOC_RECORD", folder.path().join("trace"));
    assert_eq!([stdout(&mut command), stdout(&mut command)], [&*expected; 2]);
    let events =
        |file: fs::DirEntry| Reader::open(file.path()).unwrap().map(Result::unwrap).count();
    let counts: Vec<_> = fs::read_dir(&folder).unwrap().map(Result::unwrap).map(events).collect();
    assert!(counts.len() >= 2 && !counts.contains(&0), "{counts:?}");
}
