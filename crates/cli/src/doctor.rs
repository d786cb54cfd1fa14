use std::ffi::OsString;
use std::process::Command;

use crate::output;

/// Runs in the job's Python, which need not have vramp installed.
const SCRIPT: &str = include_str!("doctor.py");

/// Check the driver, the GPUs, torch, the compiler and the shim, and say what would cure a failure
#[derive(clap::Args)]
#[command(after_help = "Examples:
  vramp doctor
  vramp doctor --python .venv/bin/python
  vramp doctor --no-gpu                  compile the shim while building an image")]
pub(crate) struct Doctor {
    /// The interpreter that runs your jobs
    #[arg(long, value_name = "PATH", default_value = "python3")]
    python: OsString,
    /// Leave out the checks that need a driver
    #[arg(long)]
    no_gpu: bool,
}

impl Doctor {
    pub fn main(self) -> u8 {
        let mut command = Command::new(&self.python);
        command.args(["-c", SCRIPT]).args(self.no_gpu.then_some("--no-gpu"));
        // The checks install vramp themselves, a step at a time.
        command.env("VRAMP_ENABLE", "0");
        match command.status() {
            Ok(status) if status.success() => 0,
            Ok(status) if status.code().is_some() => 1,
            Ok(status) => output::fail(format_args!("that check crashed, with {status}"), 1),
            Err(error) => output::fail(
                format_args!("can't run {:?}: {error} (name one with --python)", self.python),
                crate::BAD_INPUT,
            ),
        }
    }
}
