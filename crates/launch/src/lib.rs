//! What lives beside a job: starting it, passing signals on, and hearing from its processes.

mod child;
pub mod tree;

use std::ffi::OsString;
use std::io;
use std::process::Command;

use tree::{Milestone, Tree};
use vramp_cuda::Driver;

/// Makes `import torch` install vramp, in the command and all its descendants.
pub const ENABLE_VARIABLE: &str = "VRAMP_ENABLE";

#[derive(Debug, thiserror::Error)]
pub enum LaunchError {
    #[error("can't run {0:?}: {1}")]
    Spawn(OsString, io::Error),
    #[error("can't watch over the command: {0}")]
    Supervise(#[from] io::Error),
}

impl LaunchError {
    /// The exit status, as `env` would give it.
    pub fn status(&self) -> u8 {
        match self {
            LaunchError::Spawn(_, error) if error.kind() == io::ErrorKind::NotFound => 127,
            LaunchError::Spawn(..) => 126,
            LaunchError::Supervise(_) => 125,
        }
    }
}

/// Runs a command with vramp enabled, and returns its status, or 128 plus the signal that ended it.
pub fn run(program: &OsString, arguments: &[OsString]) -> Result<u8, LaunchError> {
    let mut command = Command::new(program);
    command.args(arguments).env(ENABLE_VARIABLE, "1");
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
        "not used: the command did not load it (it needs to import torch 2.8 or later, with vramp \
         installed in the same environment)"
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
