//! Watching a job's processes and the host's memory, from a thread of the launcher.
//!
//! `sampler` reads the kernel's files, `history` and `attribution` draw conclusions from plain
//! numbers, and `reporter` prints and records them.

mod attribution;
mod budget;
mod contexts;
mod footprint;
mod history;
mod pidfd;
mod reporter;
mod sampler;
mod tree;

use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use vramp_base::job::JobDirectory;

use reporter::Reporter;
use sampler::Sampler;

/// A stuck driver or file system must not keep the launcher from exiting.
const TIMEOUT: Duration = Duration::from_secs(3);

pub struct Monitor {
    status: Sender<u8>,
    /// Disconnects when the thread ends.
    done: Receiver<()>,
}

impl Monitor {
    /// `None` if no thread can be had. The job runs all the same.
    pub fn start(root: u32, job: Option<JobDirectory>, record: Option<PathBuf>) -> Option<Self> {
        let ((status, ended), (alive, done)) = (mpsc::channel(), mpsc::channel::<()>());
        let thread = std::thread::Builder::new().name("vramp-watch".into()).spawn(move || {
            let (_alive, mut sampler) = (alive, Sampler::new(root, Reporter::new(job, record)));
            loop {
                match ended.recv_timeout(sampler.pause()) {
                    Ok(status) => return sampler.conclude(status),
                    Err(RecvTimeoutError::Disconnected) => return,
                    Err(RecvTimeoutError::Timeout) => sampler.tick(),
                }
            }
        });
        thread.ok().map(|_| Monitor { status, done })
    }

    /// Takes the command's status as a shell gives it, and says whether memory was the cause.
    pub fn finish(self, status: u8) {
        let _ = self.status.send(status);
        let _ = self.done.recv_timeout(TIMEOUT);
    }
}
