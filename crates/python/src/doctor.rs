//! The driver's part of `vramp doctor`. Each error names its cure.

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use vramp_base::Size;
use vramp_cuda::{CudaDevice, Driver, Unavailable, Usage};
use vramp_pool::{Device, Gpu};

fn unavailable(cause: Unavailable) -> PyErr {
    PyRuntimeError::new_err(cause.to_string())
}

#[pyfunction]
pub(crate) fn describe_driver() -> PyResult<String> {
    let version = Driver::start().and_then(|driver| Ok(driver.version()?)).map_err(unavailable)?;
    Ok(format!("for CUDA {}.{}", version / 1000, version % 1000 / 10))
}

#[pyfunction]
pub(crate) fn describe_gpus() -> PyResult<Vec<String>> {
    let describe = |gpu: Gpu| {
        let device = CudaDevice::open(gpu)?;
        let usage = Usage::of(device.driver().uuid(gpu)?);
        let name = usage.map_or_else(|| "unknown to NVML".into(), |usage| usage.name);
        Ok(format!("{gpu}: {name}, {}", Size(device.capacity())))
    };
    let describe_all =
        || (0..Driver::start()?.gpu_count()?).map(describe).collect::<Result<_, _>>();
    describe_all().map_err(unavailable)
}

#[pyfunction]
pub(crate) fn print_check(passed: bool, name: &str, outcome: &str) {
    vramp_cli::print_check(passed, name, outcome);
}
