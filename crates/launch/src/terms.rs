//! `--reserve` and `--limit`: checking what was asked for, and obtaining it.

use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;

use vramp_cuda::{Driver, Usage};
use vramp_explain::{Portion, Size};
use vramp_pool::{Gpu, PAGE};

use crate::broker::{self, Broker};
use crate::channel::Channel;
use crate::child::Signals;
use crate::queue::{self, Request, Taken};
use crate::{LaunchError, tree};

const VISIBLE: &str = "CUDA_VISIBLE_DEVICES";

#[derive(Debug)]
pub struct Terms {
    pub reserve: Option<Portion>,
    pub limit: Option<Portion>,
    pub gpus: Option<usize>,
    pub wait: Option<Duration>,
    /// Bytes set aside for each process's context and libraries, and left free by `all`.
    pub headroom: u64,
}

pub(crate) struct Grant {
    pub broker: Broker,
    /// What the job's environment needs.
    pub variables: Vec<(&'static str, String)>,
}

fn refuse<T>(reason: impl Into<String>) -> Result<T, LaunchError> {
    Err(LaunchError::Refused(reason.into()))
}

fn base_name(word: &OsString) -> String {
    Path::new(word).file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// What other users are shown: the script's name for an interpreter, and never an argument.
pub(crate) fn program_name(program: &OsString, arguments: &[OsString]) -> String {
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

impl Terms {
    /// A launcher inside another's tree shares that one's reservation and limit.
    fn is_nested(&self) -> bool {
        std::env::var(broker::VARIABLE).is_ok_and(|name| Channel::connect(&name).is_ok())
    }

    pub(crate) fn check_command(
        &self,
        program: &OsString,
        arguments: &[OsString],
    ) -> Result<(), LaunchError> {
        let words: Vec<String> =
            arguments.iter().map(|word| word.to_string_lossy().into_owned()).collect();
        match base_name(program).as_str() {
            _ if self.reserve.is_none() && self.limit.is_none() || self.is_nested() => Ok(()),
            "docker" | "podman" => refuse(
                "a reservation or limit can't follow a command into a container. Put vramp \
                 inside: docker run --gpus all IMAGE vramp run --reserve SIZE -- COMMAND",
            ),
            "sbatch" | "srun" => refuse(
                "a reservation or limit can't follow a command through Slurm. Put vramp in the \
                 job: srun vramp run --reserve SIZE -- COMMAND, or the same line in the batch \
                 script",
            ),
            _ if self.reserve.is_some() && self.gpus.is_none() && wants_several_gpus(&words) => {
                refuse(
                    "this command starts several ranks, and --reserve alone gives it one GPU. Say \
                     how many with --gpus N; --gpus 1 puts them all on one",
                )
            }
            _ => Ok(()),
        }
    }

    /// Returns `None` if there is nothing for this launcher to hold.
    pub(crate) fn obtain(
        &self,
        program: &str,
        only: Option<Gpu>,
        signals: &Signals,
    ) -> Result<Option<Grant>, LaunchError> {
        if self.reserve.is_none() && self.gpus.is_some() {
            return refuse("--gpus says how many GPUs to reserve memory on, so it needs --reserve");
        } else if self.reserve.is_none() && self.limit.is_none() {
            return Ok(None);
        } else if self.is_nested() {
            tree::print_once("sharing the reservation and limit of the enclosing `vramp run`");
            return Ok(None);
        }
        let driver = Driver::start()?;
        let capacity = Usage::of(driver.uuid(only.unwrap_or(0))?)
            .map_or(u64::MAX, |card| card.total - card.driver);
        let least = self.headroom + PAGE;
        if [self.reserve, self.limit]
            .into_iter()
            .flatten()
            .any(|portion| portion.of(capacity) < least)
        {
            let headroom = Size(self.headroom);
            return refuse(format!(
                "that is no more than the {headroom} set aside for the context and libraries (see \
                 --headroom)"
            ));
        }
        if self
            .reserve
            .zip(self.limit)
            .is_some_and(|(reserve, limit)| reserve.of(capacity) > limit.of(capacity))
        {
            return refuse("--reserve is larger than --limit");
        }

        let mut variables = Vec::new();
        let mut taken = Vec::new();
        if let Some(portion) = self.reserve {
            // Slurm has granted the GPU already, and waiting would use up the job's time.
            let wait = self.wait.or(std::env::var_os("SLURM_JOB_ID").map(|_| Duration::ZERO));
            let request = Request {
                program,
                portion,
                count: self.gpus.unwrap_or(1),
                headroom: self.headroom,
                wait,
                only,
            };
            taken = queue::take(driver, &request, signals)?;
            let names = visible_names(&taken);
            let least =
                taken.iter().map(|taken| taken.pages.len() as u64 * PAGE).min().unwrap_or(0);
            tree::note(&format!("reserved {} on GPU {names}", Size(least)));
            variables.extend(only.is_none().then_some((VISIBLE, names)));
        }
        let broker = Broker::start(driver, program, taken, self.limit, self.headroom)?;
        variables.push((broker::VARIABLE, broker.name.clone()));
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
