use std::ffi::OsString;
use std::path::PathBuf;

use vramp_explain::{Portion, Size};
use vramp_launch::LaunchError;
use vramp_launch::spill::{self, SPILL_CHECKED};

use crate::output;

/// Run a command, with vramp as PyTorch's allocator in every process that it starts
#[derive(clap::Args)]
#[command(after_help = "Examples:
  vramp run -- python train.py --epochs 3
  vramp run --reserve 20G --wait 2h -- python train.py
  vramp run --reserve 80% --gpus 4 -- torchrun --nproc-per-node 4 train.py
  vramp run --spill 32G -- python train.py
  vramp run --record recordings -- python train.py")]
pub(crate) struct Run {
    #[command(flatten)]
    terms: Terms,
    /// Record every allocation with its Python stack, in one file for each process
    #[arg(long, value_name = "DIR", env = "VRAMP_RECORD")]
    record: Option<PathBuf>,
    /// When a GPU is full, borrow up to this much host memory for it, and run more slowly
    #[arg(long, value_name = "SIZE", env = "VRAMP_SPILL")]
    spill: Option<Size>,
    /// The most workspace that cudnn.benchmark may try, such as 2G or all [default: scaled to the job]
    #[arg(long, value_name = "SIZE", env = "VRAMP_TRIAL_WORKSPACE")]
    trial_workspace: Option<Portion>,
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
    pub fn main(self, quiet: bool) -> u8 {
        if quiet {
            vramp_launch::tree::be_quiet();
        }
        self.launch().unwrap_or_else(|error| output::fail(&error, error.status()))
    }

    fn launch(self) -> Result<u8, LaunchError> {
        let mut settings = Vec::new();
        if let Some(size) = self.spill {
            spill::check(size).map_err(LaunchError::Refused)?;
            settings.extend([("VRAMP_SPILL", format!("{}B", size.0)), (SPILL_CHECKED, "1".into())]);
        }
        settings.extend(self.trial_workspace.map(|bound| ("VRAMP_TRIAL_WORKSPACE", bound.exact())));
        let (program, arguments) = (&self.command[0], &self.command[1..]);
        vramp_launch::run(program, arguments, self.record.as_deref(), &self.terms.into(), &settings)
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
