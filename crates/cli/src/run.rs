use std::ffi::OsString;

use vramp_base::Config;
use vramp_launch::LaunchError;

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
    quota: Quota,
    /// Record every allocation with its Python stack, in one file for each process [env: VRAMP_RECORD]
    #[arg(long, value_name = "DIR")]
    record: Option<OsString>,
    /// When a GPU is full, borrow up to this much host memory, such as 32G, 50% or auto [env: VRAMP_SPILL]
    #[arg(long, value_name = "SIZE")]
    spill: Option<OsString>,
    /// The most workspace that cudnn.benchmark may try, such as 2G or all [default: scaled to the job] [env: VRAMP_TRIAL_WORKSPACE]
    #[arg(long, value_name = "SIZE")]
    trial_workspace: Option<OsString>,
    /// The program, and then its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Hold memory for the parent process until it ends. `vramp.install()` starts this
#[derive(clap::Args)]
#[command(hide = true)]
pub(crate) struct Hold {
    #[command(flatten)]
    quota: Quota,
    /// The visible GPU to use, in place of choosing one
    #[arg(long)]
    only: Option<u16>,
}

#[derive(clap::Args)]
struct Quota {
    /// Hold this much of a GPU from launch to exit, such as 20G, 80% or all. Picks a GPU with room [env: VRAMP_RESERVE]
    #[arg(long, value_name = "SIZE")]
    reserve: Option<OsString>,
    /// Cap the job's whole use of each GPU, contexts and libraries included [env: VRAMP_LIMIT]
    #[arg(long, value_name = "SIZE")]
    limit: Option<OsString>,
    /// Reserve on this many GPUs, all or none [env: VRAMP_GPUS]
    #[arg(long, value_name = "N")]
    gpus: Option<OsString>,
    /// Give up waiting for room after this long, such as 30m [default: never, but 0s under Slurm] [env: VRAMP_WAIT]
    #[arg(long, value_name = "TIME")]
    wait: Option<OsString>,
    /// What each process's context and libraries are allowed, and what `all` leaves free [default: 1G] [env: VRAMP_HEADROOM]
    #[arg(long, value_name = "SIZE")]
    headroom: Option<OsString>,
}

impl Quota {
    fn options(self) -> [(&'static str, Option<OsString>); 5] {
        let Quota { reserve, limit, gpus, wait, headroom } = self;
        [
            ("reserve", reserve),
            ("limit", limit),
            ("gpus", gpus),
            ("wait", wait),
            ("headroom", headroom),
        ]
    }
}

/// What the variables say, and the same with these options on top.
fn configure(
    options: impl IntoIterator<Item = (&'static str, Option<OsString>)>,
) -> Result<(Config, Config), LaunchError> {
    let inherited = Config::from_env().map_err(|error| LaunchError::Refused(error.to_string()))?;
    let mut settings = inherited.clone();
    for (option, value) in options.into_iter().filter_map(|(name, value)| Some((name, value?))) {
        settings.set(option, &value).map_err(|mut error| {
            error.name = format!("--{}", option.replace('_', "-"));
            LaunchError::Refused(error.to_string())
        })?;
    }
    Ok((inherited, settings))
}

impl Run {
    pub fn main(self, quiet: bool) -> u8 {
        let Run { quota, record, spill, trial_workspace, command } = self;
        let own = [
            ("record", record),
            ("spill", spill),
            ("trial_workspace", trial_workspace),
            ("quiet", quiet.then(|| "1".into())),
        ];
        let status =
            configure(quota.options().into_iter().chain(own)).and_then(|(inherited, settings)| {
                vramp_launch::run(&command[0], &command[1..], settings, &inherited)
            });
        status.unwrap_or_else(|error| output::fail(&error, error.status()))
    }
}

impl Hold {
    /// Prints one line of JSON: the broker's socket and the variables to set, or the error.
    pub fn main(self) -> u8 {
        let granted = |broker: Option<&str>, variables: &[(&str, String)]| {
            _ = output::finish(serde_json::json!({"broker": broker, "variables": variables}), 0)
        };
        let held = configure(self.quota.options())
            .and_then(|(_, settings)| vramp_launch::hold_for_parent(settings, self.only, granted));
        match held {
            Ok(()) => 0,
            Err(error) => {
                output::finish(serde_json::json!({"error": error.to_string()}), error.status())
            }
        }
    }
}
