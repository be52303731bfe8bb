//! The heap's settings, which the `TENSALLOC_*` variables also make.

use std::time::Duration;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use tensalloc::HugePages;

#[pyfunction]
pub fn set_huge_pages(when: &str) -> PyResult<()> {
    tensalloc::set_huge_pages(match when {
        "auto" => HugePages::Auto,
        "never" => HugePages::Never,
        "always" => HugePages::Always,
        _ => {
            let message = format!(r#"{when:?} is not "auto", "never" or "always""#);
            return Err(PyValueError::new_err(message));
        }
    });
    Ok(())
}

#[pyfunction]
pub fn set_move_pages(enabled: bool) {
    tensalloc::set_move_pages(enabled);
}

#[pyfunction]
pub fn set_reclaim(py: Python<'_>, enabled: bool) {
    py.detach(|| tensalloc::set_reclaim(enabled));
}

#[pyfunction]
pub fn set_decay_time(seconds: f64) -> PyResult<()> {
    if seconds.is_nan() || seconds < 0.0 {
        let message = format!("the decay time is {seconds} seconds: pass 0 or more, or None");
        return Err(PyValueError::new_err(message));
    }
    tensalloc::set_decay_time(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX));
    Ok(())
}
