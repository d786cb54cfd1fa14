//! Telling a signal that was sent to the launcher alone from one that was sent to the whole job.
//!
//! Slurm, systemd and `kill -- -GROUP` signal every process, the command included. Passing such a
//! signal on would run the command's handler again, in the middle of saving its checkpoint. Nothing
//! in a signal says who else got it, so the launcher keeps an idle process that those signals kill.
//!
//! That process is `cat`. A copy of the launcher would also match `pkill vramp`, which the command
//! doesn't, and that signal would be lost. Where there is no witness, every signal is passed on.

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{SigHandler, SigSet, Signal, signal};

/// How far apart the launcher's signal and the witness's may be, and still count as one.
const WINDOW: Duration = Duration::from_millis(100);

pub(crate) struct Witness {
    fatal: SigSet,
    /// It reads a pipe from the launcher, and so ends even if that is killed.
    process: Option<Child>,
    /// The signal that killed the last one, and when that was noticed.
    death: Option<(i32, Instant)>,
}

impl Witness {
    /// Call once the command runs, so that whatever reaches the witness has found the command too.
    pub fn start(fatal: SigSet) -> Self {
        Witness { fatal, process: spawn(fatal), death: None }
    }

    /// Notes a death, and replaces the process. Call whenever a child has changed its state.
    pub fn look(&mut self) {
        if let Some(Ok(Some(status))) = self.process.as_mut().map(Child::try_wait) {
            self.death = status.signal().map(|number| (number, Instant::now()));
            self.process = self.death.and_then(|_| spawn(self.fatal));
        }
    }

    /// Whether the signal that the launcher has just read went to the witness too.
    pub fn has_seen(&mut self, signal: Signal) -> bool {
        let began = Instant::now();
        loop {
            self.look();
            let is_this =
                |&mut (number, at): &mut _| number == signal as i32 && at + WINDOW > began;
            if self.death.take_if(is_this).is_some() {
                return true;
            } else if self.process.is_none() || began.elapsed() > WINDOW {
                return false;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        if let Some(process) = &mut self.process {
            // Both fail only if it has gone already.
            let _ = process.kill().and_then(|()| process.wait());
        }
    }
}

#[allow(unsafe_code)]
fn spawn(fatal: SigSet) -> Option<Child> {
    let mut command = Command::new("cat");
    command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
    // SAFETY: these are plain system calls that allocate nothing, and the default disposition runs
    // no code.
    unsafe {
        command.pre_exec(move || {
            setrlimit(Resource::RLIMIT_CORE, 0, 0)?;
            for number in &fatal {
                signal(number, SigHandler::SigDfl)?;
            }
            Ok(fatal.thread_unblock()?)
        })
    };
    command.spawn().ok()
}
