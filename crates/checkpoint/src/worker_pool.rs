//! Threads that share a list of jobs, and stop together.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use crate::error::Error;

const POLL: Duration = Duration::from_millis(50);

/// Gives each job to one of the workers, which have a thread each. The calling thread polls
/// `is_cancelled`, since only Python's main thread sees signals. No thread outlives the call.
pub fn run<Job: Sync>(
    jobs: &[Job],
    workers: impl IntoIterator<Item = impl FnMut(&Job) -> Result<(), Error> + Send>,
    is_cancelled: &mut dyn FnMut() -> bool,
) -> Result<(), Error> {
    let next = &AtomicUsize::new(0);
    let mut outcome = Ok(());
    let mut stop = |error| {
        next.store(jobs.len(), Relaxed);
        if outcome.is_ok() {
            outcome = Err(error);
        }
    };
    thread::scope(|scope| {
        let (failures, failed) = mpsc::channel();
        for mut worker in workers {
            let failures = failures.clone();
            let work = move || {
                while let Some(job) = jobs.get(next.fetch_add(1, Relaxed)) {
                    if let Err(error) = worker(job) {
                        return failures.send(error).expect("the caller listens to the end");
                    }
                }
            };
            let builder = thread::Builder::new().name("vramp-load".into());
            if let Err(error) = builder.spawn_scoped(scope, work) {
                stop(Error::Thread(error));
            }
        }
        drop(failures);
        loop {
            match failed.recv_timeout(POLL) {
                Ok(error) => stop(error),
                Err(RecvTimeoutError::Timeout) if is_cancelled() => stop(Error::Cancelled),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break,
            }
        }
    });
    outcome
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cancelling_leaves_the_remaining_jobs_undone() {
        let done = AtomicUsize::new(0);
        let worker = |_: &()| {
            thread::sleep(Duration::from_millis(1));
            done.fetch_add(1, Relaxed);
            Ok(())
        };
        let jobs = [(); 100_000];
        assert!(matches!(run(&jobs, [worker; 3], &mut || true), Err(Error::Cancelled)));
        assert!(done.into_inner() < jobs.len());
    }
}
