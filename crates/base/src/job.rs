//! What the processes under one `vramp run` tell each other, through empty files in a private
//! directory. Without a launcher there is none, and each process speaks for itself.

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use tempfile::TempDir;

use crate::config;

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
pub struct JobDirectory(PathBuf);

impl JobDirectory {
    /// Makes one, which is this process's and its children's until the result is dropped.
    pub fn create() -> io::Result<TempDir> {
        let mut builder = tempfile::Builder::new();
        #[cfg(unix)]
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700));
        let directory = builder.prefix("vramp-").tempdir()?;
        // Children are told of it in JSON.
        let path = directory.path().to_str().ok_or(io::ErrorKind::InvalidFilename)?;
        config::update(|config| config.job.directory = Some(path.to_owned()));
        Ok(directory)
    }

    pub fn current() -> Option<JobDirectory> {
        let path = PathBuf::from(config::current().job.directory.as_ref()?);
        path.is_dir().then_some(JobDirectory(path))
    }

    pub fn has_reached(&self, milestone: Milestone) -> bool {
        self.0.join(format!("{milestone:?}")).exists()
    }

    /// Returns false if some process has made this mark before.
    pub(crate) fn mark(&self, name: &str) -> bool {
        let result = File::create_new(self.0.join(name));
        !result.is_err_and(|error| error.kind() == io::ErrorKind::AlreadyExists)
    }

    /// Likewise, but a mark that is older than `age` is made again.
    pub fn mark_anew(&self, name: &str, age: Duration) -> bool {
        let renew = || {
            let file = File::options().write(true).open(self.0.join(name)).ok()?;
            let is_old = file.metadata().ok()?.modified().ok()?.elapsed().ok()? > age;
            is_old.then(|| file.set_modified(SystemTime::now()))
        };
        self.mark(name) || renew().is_some()
    }
}

pub fn reach(milestone: Milestone) {
    if let Some(directory) = JobDirectory::current() {
        directory.mark(&format!("{milestone:?}"));
    }
}
