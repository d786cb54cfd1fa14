//! The process's settings, for Python.

use std::collections::HashMap;
use std::ffi::OsString;
use std::path::PathBuf;

use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use vramp_base::config::{self, Config, ConfigError};

#[pyclass(frozen, get_all)]
pub(crate) struct Settings {
    /// Whether `import torch` should install vramp.
    autoloads: bool,
    /// Whether the user has turned vramp off, and yet asked for something that needs it.
    is_contradictory: bool,
    force: bool,
    has_quota: bool,
    has_broker: bool,
    only_gpu: Option<u16>,
    spills: bool,
    record: Option<PathBuf>,
    /// What the environment of a child must have.
    variables: Vec<(String, OsString)>,
}

#[pyfunction]
pub(crate) fn settings() -> Settings {
    let config = config::current();
    Settings {
        autoloads: config.enable.unwrap_or(config.needs_vramp()) && !config.job.declined,
        is_contradictory: config.enable == Some(false) && config.needs_vramp(),
        force: config.force,
        has_quota: config.has_quota(),
        has_broker: config.job.broker.is_some(),
        only_gpu: config.job.only_gpu,
        spills: config.spill.is_some(),
        record: config.record.clone(),
        variables: config.variables(),
    }
}

/// Reads the variables, and puts these options on top. After an error nothing has changed.
#[pyfunction]
pub(crate) fn configure(options: HashMap<String, OsString>) -> PyResult<Settings> {
    let malformed = |error: ConfigError| PyValueError::new_err(format!("vramp: {error}"));
    let mut new = Config::from_env().map_err(malformed)?;
    options.iter().try_for_each(|(option, value)| new.set(option, value)).map_err(malformed)?;
    vramp_system::spare::resolve_spill(&mut new).map_err(PyRuntimeError::new_err)?;
    config::update(|config| *config = new);
    Ok(settings())
}

#[pyfunction]
pub(crate) fn note_broker(broker: Option<String>, only_gpu: Option<u16>) {
    config::update(|config| (config.job.broker, config.job.only_gpu) = (broker, only_gpu));
}

#[pyfunction]
pub(crate) fn note_declined(declined: bool) {
    config::update(|config| config.job.declined = declined);
}
