//! What lives beside a job: starting it, passing signals on, and hearing from its processes.

mod child;
pub mod tree;

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use tree::{Milestone, Tree};
use vramp_cuda::Driver;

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
    #[error("can't watch over the command: {0}")]
    Supervise(#[from] io::Error),
}

impl LaunchError {
    /// The exit status, as `env` would give it.
    pub fn status(&self) -> u8 {
        match self {
            LaunchError::Spawn(_, error) if error.kind() == io::ErrorKind::NotFound => 127,
            LaunchError::Spawn(..) => 126,
            LaunchError::Record(..) | LaunchError::Supervise(_) => 125,
        }
    }
}

/// Runs a command with vramp enabled, and returns its status, or 128 plus the signal that ended it.
pub fn run(
    program: &OsString,
    arguments: &[OsString],
    record: Option<&Path>,
) -> Result<u8, LaunchError> {
    let mut command = Command::new(program);
    command.args(arguments).env(ENABLE_VARIABLE, "1");
    if let Some(folder) = record {
        let prepared = prepare_recording(folder).map_err(|e| LaunchError::Record(folder.into(), e));
        command.env(RECORD_VARIABLE, prepared?);
    }
    // A nested launcher joins its tree. With no writable folder the job still runs, only noisier.
    let own_tree = if Tree::current().is_none() { Tree::create().ok() } else { None };
    if let Some((tree, _)) = &own_tree {
        tree.pass_to(&mut command);
    }
    let status = child::supervise(command)?;
    if let Some(reason) = own_tree.and_then(|(tree, _folder)| why_unused(&tree)) {
        tree::print(&reason);
    }
    Ok(status)
}

/// Makes the folder, and finds out now whether it can be written. The path that it returns is
/// absolute, since the job may change its working directory.
pub fn prepare_recording(folder: &Path) -> io::Result<PathBuf> {
    std::fs::create_dir_all(folder)?;
    tempfile::tempfile_in(folder)?;
    std::path::absolute(folder)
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
