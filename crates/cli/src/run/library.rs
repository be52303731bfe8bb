//! Finds the preloaded library, and names it to the loader.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use elf::ElfStream;
use elf::endian::NativeEndian;

const FILE: &str = "libtensalloc_preload.so";

pub struct Library {
    folder: PathBuf,
}

impl Library {
    /// Looks beside the command, as cargo leaves it, and in `../lib`, as a wheel or a prefix has it.
    pub fn find() -> anyhow::Result<Self> {
        let command = env::current_exe().context("cannot tell where this command is")?;
        let beside = command.parent().context("this command is in no folder")?;
        let folders = [beside.to_owned(), beside.with_file_name("lib")];
        let Some(folder) = folders.iter().find(|folder| folder.join(FILE).exists()) else {
            bail!(
                "{FILE} is in neither {} nor {}: build it with `cargo build --release --package \
                 tensalloc-preload`, and copy it from target/release to either",
                folders[0].display(),
                folders[1].display(),
            );
        };
        let library = Self { folder: folder.clone() };
        library.check().with_context(|| format!("cannot preload {}", library.path().display()))?;
        Ok(library)
    }

    pub fn path(&self) -> PathBuf {
        self.folder.join(FILE)
    }

    /// The loader would skip a library that it cannot load, and run the program on glibc's heap.
    fn check(&self) -> anyhow::Result<()> {
        ElfStream::<NativeEndian, _>::open_stream(File::open(self.path())?)
            .context("it is not a whole shared library")?;
        ensure!(
            !(self.folder_has(b':') || self.folder_has(b' ') && self.folder_has(b';')),
            "the loader would split its path; move it to one without `:` or `;`"
        );
        Ok(())
    }

    fn folder_has(&self, byte: u8) -> bool {
        self.folder.as_os_str().as_bytes().contains(&byte)
    }

    /// The variables that load it ahead of whatever is preloaded already.
    pub fn variables(&self) -> Vec<(&'static str, OsString)> {
        // A space ends an entry of `LD_PRELOAD`, but not one of the search path.
        if self.folder_has(b' ') {
            vec![preload(FILE.as_ref()), search_first(self.folder.as_os_str())]
        } else {
            vec![preload(self.path().as_os_str())]
        }
    }
}

/// Drops other copies of the library, such as that of an outer `tensalloc run`.
fn preload(library: &OsStr) -> (&'static str, OsString) {
    let before = env::var_os("LD_PRELOAD").unwrap_or_default();
    let others = before.as_bytes().split(|byte| b" :".contains(byte)).filter(|entry| {
        !entry.is_empty() && entry.rsplit(|&byte| byte == b'/').next() != Some(FILE.as_bytes())
    });
    let entries: Vec<_> = [library.as_bytes()].into_iter().chain(others).collect();
    ("LD_PRELOAD", OsString::from_vec(entries.join(&b':')))
}

fn search_first(folder: &OsStr) -> (&'static str, OsString) {
    let mut folders = folder.to_owned();
    // An empty entry would mean the current folder.
    if let Some(before) = env::var_os("LD_LIBRARY_PATH").filter(|before| !before.is_empty()) {
        folders.extend([OsStr::new(":"), &before]);
    }
    ("LD_LIBRARY_PATH", folders)
}
