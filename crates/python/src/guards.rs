//! What `_guards.py` needs around the calls that the heap must know of.

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use tensalloc::internal::global::{self, Absence};

#[pyfunction]
pub fn heed_address_limit() {
    global::heed_address_limit();
}

/// A context manager, within which the process has no thread of the heap's.
#[pyclass(module = "tensalloc._native")]
pub struct NoReclaimer(Option<Absence>);

#[pymethods]
impl NoReclaimer {
    #[new]
    fn new() -> Self {
        Self(None)
    }

    fn __enter__(&mut self) {
        self.0 = Some(Absence::begin());
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&mut self, _exception: &Bound<'_, PyTuple>) {
        self.0 = None;
    }
}
