//! The runtime's spilling, for `vramp._saved` and `vramp._spill`.

use std::collections::HashSet;

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use vramp_runtime::spill;

/// A saved tensor that may be paged.
#[pyclass(frozen)]
pub(crate) struct Paging {
    /// Declared first, so that it is dropped while the tensor is still alive.
    saved: spill::Saved,
    _tensor: Py<PyAny>,
}

#[pymethods]
impl Paging {
    fn unpack(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.saved.unpack()).map_err(PyRuntimeError::new_err)
    }
}

/// `implementation` is the tensor's `_cdata`.
#[pyfunction]
pub(crate) fn save(tensor: Py<PyAny>, implementation: u64) -> PyResult<Option<Paging>> {
    let saved = spill::Saved::new(implementation).map_err(PyRuntimeError::new_err)?;
    Ok(saved.map(|saved| Paging { saved, _tensor: tensor }))
}

#[pyfunction]
pub(crate) fn pin(address: u64) -> PyResult<()> {
    spill::pin(address).map_err(PyRuntimeError::new_err)
}

#[pyfunction]
pub(crate) fn pin_all() -> PyResult<()> {
    spill::pin_all().map_err(PyRuntimeError::new_err)
}

#[pyfunction]
pub(crate) fn end_pass() -> PyResult<bool> {
    spill::end_pass().map_err(PyRuntimeError::new_err)
}

#[pyfunction]
pub(crate) fn set_alone(is_alone: bool) -> PyResult<()> {
    spill::set_alone(is_alone).map_err(PyRuntimeError::new_err)
}

#[pyfunction]
pub(crate) fn has_saved() -> PyResult<bool> {
    spill::has_saved().map_err(PyRuntimeError::new_err)
}

#[pyfunction]
pub(crate) fn has_stranded() -> PyResult<bool> {
    spill::has_stranded().map_err(PyRuntimeError::new_err)
}

/// Rescues stranded blocks if every other thread is in one of the `waiting` functions. Otherwise
/// returns the function that one is in. No bytecode runs here, so none can take the GIL meanwhile.
#[pyfunction]
pub(crate) fn rescue(
    py: Python<'_>,
    hot: Vec<u64>,
    waiting: HashSet<(String, String)>,
) -> PyResult<Option<String>> {
    let (sys, own) = (py.import("sys")?, py.import("_thread")?.call_method0("get_ident")?);
    let frames = sys.call_method0("_current_frames")?.cast_into::<PyDict>()?;
    frames.del_item(own)?;
    for frame in frames.values() {
        let module = frame.getattr("f_globals")?.call_method1("get", ("__name__", ""))?;
        let place = (module.extract()?, frame.getattr("f_code")?.getattr("co_name")?.extract()?);
        if !waiting.contains(&place) {
            return Ok(Some(format!("{}.{}", place.0, place.1)));
        }
    }
    spill::rescue(&hot).map(|()| None).map_err(PyRuntimeError::new_err)
}
