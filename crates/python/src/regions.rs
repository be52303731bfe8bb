//! Tagging GPU memory, and giving it back for a while.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use tensalloc::cuda::Contents;
use tensalloc_hooks::regions::{self, Tag};

use crate::error::from_storage;

fn known(name: &str) -> PyResult<Tag> {
    let found = Tag::find(name).map_err(from_storage)?;
    found.ok_or_else(|| PyValueError::new_err(format!("no region has the tag {name:?}")))
}

/// Returns the tag that this thread had.
#[pyfunction]
#[pyo3(signature = (tag))]
pub fn set_region(tag: Option<&str>) -> PyResult<Option<&'static str>> {
    let tag = tag.map(Tag::new).transpose().map_err(from_storage)?;
    Ok(regions::set_current(tag).map(Tag::name))
}

/// Nothing may use the tag's memory until it is resumed.
#[pyfunction]
pub fn pause(py: Python<'_>, tag: &str, keep: bool) -> PyResult<()> {
    let (tag, contents) = (known(tag)?, if keep { Contents::Keep } else { Contents::Drop });
    // SAFETY: the package's function passes this contract on.
    py.detach(|| unsafe { tag.pause(contents) }).map_err(from_storage)
}

#[pyfunction]
pub fn resume(py: Python<'_>, tag: &str) -> PyResult<()> {
    let tag = known(tag)?;
    py.detach(|| tag.resume()).map_err(from_storage)
}
