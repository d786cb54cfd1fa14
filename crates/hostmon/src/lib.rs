//! Watching a job's processes and the host's memory, from a thread of the launcher.
//!
//! `trend`, `blame` and `sieve` are the policy, over plain numbers. `observer` feeds them from the
//! kernel's files, and this file decides when it does.

mod blame;
mod contexts;
mod family;
mod footprint;
mod observer;
mod pace;
mod pidfd;
mod sieve;
mod trend;
mod voice;

use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use nix::time::ClockId;

use observer::Observer;
use pace::Pace;
use voice::Voice;
use vramp_base::job::JobDirectory;

/// A stuck driver or file system must not keep the launcher from exiting.
const LAST_WORDS: Duration = Duration::from_secs(3);

#[derive(Clone, Copy)]
enum Chore {
    Shared,
    Ram,
    Scan,
    Measure,
    Contexts,
}

/// Each with its share of a core. Together they have 0.8%.
const CHORES: [(Chore, f64); 5] = [
    (Chore::Shared, 0.002),
    (Chore::Ram, 0.0015),
    (Chore::Scan, 0.0015),
    (Chore::Measure, 0.002),
    (Chore::Contexts, 0.001),
];

pub struct Monitor {
    status: Sender<u8>,
    /// Disconnects when the thread ends.
    done: Receiver<()>,
}

impl Monitor {
    /// `None` if no thread can be had. The job runs all the same.
    pub fn start(root: u32, tree: Option<JobDirectory>, record: Option<PathBuf>) -> Option<Self> {
        let ((status, ended), (alive, done)) = (mpsc::channel(), mpsc::channel());
        let thread = std::thread::Builder::new().name("vramp-watch".into()).spawn(move || {
            let _alive: Sender<()> = alive;
            watch(root, Voice::new(tree, record), &ended);
        });
        thread.ok().map(|_| Monitor { status, done })
    }

    /// Takes the command's status as a shell gives it, and says whether memory was the cause.
    pub fn finish(self, status: u8) {
        let _ = self.status.send(status);
        let _ = self.done.recv_timeout(LAST_WORDS);
    }
}

/// The time that this thread has run, in the kernel too. Failing that, any time that passes.
fn cpu_time(began: Instant) -> Duration {
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().map_or_else(|_| began.elapsed(), Duration::from)
}

fn watch(root: u32, voice: Voice, ended: &Receiver<u8>) {
    let began = Instant::now();
    let mut observer = Observer::new(root, began, voice);
    let mut paces = CHORES.map(|(chore, share)| (chore, Pace::new(share)));
    let mut spent = cpu_time(began);
    loop {
        let due = paces
            .iter_mut()
            .filter_map(|(chore, pace)| Some((pace.due(observer.period(*chore)?), *chore, pace)));
        let Some((due, chore, pace)) = due.min_by_key(|&(due, ..)| due) else { return };
        match ended.recv_timeout(due.saturating_sub(began.elapsed())) {
            Ok(status) => return observer.conclude(status),
            Err(RecvTimeoutError::Disconnected) => return,
            Err(RecvTimeoutError::Timeout) => observer.perform(chore),
        }
        // Waking up is part of a chore's cost.
        let before = std::mem::replace(&mut spent, cpu_time(began));
        let cost = spent.saturating_sub(before).saturating_sub(observer.take_exempt());
        pace.charge(began.elapsed(), cost);
    }
}
