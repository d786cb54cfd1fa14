//! What lives beside a job: holding its memory, queueing for room, starting it, passing signals on,
//! hearing from its processes, and watching their host memory.

pub mod broker;
pub mod channel;
mod child;
pub mod host;
pub mod process;
mod queue;
pub mod recordings;
pub mod spill;
mod status;
mod terms;
pub mod tree;
mod watch;
mod witness;

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use child::Signals;
pub use status::{status, without_lent};
pub use terms::Terms;
use tree::{Milestone, Tree};
use vramp_cuda::{Driver, Unavailable};
use vramp_pool::{DriverError, Gpu};
use watch::Watcher;

/// Makes `import torch` install vramp, in the command and all its descendants.
const ENABLE_VARIABLE: &str = "VRAMP_ENABLE";
/// The folder in which each process records its allocations.
const RECORD_VARIABLE: &str = "VRAMP_RECORD";

#[derive(Debug, thiserror::Error)]
pub enum LaunchError {
    #[error("can't run {0:?}: {1}")]
    Spawn(OsString, io::Error),
    #[error("can't record in {0:?}: {1}")]
    Record(PathBuf, io::Error),
    #[error("{0}")]
    Refused(String),
    #[error("gave up waiting for {0}")]
    NoRoom(String),
    #[error("can't reserve or limit memory, because {0}")]
    Unavailable(#[from] Unavailable),
    #[error("can't reserve memory: {0}")]
    Driver(#[from] DriverError),
    #[error("can't watch over the command: {0}")]
    Supervise(#[from] io::Error),
}

impl LaunchError {
    /// The exit status, as `env` and `timeout` would give it.
    pub fn status(&self) -> u8 {
        match self {
            LaunchError::Spawn(_, error) if error.kind() == io::ErrorKind::NotFound => 127,
            LaunchError::Spawn(..) => 126,
            LaunchError::NoRoom(_) => 124,
            _ => 125,
        }
    }
}

/// Runs a command with vramp enabled, and returns its status, or 128 plus the signal that ended it.
/// If that was Ctrl-C, it ends this process too. `settings` are variables for the job's processes.
pub fn run(
    program: &OsString,
    arguments: &[OsString],
    record: Option<&Path>,
    terms: &Terms,
    settings: &[(&str, String)],
) -> Result<u8, LaunchError> {
    let mut command = Command::new(program);
    command.args(arguments).env(ENABLE_VARIABLE, "1").envs(settings.iter().cloned());
    command.envs(tree::is_quiet().then_some((tree::QUIET_VARIABLE, "1")));
    let prepare = |folder: &Path| {
        recordings::prepare(folder).map_err(|e| LaunchError::Record(folder.into(), e))
    };
    let record = record.map(prepare).transpose()?;
    command.envs(record.iter().map(|folder| (RECORD_VARIABLE, folder)));
    let signals = Signals::block()?;
    terms.check_command(program, arguments)?;
    let grant = terms.obtain(&terms::program_name(program, arguments), None, &signals)?;
    command.envs(grant.iter().flat_map(|grant| grant.variables.clone()));
    // A nested launcher joins its tree. With no writable folder the job still runs, only noisier.
    let own_tree = if Tree::current().is_none() { Tree::create().ok() } else { None };
    if let Some((tree, _)) = &own_tree {
        tree.pass_to(&mut command);
    }
    let tree = own_tree.as_ref().map(|(tree, _)| tree.clone()).or_else(Tree::current);
    // An enclosing launcher that records in the same folder has these processes there already.
    let inherited = Tree::current().and(std::env::var_os(RECORD_VARIABLE)).map(PathBuf::from);
    let record = record.filter(|folder| Some(folder) != inherited.as_ref());
    let mut watcher = None;
    let ending = signals.supervise(command, |pid| watcher = Watcher::start(pid, tree, record))?;
    if let Some(complaint) = ending.complaint() {
        tree::print(&complaint);
    }
    if let Some(watcher) = watcher {
        watcher.finish(ending.status());
    }
    if let Some(reason) = own_tree.and_then(|(tree, _folder)| why_unused(&tree)) {
        tree::print(&reason);
    }
    if let Some(grant) = grant {
        grant.broker.give_verdict();
    }
    ending.pass_on_ctrl_c();
    Ok(ending.status())
}

/// Holds memory for the parent process, which was started without a launcher, until that ends.
/// `granted` gets the variables that the parent must set.
pub fn hold_for_parent(
    terms: &Terms,
    only: Option<Gpu>,
    granted: impl FnOnce(&[(&str, String)]),
) -> Result<(), LaunchError> {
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
    let grant = terms.obtain(&program, only, &signals)?;
    granted(grant.as_ref().map_or(&[], |grant| &grant.variables));
    if grant.is_some() {
        // Slurm sends its warnings to every process, and the job may well carry on after one.
        signals.heed_only_termination();
        let _ = ended.join();
    }
    Ok(())
}

/// Why the finished command never used vramp, unless it did or has said why itself.
fn why_unused(tree: &Tree) -> Option<String> {
    if tree.has_reached(Milestone::Serving) || tree.has_reached(Milestone::Declined) {
        return None;
    }
    let autoload_is_off = std::env::var("TORCH_DEVICE_BACKEND_AUTOLOAD").is_ok_and(|on| on != "1");
    Some(if tree.has_reached(Milestone::Installed) {
        why_idle()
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

/// Why an installed allocator was never asked for memory. This starts CUDA, so call it at exit.
pub fn why_idle() -> String {
    match Driver::start() {
        Ok(_) => "not used: the program allocated no GPU memory through PyTorch's allocator".into(),
        Err(cause) => format!("not used: {cause}"),
    }
}
