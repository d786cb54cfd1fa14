//! `vramp._native`. The same library exports the runtime's C interface, for the shim.

#[pyo3::pymodule]
mod _native {
    use std::ffi::OsString;

    use pyo3::prelude::*;
    use vramp_cuda::{Driver, Unavailable};
    use vramp_launch::tree::{self, Milestone, Tree};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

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
        tree::print_once(line);
    }

    #[pyfunction]
    fn step_aside(cause: &str) {
        vramp_runtime::step_aside(cause);
    }

    #[pyfunction]
    fn note_installed() {
        tree::reach(Milestone::Installed);
    }

    #[pyfunction]
    fn report_at_exit(explain_if_unused: bool) {
        match vramp_runtime::exit_lines() {
            // Under a launcher, that explains once for the whole tree.
            Some(lines) if lines.is_empty() && explain_if_unused && Tree::current().is_none() => {
                tree::print(&vramp_launch::why_idle());
            }
            lines => lines.iter().flatten().for_each(|line| tree::print(line)),
        }
    }
}
