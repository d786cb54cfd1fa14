//! `vramp._native`. The same library exports the runtime's C interface, for the shim.

mod checkpoint;
mod config;
mod doctor;
mod paging;
mod stacks;

#[pyo3::pymodule]
mod _native {
    use std::ffi::OsString;
    use std::path::PathBuf;

    use pyo3::exceptions::PyValueError;
    use pyo3::prelude::*;
    use vramp_base::job::{self, JobDirectory, Milestone};
    use vramp_base::message;
    use vramp_cuda::{Driver, Unavailable};
    use vramp_runtime::PROCESS;
    use vramp_trace::recording::StepSource;

    use crate::paging::raise;

    #[pymodule_export]
    use crate::checkpoint::{read_ranges, safetensors_entries};
    #[pymodule_export]
    use crate::config::{Settings, configure, note_broker, note_declined, settings};
    #[pymodule_export]
    use crate::doctor::{describe_driver, describe_gpus, print_check};
    #[pymodule_export]
    use crate::paging::{
        begin_operator, end_operator, expose, forget_recipes, is_foreign_library,
        is_unknown_operator, list_bytes, peek, spill_totals,
    };

    #[pyfunction]
    fn main(arguments: Vec<OsString>) -> u8 {
        vramp_cli::main(arguments)
    }

    #[pyfunction]
    fn shim_sources() -> Vec<(&'static str, &'static str)> {
        vramp_runtime::SHIM_SOURCES.to_vec()
    }

    #[pyfunction]
    fn missing_driver() -> Option<String> {
        (!Driver::is_installed()).then(|| Unavailable::NoDriver.to_string())
    }

    #[pyfunction]
    fn print_once(line: &str) {
        message::print_once(line);
    }

    #[pyfunction]
    fn note(line: &str) {
        message::note(line);
    }

    #[pyfunction]
    fn decline(cause: &str) {
        message::decline(cause);
    }

    #[pyfunction]
    fn step_aside(cause: &str) {
        PROCESS.step_aside(cause);
    }

    #[pyfunction]
    fn note_installed() {
        job::reach(Milestone::Installed);
    }

    #[pyfunction]
    fn start_recording(py: Python<'_>, folder: PathBuf) -> PyResult<()> {
        // Absolute, since the job may change its working directory before it starts a child.
        let folder = vramp_trace::recording::folder::prepare(&folder)?;
        vramp_base::config::update(|config| drop(config.set("record", folder.as_ref())));
        PROCESS.start_recording(folder, Box::new(crate::stacks::PythonStacks::new(py)));
        Ok(())
    }

    #[pyfunction]
    fn end_step(source: &str) {
        PROCESS.end_step(match source {
            "optimizer" => StepSource::Optimizer,
            "loader" => StepSource::DataLoader,
            _ => StepSource::Manual,
        });
    }

    /// For each GPU in use: its index, and its ledger as JSON and as text.
    #[pyfunction]
    fn ledgers() -> PyResult<Vec<(u16, String, String)>> {
        let cards = PROCESS.cards().map_err(raise)?;
        let ledgers = cards.iter().map(|card| (card.gpu, card.ledger()));
        Ok(ledgers
            .map(|(gpu, ledger)| (gpu, serde_json::json!(ledger).to_string(), ledger.to_string()))
            .collect())
    }

    #[pyfunction]
    fn cuda_has_started() -> bool {
        Driver::has_started()
    }

    #[pyfunction]
    fn quota_status(py: Python<'_>, gpu: u16) -> PyResult<Option<(u64, u64)>> {
        py.detach(|| PROCESS.quota_status(gpu)).map_err(raise)
    }

    #[pyfunction]
    fn resize(py: Python<'_>, gpu: u16, size: &str, capacity: u64) -> PyResult<bool> {
        let portion = parse_portion(size)?;
        py.detach(|| PROCESS.resize_reservation(gpu, portion.of(capacity))).map_err(raise)
    }

    fn parse_portion(size: &str) -> PyResult<vramp_base::Portion> {
        size.parse().map_err(|error| PyValueError::new_err(format!("{size:?}: {error}")))
    }

    #[pyfunction]
    fn format_size(bytes: u64) -> String {
        vramp_base::Size(bytes).to_string()
    }

    #[pyfunction]
    fn printable(text: &str) -> String {
        vramp_base::printable(text)
    }

    #[pyfunction]
    fn finish_recording() {
        PROCESS.finish_recording();
    }

    #[pyfunction]
    fn report_at_exit(explain_if_unused: bool) {
        PROCESS.finish_recording();
        match PROCESS.exit_lines() {
            // Under a launcher, that explains once for the whole tree.
            Some(lines)
                if lines.is_empty() && explain_if_unused && JobDirectory::current().is_none() =>
            {
                message::print(&Driver::why_idle());
            }
            lines => lines.iter().flatten().for_each(|line| message::note(line)),
        }
    }
}
