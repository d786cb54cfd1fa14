use std::ffi::OsString;
use std::path::PathBuf;

use crate::output;

/// Run a command, with vramp as PyTorch's allocator in every process that it starts
#[derive(clap::Args)]
#[command(after_help = "Examples:
  vramp run -- python train.py --epochs 3
  vramp run -- torchrun --nproc-per-node 8 train.py
  vramp run --record recordings -- python train.py")]
pub(crate) struct Run {
    /// Record every allocation with its Python stack, in one file for each process
    #[arg(long, value_name = "DIR", env = "VRAMP_RECORD")]
    record: Option<PathBuf>,
    /// The program, and then its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Run {
    #[cfg(target_os = "linux")]
    pub fn main(self) -> u8 {
        vramp_launch::run(&self.command[0], &self.command[1..], self.record.as_deref())
            .unwrap_or_else(|error| output::fail(&error, error.status()))
    }

    #[cfg(not(target_os = "linux"))]
    pub fn main(self) -> u8 {
        output::fail("`run` needs Linux and an NVIDIA GPU", crate::RUN_FAILED)
    }
}
