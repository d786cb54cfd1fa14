use std::ffi::OsString;
use std::path::PathBuf;

use vramp_explain::{Portion, Size};

use crate::output;

/// Run a command, with vramp as PyTorch's allocator in every process that it starts
#[derive(clap::Args)]
#[command(after_help = "Examples:
  vramp run -- python train.py --epochs 3
  vramp run --reserve 20G --wait 2h -- python train.py
  vramp run --reserve 80% --gpus 4 -- torchrun --nproc-per-node 4 train.py
  vramp run --record recordings -- python train.py")]
pub(crate) struct Run {
    #[command(flatten)]
    terms: Terms,
    /// Record every allocation with its Python stack, in one file for each process
    #[arg(long, value_name = "DIR", env = "VRAMP_RECORD")]
    record: Option<PathBuf>,
    /// The program, and then its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Hold memory for the parent process until it ends. `vramp.install()` starts this
#[derive(clap::Args)]
#[command(hide = true)]
pub(crate) struct Hold {
    #[command(flatten)]
    terms: Terms,
    /// The visible GPU to use, in place of choosing one
    #[arg(long)]
    only: Option<u16>,
}

#[derive(clap::Args)]
struct Terms {
    /// Hold this much of a GPU from launch to exit, such as 20G, 80% or all. Picks a GPU with room
    #[arg(long, value_name = "SIZE", env = "VRAMP_RESERVE")]
    reserve: Option<Portion>,
    /// Cap the job's whole use of each GPU, contexts and libraries included
    #[arg(long, value_name = "SIZE", env = "VRAMP_LIMIT")]
    limit: Option<Portion>,
    /// Reserve on this many GPUs, all or none
    #[arg(long, value_name = "N", env = "VRAMP_GPUS", value_parser = clap::value_parser!(u16).range(1..))]
    gpus: Option<u16>,
    /// Give up waiting for room after this long, such as 30m [default: never, but 0s under Slurm]
    #[arg(long, value_name = "TIME", env = "VRAMP_WAIT", value_parser = humantime::parse_duration)]
    wait: Option<std::time::Duration>,
    /// What each process's context and libraries are allowed, and what `all` leaves free
    #[arg(long, value_name = "SIZE", env = "VRAMP_HEADROOM", default_value = "1G")]
    headroom: Size,
}

impl From<Terms> for vramp_launch::Terms {
    fn from(Terms { reserve, limit, gpus, wait, headroom }: Terms) -> Self {
        vramp_launch::Terms {
            reserve,
            limit,
            gpus: gpus.map(usize::from),
            wait,
            headroom: headroom.0.min(1 << 50),
        }
    }
}

impl Run {
    pub fn main(self) -> u8 {
        vramp_launch::run(
            &self.command[0],
            &self.command[1..],
            self.record.as_deref(),
            &self.terms.into(),
        )
        .unwrap_or_else(|error| output::fail(&error, error.status()))
    }
}

impl Hold {
    /// Prints one line of JSON: the variables to set, or the error.
    pub fn main(self) -> u8 {
        let granted = |variables: &[(&str, String)]| {
            _ = output::finish(serde_json::json!({"variables": variables}), 0)
        };
        match vramp_launch::hold_for_parent(&self.terms.into(), self.only, granted) {
            Ok(()) => 0,
            Err(error) => {
                output::finish(serde_json::json!({"error": error.to_string()}), error.status())
            }
        }
    }
}
