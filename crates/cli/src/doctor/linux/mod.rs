//! What Linux offers this process, and so the programs that are started as it was.

mod limits;
mod pages;

use std::fs;
use std::path::Path;

use tensalloc::internal::heap::{Kernel, Os};

use super::Finding;
use crate::run::library::Library;

pub fn findings() -> Vec<Finding> {
    let files = Files(Path::new("/"));
    vec![
        library(),
        pages::huge(files, Kernel.page_size()),
        pages::moving(),
        pages::purging(),
        limits::memory(),
        limits::address_space(),
        limits::overcommit(files),
        limits::mappings(files),
    ]
}

fn library() -> Finding {
    match Library::find() {
        Ok(library) => Finding::new("library", library.path().display().to_string()),
        Err(error) => Finding::new("library", "not usable, so `tensalloc run` will fail")
            .advise(format!("{error:#}")),
    }
}

/// The root of `/proc` and `/sys`.
#[derive(Clone, Copy)]
struct Files<'a>(&'a Path);

impl Files<'_> {
    fn read(self, path: &str) -> Option<String> {
        let bytes = fs::read(self.0.join(path.trim_start_matches('/'))).ok()?;
        Some(String::from_utf8_lossy(&bytes).trim().to_owned())
    }

    /// The word in brackets, in a file such as `always [madvise] never`.
    fn choice(self, path: &str) -> Option<String> {
        Some(self.read(path)?.split_once('[')?.1.split_once(']')?.0.to_owned())
    }
}

/// Runs `check` on a machine that has only `files`.
#[cfg(test)]
fn with_files(files: &[(&str, &str)], check: impl FnOnce(Files<'_>) -> Finding) -> Finding {
    let root = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = root.path().join(name.trim_start_matches('/'));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
    }
    check(Files(root.path()))
}
