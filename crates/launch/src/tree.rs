//! What the processes under one `vramp run` tell each other, through empty files in a private
//! folder. Without a launcher there is no tree, and each process speaks for itself.

use std::fs::File;
use std::hash::BuildHasher;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use tempfile::TempDir;

const VARIABLE: &str = "VRAMP_TREE";
pub(crate) const QUIET_VARIABLE: &str = "VRAMP_QUIET";

static QUIET: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy, Debug)]
pub enum Milestone {
    /// A process made vramp its allocator.
    Installed,
    /// A process has a pool.
    Serving,
    /// A process said why it runs without vramp.
    Declined,
}

#[derive(Clone)]
pub struct Tree(PathBuf);

impl Tree {
    /// The tree lasts until the folder is dropped.
    pub(crate) fn create() -> io::Result<(Tree, TempDir)> {
        let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
        let folder = tempfile::Builder::new().prefix("vramp-").permissions(private).tempdir()?;
        Ok((Tree(folder.path().to_owned()), folder))
    }

    pub fn current() -> Option<Tree> {
        std::env::var_os(VARIABLE).map(PathBuf::from).filter(|path| path.is_dir()).map(Tree)
    }

    pub(crate) fn pass_to(&self, command: &mut Command) {
        command.env(VARIABLE, &self.0);
    }

    pub(crate) fn has_reached(&self, milestone: Milestone) -> bool {
        self.0.join(format!("{milestone:?}")).exists()
    }

    /// Returns false if some process has made this mark before.
    fn mark(&self, name: &str) -> bool {
        let result = File::create_new(self.0.join(name));
        !result.is_err_and(|error| error.kind() == io::ErrorKind::AlreadyExists)
    }

    /// Likewise, but a mark that is older than `age` is made again.
    pub(crate) fn mark_anew(&self, name: &str, age: Duration) -> bool {
        let renew = || {
            let file = File::options().write(true).open(self.0.join(name)).ok()?;
            let is_old = file.metadata().ok()?.modified().ok()?.elapsed().ok()? > age;
            is_old.then(|| file.set_modified(SystemTime::now()))
        };
        self.mark(name) || renew().is_some()
    }
}

pub fn reach(milestone: Milestone) {
    if let Some(tree) = Tree::current() {
        tree.mark(&format!("{milestone:?}"));
    }
}

/// Prints a line on standard error, in one write so that ranks don't interleave.
pub fn print(line: &str) {
    // A closed standard error is no reason to fail the job.
    let _ = io::stderr().write_all(format!("vramp: {line}\n").as_bytes());
}

/// Leaves out the lines of [`note`], in this process and in the command's.
pub fn be_quiet() {
    QUIET.store(true, Ordering::Relaxed);
}

pub(crate) fn is_quiet() -> bool {
    QUIET.load(Ordering::Relaxed) || std::env::var(QUIET_VARIABLE).is_ok_and(|quiet| quiet == "1")
}

/// Prints a line that is no warning.
pub fn note(line: &str) {
    if !is_quiet() {
        print(line);
    }
}

/// Prints a line, unless another process of the tree has printed the same.
pub fn print_once(line: &str) {
    let name = format!("said-{:x}", rustc_hash::FxBuildHasher.hash_one(line));
    if Tree::current().is_none_or(|tree| tree.mark(&name)) {
        print(line);
    }
}

/// Says why the program runs without vramp.
pub fn decline(cause: &str) {
    reach(Milestone::Declined);
    print_once(&format!("using PyTorch's own allocator, because {cause}"));
}
