//! Tagging GPU memory, and giving it back for a while.

use std::ffi::{CStr, c_char};

use tensalloc::cuda::Contents;
use tensalloc_hooks::regions::{self, Tag};

use crate::boundary::{required, status};
use crate::error::{Failure, Result, Status};

const KEEP_CONTENTS: u32 = 1;

/// # Safety
///
/// `tag` is null, or a C string that lives for `'a`.
unsafe fn name<'a>(tag: *const c_char) -> Result<Option<&'a str>> {
    // SAFETY: the caller's contract.
    let text = (!tag.is_null()).then(|| unsafe { CStr::from_ptr(tag) }.to_str());
    text.transpose().map_err(|_| Failure::invalid("the tag is not UTF-8"))
}

fn known(name: Option<&str>) -> Result<Tag> {
    let name = required(name, "the tag")?;
    Tag::find(name)?.ok_or_else(|| Failure::invalid(format_args!("no region has the tag {name:?}")))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tensalloc_set_region(tag: *const c_char) -> Status {
    status(|| {
        // SAFETY: by the header, it is null or a string.
        regions::set_current(unsafe { name(tag) }?.map(Tag::new).transpose()?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tensalloc_pause(tag: *const c_char, flags: u32) -> Status {
    status(|| {
        let contents = match flags {
            0 => Contents::Drop,
            KEEP_CONTENTS => Contents::Keep,
            _ => return Err(Failure::invalid(format_args!("unknown flags {flags:#x}"))),
        };
        // SAFETY: by the header, the tag is a string, and its memory is not used until it is resumed.
        Ok(unsafe { known(name(tag)?)?.pause(contents) }?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tensalloc_resume(tag: *const c_char) -> Status {
    // SAFETY: by the header, it is a string.
    status(|| Ok(known(unsafe { name(tag) }?)?.resume()?))
}
