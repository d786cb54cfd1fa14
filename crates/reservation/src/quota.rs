//! `--reserve` and `--limit`: checking what was asked for, and obtaining it.

use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;

use vramp_base::message;
use vramp_base::{Config, Size};
use vramp_cuda::{Driver, Usage};
use vramp_pool::{Gpu, PAGE};
use vramp_system::channel::Channel;

use crate::broker::Broker;
use crate::error::ReservationError;
use crate::pages::Taken;
use crate::queue::{self, Request, Sleep};

const VISIBLE: &str = "CUDA_VISIBLE_DEVICES";

/// The settings that say what to hold, and for how long to wait.
pub struct Quota<'a>(pub &'a Config);

pub struct Grant {
    pub broker: Broker,
    /// What the job's environment needs.
    pub variables: Vec<(&'static str, String)>,
}

fn refuse<T>(reason: impl Into<String>) -> Result<T, ReservationError> {
    Err(ReservationError::Refused(reason.into()))
}

fn base_name(word: &OsString) -> String {
    Path::new(word).file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// What other users are shown: the script's name for an interpreter, and never an argument.
pub fn program_name(program: &OsString, arguments: &[OsString]) -> String {
    let script = arguments
        .first()
        .map(base_name)
        .filter(|name| name.ends_with(".py") || name.ends_with(".sh"));
    script.unwrap_or_else(|| base_name(program))
}

/// Whether a command plainly starts a process for each of several GPUs.
fn wants_several_gpus(words: &[String]) -> bool {
    let counts = [
        "--nproc-per-node",
        "--nproc_per_node",
        "--num_processes",
        "--num-processes",
        "--num_gpus",
    ];
    let parts: Vec<&str> = words.iter().flat_map(|word| word.split('=')).collect();
    parts.contains(&"--multi_gpu")
        || parts.windows(2).any(|pair| counts.contains(&pair[0]) && pair[1] != "1")
}

impl Quota<'_> {
    /// A launcher inside another's job shares that one's reservation and limit.
    fn is_nested(&self) -> bool {
        self.0.job.broker.as_ref().is_some_and(|name| Channel::connect(name).is_ok())
    }

    pub fn check_command(
        &self,
        program: &OsString,
        arguments: &[OsString],
    ) -> Result<(), ReservationError> {
        let words: Vec<String> =
            arguments.iter().map(|word| word.to_string_lossy().into_owned()).collect();
        match base_name(program).as_str() {
            _ if self.0.reserve.is_none() && self.0.limit.is_none() || self.is_nested() => Ok(()),
            "docker" | "podman" => refuse(
                "a reservation or limit can't follow a command into a container. Put vramp \
                 inside: docker run --gpus all IMAGE vramp run --reserve SIZE -- COMMAND",
            ),
            "sbatch" | "srun" => refuse(
                "a reservation or limit can't follow a command through Slurm. Put vramp in the \
                 job: srun vramp run --reserve SIZE -- COMMAND, or the same line in the batch \
                 script",
            ),
            _ if self.0.reserve.is_some()
                && self.0.gpus.is_none()
                && wants_several_gpus(&words) =>
            {
                refuse(
                    "this command starts several ranks, and --reserve alone gives it one GPU. Say \
                     how many with --gpus N; --gpus 1 puts them all on one",
                )
            }
            _ => Ok(()),
        }
    }

    /// Returns `None` if there is nothing for this launcher to hold.
    pub fn obtain(
        &self,
        program: &str,
        only: Option<Gpu>,
        sleep: Sleep,
    ) -> Result<Option<Grant>, ReservationError> {
        if self.0.reserve.is_none() && self.0.gpus.is_some() {
            return refuse("--gpus says how many GPUs to reserve memory on, so it needs --reserve");
        } else if self.0.reserve.is_none() && self.0.limit.is_none() {
            return Ok(None);
        } else if self.is_nested() {
            message::print_once("sharing the reservation and limit of the enclosing `vramp run`");
            return Ok(None);
        }
        let driver = Driver::start()?;
        let capacity = Usage::of(driver.uuid(only.unwrap_or(0))?)
            .map_or(u64::MAX, |card| card.total - card.driver);
        let least = self.0.headroom + PAGE;
        if [self.0.reserve, self.0.limit]
            .into_iter()
            .flatten()
            .any(|portion| portion.of(capacity) < least)
        {
            let headroom = Size(self.0.headroom);
            return refuse(format!(
                "that is no more than the {headroom} set aside for the context and libraries (see \
                 --headroom)"
            ));
        }
        if self
            .0
            .reserve
            .zip(self.0.limit)
            .is_some_and(|(reserve, limit)| reserve.of(capacity) > limit.of(capacity))
        {
            return refuse("--reserve is larger than --limit");
        }

        let mut variables = Vec::new();
        let mut taken = Vec::new();
        if let Some(portion) = self.0.reserve {
            // Slurm has granted the GPU already, and waiting would use up the job's time.
            let wait = self.0.wait.or(std::env::var_os("SLURM_JOB_ID").map(|_| Duration::ZERO));
            let request = Request {
                program,
                portion,
                count: self.0.gpus.unwrap_or(1),
                headroom: self.0.headroom,
                wait,
                only,
            };
            taken = queue::take(driver, &request, sleep)?;
            let names = visible_names(&taken);
            let least =
                taken.iter().map(|taken| taken.pages.len() as u64 * PAGE).min().unwrap_or(0);
            message::note(&format!("reserved {} on GPU {names}", Size(least)));
            variables.extend(only.is_none().then_some((VISIBLE, names)));
        }
        let broker = Broker::start(driver, program, taken, self.0.limit, self.0.headroom)?;
        Ok(Some(Grant { broker, variables }))
    }
}

/// The chosen GPUs as the inherited list names them, or else by index, since programs call `int()`.
fn visible_names(taken: &[Taken]) -> String {
    let inherited = std::env::var(VISIBLE).unwrap_or_default();
    let name = |taken: &Taken| {
        let listed = inherited
            .split(',')
            .map(str::trim)
            .nth(taken.gpu.into())
            .filter(|name| !name.is_empty());
        listed.map_or_else(|| taken.gpu.to_string(), str::to_owned)
    };
    taken.iter().map(name).collect::<Vec<_>>().join(",")
}
