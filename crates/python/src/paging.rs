//! Paging, for the calls that Python makes outside PyTorch's dispatcher.
#![allow(unsafe_code)]

use std::path::PathBuf;

use pyo3::exceptions::PyRuntimeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyFloat, PyInt, PyString};
use vramp_runtime::{Error, Pageable, VrampKind};

pub(crate) fn raise(error: Error) -> PyErr {
    PyRuntimeError::new_err(error.to_string())
}

/// The storage of a tensor, or a storage itself, if it can be paged. Any other object has none.
fn pageable(
    object: &Bound<'_, PyAny>,
    position: usize,
    writes: bool,
) -> PyResult<Option<Pageable>> {
    static TORCH: [PyOnceLock<Py<PyAny>>; 3] = [const { PyOnceLock::new() }; 3];
    let (py, [tensor, storage, storage_address]) = (object.py(), &TORCH);
    let address = if object.is_instance(tensor.import(py, "torch._C", "TensorBase")?)? {
        // Sparse tensors have no storage of their own, and no address to give.
        storage_address.import(py, "torch._C", "_storage_address")?.call1((object,)).ok()
    } else if object.is_instance(storage.import(py, "torch._C", "StorageBase")?)? {
        Some(object.getattr(intern!(py, "_cdata"))?)
    } else {
        None
    };
    let Some(address) = address else { return Ok(None) };
    // SAFETY: torch gave the address of the object's storage, and the caller holds the object.
    Ok(unsafe { Pageable::new(address.extract()?, position as u16, writes) })
}

/// Where a storage points for now, if it can be paged.
#[pyfunction]
pub(crate) fn peek(object: &Bound<'_, PyAny>) -> PyResult<Option<u64>> {
    Ok(pageable(object, 0, false)?.map(|storage| storage.address))
}

/// Call before the address of a tensor or a storage is handed out.
#[pyfunction]
pub(crate) fn expose(object: &Bound<'_, PyAny>) -> PyResult<()> {
    let Some(storage) = pageable(object, 0, true)? else { return Ok(()) };
    object.py().detach(|| storage.expose()).map_err(raise)
}

/// Begins an operator. `reads` has the places of the arguments that it does not write.
#[pyfunction]
pub(crate) fn begin_operator(
    py: Python<'_>,
    key: i64,
    is_trusted: bool,
    arguments: Vec<Bound<'_, PyAny>>,
    reads: Vec<usize>,
) -> PyResult<()> {
    let storage = |(at, object)| pageable(object, at, !reads.contains(&at)).transpose();
    let storages =
        arguments.iter().enumerate().filter_map(storage).collect::<PyResult<Vec<_>>>()?;
    let kind = if is_trusted { VrampKind::Trusted } else { VrampKind::Unknown };
    // Any other object may lead to more tensors.
    static TENSOR: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let tensor = TENSOR.import(py, "torch._C", "TensorBase")?;
    let is_plain = |object: &Bound<'_, PyAny>| {
        object.is_none()
            || object.is_instance_of::<PyInt>()
            || object.is_instance_of::<PyFloat>()
            || object.is_instance_of::<PyString>()
            || object.is_instance(tensor).unwrap_or(false)
    };
    let has_all = is_trusted || arguments.iter().all(is_plain);
    py.detach(|| vramp_runtime::begin_python_scope(key as u64, kind, &storages, has_all))
        .map_err(raise)
}

#[pyfunction]
pub(crate) fn end_operator(py: Python<'_>, results: Vec<Bound<'_, PyAny>>) -> PyResult<()> {
    let storages =
        results.iter().filter_map(|object| pageable(object, usize::MAX, true).ok().flatten());
    let storages: Vec<_> = storages.collect();
    py.detach(|| vramp_runtime::end_python_scope(&storages)).map_err(raise)
}

#[pyfunction]
pub(crate) fn forget_recipes(py: Python<'_>, for_good: bool) -> PyResult<()> {
    py.detach(|| vramp_runtime::forget_recipes(for_good)).map_err(raise)
}

/// The bytes that have been paged in and recomputed so far, on all GPUs.
#[pyfunction]
pub(crate) fn spill_totals(py: Python<'_>) -> (u64, u64) {
    py.detach(|| vramp_runtime::PROCESS.spill_totals())
}

#[pyfunction]
pub(crate) fn list_bytes(py: Python<'_>, gpu: u16) -> Option<u64> {
    py.detach(|| vramp_runtime::list_bytes(gpu))
}

#[pyfunction]
pub(crate) fn is_foreign_library(path: PathBuf) -> bool {
    vramp_runtime::is_foreign_library(&path)
}

/// Whether a native operator of this name may keep its tensors' addresses.
#[pyfunction]
pub(crate) fn is_unknown_operator(name: &str) -> bool {
    vramp_runtime::kind_of(name, false) == VrampKind::Unknown
}
