//! Starting a command under vramp, and supervising it.

mod ending;
mod sentinel;
mod signals;
mod supervisor;

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use ending::Ending;
use nix::sys::signal::{SigSet, Signal};
use signals::Signals;
use supervisor::Supervisor;
use vramp_base::job::{JobDirectory, Milestone};
use vramp_base::{Config, config, message};
use vramp_cuda::Driver;
use vramp_hostmon::Monitor;
use vramp_pool::Gpu;
use vramp_reservation::{Quota, ReservationError, program_name};
use vramp_system::{process, spare};
use vramp_trace::recording::folder;

#[derive(Debug, thiserror::Error)]
pub enum LaunchError {
    #[error("can't run {0:?}: {1}")]
    Spawn(OsString, io::Error),
    #[error("can't record in {0:?}: {1}")]
    Record(PathBuf, io::Error),
    #[error("{0}")]
    Refused(String),
    #[error(transparent)]
    Reservation(#[from] ReservationError),
    #[error("can't watch over the command: {0}")]
    Supervise(#[from] io::Error),
}

impl LaunchError {
    /// The exit status, as `env` and `timeout` would give it.
    pub fn status(&self) -> u8 {
        match self {
            LaunchError::Spawn(_, error) if error.kind() == io::ErrorKind::NotFound => 127,
            LaunchError::Spawn(..) => 126,
            LaunchError::Reservation(ReservationError::NoRoom(_)) => 124,
            LaunchError::Reservation(ReservationError::Interrupted(signal)) => 128 + *signal as u8,
            _ => 125,
        }
    }
}

/// Runs a command with vramp enabled, and returns its status, or 128 plus the signal that ended it.
/// If that was Ctrl-C, it ends this process too. `inherited` is what the variables alone say.
pub fn run(
    program: &OsString,
    arguments: &[OsString],
    mut settings: Config,
    inherited: &Config,
) -> Result<u8, LaunchError> {
    let refused = |error: config::ConfigError| LaunchError::Refused(error.to_string());
    settings.set("enable", "1".as_ref()).map_err(refused)?;
    settings.job.declined = false;
    spare::resolve_spill(&mut settings).map_err(LaunchError::Refused)?;
    if let Some(path) = settings.record.clone() {
        let absolute = folder::prepare(&path).map_err(|error| LaunchError::Record(path, error))?;
        settings.set("record", absolute.as_ref()).map_err(refused)?;
    }
    config::update(|config| config.clone_from(&settings));
    let ending = run_job(program, arguments, &settings, inherited)?;
    ending.pass_on_ctrl_c();
    Ok(ending.status())
}

fn run_job(
    program: &OsString,
    arguments: &[OsString],
    settings: &Config,
    inherited: &Config,
) -> Result<Ending, LaunchError> {
    let quota = Quota(settings);
    quota.check_command(program, arguments)?;
    // A nested launcher joins its job. With no writable folder the job still runs, only noisier.
    let is_nested = JobDirectory::current().is_some();
    let own_directory = if is_nested { None } else { JobDirectory::create().ok() };
    let mut supervisor = Supervisor::new(own_directory.as_ref().map(|own| own.path()))?;
    let sleep = |time| supervisor.signals.sleep(time);
    let grant = quota.obtain(&program_name(program, arguments), None, &sleep)?;
    // A signal that came while the memory was being taken must keep the command from starting.
    sleep(Duration::ZERO).map_err(ReservationError::Interrupted)?;
    let mut command = Command::new(program);
    if let Some(grant) = &grant {
        command.envs(grant.variables.clone());
        config::update(|config| config.job.broker = Some(grant.broker.name.clone()));
    }
    command.args(arguments).envs(config::current().variables());
    // Killing a launcher is how one frees the idle part of its reservation, and spares the job.
    let outlive = grant.is_some() && settings.reserve.is_some();
    let child = supervisor.spawn(&mut command, outlive);
    let child = child.map_err(|error| LaunchError::Spawn(program.clone(), error))?;
    // An enclosing launcher that records in the same folder has these processes there already.
    let record =
        settings.record.clone().filter(|_| !is_nested || settings.record != inherited.record);
    let monitor = Monitor::start(child.pid.as_raw() as u32, JobDirectory::current(), record);
    let ending = supervisor.wait(child)?;
    if let Some(complaint) = ending.complaint() {
        message::print(&complaint);
    }
    if let Some(monitor) = monitor {
        monitor.finish(ending.status());
    }
    if let Some(reason) = own_directory.and_then(|_kept| why_unused(&JobDirectory::current()?)) {
        message::print(&reason);
    }
    if let Some(grant) = grant {
        grant.broker.report_use();
    }
    Ok(ending)
}

/// Holds memory for the parent process, which was started without a launcher, until that ends.
/// `granted` gets the broker's socket, and the variables that the parent must set.
pub fn hold_for_parent(
    settings: Config,
    only: Option<Gpu>,
    granted: impl FnOnce(Option<&str>, &[(&str, String)]),
) -> Result<(), LaunchError> {
    config::update(|config| config.clone_from(&settings));
    let parent = std::os::unix::process::parent_id();
    let watch = process::Watch::new(parent as i32);
    let signals = Signals::block()?;
    // Also while waiting: a place in the queue must not outlast its job.
    let ended = std::thread::Builder::new().spawn(move || {
        while !watch.has_ended() {
            std::thread::sleep(Duration::from_millis(100));
        }
        std::process::exit(0)
    })?;
    let program = process::identity(parent).map(|(_, program)| program).unwrap_or_default();
    let Some(grant) = Quota(&settings).obtain(&program, only, &|time| signals.sleep(time))? else {
        granted(None, &[]);
        return Ok(());
    };
    granted(Some(&grant.broker.name), &grant.variables);
    // Slurm sends its warnings to every process, and the job may well carry on after one.
    SigSet::from(Signal::SIGTERM).thread_unblock().map_err(io::Error::from)?;
    let _ = ended.join();
    Ok(())
}

/// Why the finished command never used vramp, unless it did or has said why itself.
fn why_unused(directory: &JobDirectory) -> Option<String> {
    if directory.has_reached(Milestone::Serving) || directory.has_reached(Milestone::Declined) {
        return None;
    }
    let autoload_is_off = std::env::var("TORCH_DEVICE_BACKEND_AUTOLOAD").is_ok_and(|on| on != "1");
    Some(if directory.has_reached(Milestone::Installed) {
        Driver::why_idle()
    } else if autoload_is_off {
        "not used: TORCH_DEVICE_BACKEND_AUTOLOAD keeps PyTorch from loading it (unset that, or \
         call vramp.install())"
            .into()
    } else {
        "not used: the command did not load it (it needs to import torch 2.8 or later, and either \
         keep PYTHONPATH or have vramp installed)"
            .into()
    })
}
