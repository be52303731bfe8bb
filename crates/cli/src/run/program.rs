//! Finds the program, and sees whether the loader will preload anything into it.

use std::ffi::{CString, OsStr};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::{env, io};

use elf::ElfStream;
use elf::abi::PT_INTERP;
use elf::endian::AnyEndian;
use elf::file::Class;

/// The file that a shell would run for `name`.
pub fn locate(name: &OsStr) -> io::Result<PathBuf> {
    if name.as_bytes().contains(&b'/') {
        return runnable(name.into());
    }
    let mut failure = io::Error::new(io::ErrorKind::NotFound, "it is not in PATH");
    for folder in env::split_paths(&env::var_os("PATH").unwrap_or_else(|| "/bin:/usr/bin".into())) {
        // With no slash, as from an empty entry, the path would be searched for again.
        let file = Path::new(".").join(folder).join(name);
        if file.is_file() {
            match runnable(file) {
                Ok(file) => return Ok(file),
                Err(error) => failure = error,
            }
        }
    }
    Err(failure)
}

fn runnable(file: PathBuf) -> io::Result<PathBuf> {
    if file.is_dir() {
        return Err(io::ErrorKind::IsADirectory.into());
    }
    let path = CString::new(file.as_os_str().as_bytes())?;
    // SAFETY: the path is terminated.
    match unsafe { libc::access(path.as_ptr(), libc::X_OK) } {
        0 => Ok(file),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Why `LD_PRELOAD` will have no effect on `program`, if its file shows that. A script's does not.
pub fn obstacle(program: &Path) -> Option<&'static str> {
    let metadata = program.metadata().ok().filter(|metadata| metadata.is_file())?;
    let file = File::open(program).ok()?;
    let elf = ElfStream::<AnyEndian, _>::open_stream(&file).ok()?;
    let Some(interpreter) = elf.segments().iter().find(|segment| segment.p_type == PT_INTERP)
    else {
        return Some("is linked statically");
    };
    let mut loader = vec![0; interpreter.p_filesz.min(libc::PATH_MAX as u64) as usize];
    file.read_exact_at(&mut loader, interpreter.p_offset).ok()?;
    // SAFETY: no preconditions.
    let (user, group) = unsafe { (libc::getuid(), libc::getgid()) };
    let changes_to = |bit, owner, own| metadata.mode() & bit != 0 && owner != own;

    if elf.ehdr.class == Class::ELF32 {
        Some("is a 32-bit program")
    } else if String::from_utf8_lossy(&loader).contains("ld-musl") {
        Some("is linked with musl")
    } else if changes_to(libc::S_ISUID, metadata.uid(), user)
        || changes_to(libc::S_ISGID, metadata.gid(), group)
    {
        Some("changes its user or group")
    } else {
        None
    }
}
