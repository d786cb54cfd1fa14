//! What `vramp.load_into` needs from `vramp-checkpoint`.

use std::fs::File;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use pyo3::exceptions::{PyIndexError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use vramp_checkpoint::{Range, Tuning, header, transfer};

/// A tensor's name, dtype, shape, offset and bytes.
type Entry = (String, String, Vec<usize>, u64, usize);
/// A file's index, an offset, bytes, a GPU or `None` for the host, and an address.
type Order = (usize, u64, usize, Option<u16>, u64);

#[pyfunction]
pub fn safetensors_entries(path: PathBuf) -> PyResult<Vec<Entry>> {
    let entries = header::read(File::open(path)?)
        .map_err(|error| PyValueError::new_err(error.to_string()))?;
    Ok(entries.into_iter().map(|e| (e.name, e.dtype, e.shape, e.offset, e.bytes)).collect())
}

/// # Safety
///
/// This writes to raw addresses, so the caller keeps the promises that [`transfer`] asks for.
#[pyfunction]
#[allow(unsafe_code)]
pub unsafe fn read_ranges(
    py: Python<'_>,
    paths: Vec<PathBuf>,
    orders: Vec<Order>,
    threads: NonZeroUsize,
    piece_bytes: NonZeroUsize,
) -> PyResult<()> {
    let files = paths.iter().map(File::open).collect::<Result<Vec<_>, _>>()?;
    let range = |&(index, offset, bytes, gpu, address): &Order| {
        let file = files.get(index).ok_or_else(|| PyIndexError::new_err("no such file"))?;
        Ok(Range { file, offset, bytes, gpu, address })
    };
    let ranges = orders.iter().map(range).collect::<PyResult<Vec<_>>>()?;
    py.detach(|| {
        let mut signals = Ok(());
        let mut is_cancelled = || {
            if signals.is_ok() {
                signals = Python::attach(|py| py.check_signals());
            }
            signals.is_err()
        };
        let tuning = Tuning { threads, piece_bytes };
        // SAFETY: the one caller, `_checkpoint.copies`, passes disjoint tensors that it keeps alive,
        // after synchronizing their GPUs.
        let result = unsafe { transfer(&ranges, tuning, &mut is_cancelled) };
        signals.and(result.map_err(|error| PyRuntimeError::new_err(error.to_string())))
    })
}
