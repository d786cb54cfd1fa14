//! The launcher's own signals. They are blocked and read, not handled, so a command inherits every
//! disposition as it was, and `nohup` keeps working.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigHandler, SigSet, SigmaskHow, Signal, raise, signal};
use nix::sys::signalfd::{SfdFlags, SignalFd, siginfo};

/// The stop signals that a process can catch.
pub(crate) const STOPS: [i32; 3] = [libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU];
/// The other signals that don't end a process.
const HARMLESS: [i32; 4] = [libc::SIGCHLD, libc::SIGCONT, libc::SIGURG, libc::SIGWINCH];

/// Signals stay blocked until the process exits, so that a late one can't replace its status.
pub(crate) struct Signals {
    queue: SignalFd,
    inherited_mask: SigSet,
    inherited_sigchld: SigHandler,
}

impl Signals {
    /// Call before any thread starts, the driver's included: threads inherit the mask.
    pub fn block() -> io::Result<Self> {
        let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
        Ok(Signals {
            queue: SignalFd::with_flags(&SigSet::all(), flags)?,
            inherited_mask: SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?,
            // SAFETY: the default disposition runs no code. Were it ignored, statuses would be lost.
            inherited_sigchld: unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }?,
        })
    }

    /// Takes those that are pending.
    pub fn take(&self) -> impl Iterator<Item = siginfo> {
        std::iter::from_fn(|| self.queue.read_signal().ok()?)
    }

    /// Sleeps until a signal is pending, or `other` can be read. Returns whether it can.
    pub fn wait(&self, other: Option<BorrowedFd>, timeout: Option<Duration>) -> bool {
        let files = std::iter::once(self.queue.as_fd()).chain(other);
        let mut files: Vec<_> = files.map(|file| PollFd::new(file, PollFlags::POLLIN)).collect();
        let milliseconds = timeout.map(|time| time.as_millis().min(60_000) as u16 + 1);
        poll(&mut files, PollTimeout::from(milliseconds)).is_ok()
            && files.get(1).is_some_and(|other| other.any() == Some(true))
    }

    /// Lets signals have their usual effect meanwhile. The kernel gives them none on process 1, which
    /// gets the number of one that should end it.
    pub fn sleep(&self, time: Duration) -> Result<(), i32> {
        if std::process::id() == 1 {
            std::thread::sleep(time);
            let mut numbers = self.take().map(|info| info.ssi_signo as i32);
            return numbers.find(|&number| is_fatal(number)).map_or(Ok(()), Err);
        }
        // Setting a valid mask can't fail.
        let _ = self.inherited_mask.thread_set_mask();
        std::thread::sleep(time);
        let _ = SigSet::all().thread_block();
        Ok(())
    }

    /// Makes a command start with the mask and the dispositions that the launcher started with.
    pub fn restore_in(&self, command: &mut Command) {
        let (mask, sigchld) = (self.inherited_mask, self.inherited_sigchld);
        // SAFETY: both calls are async-signal-safe, and `exec` resets a handler before it matters.
        unsafe {
            command.pre_exec(move || {
                signal(Signal::SIGCHLD, sigchld)?;
                Ok(mask.thread_set_mask()?)
            })
        };
    }
}

/// Stops or ends this process as the signal would, were it not blocked.
pub(crate) fn raise_unblocked(signal: Signal) {
    let only = SigSet::from(signal);
    // None of these can fail for a valid signal.
    let _ = raise(signal).and_then(|()| only.thread_unblock()).and_then(|()| only.thread_block());
}

/// Passes a signal on to a process, or to the group `-target`. `nix` has no real-time signals.
pub(crate) fn forward(info: &siginfo, target: i32) {
    let (number, value) = (info.ssi_signo as i32, libc::sigval { sival_ptr: info.ssi_ptr as _ });
    // SAFETY: neither call reads memory. They fail only if the command has changed its user, and
    // then there is nothing to do.
    unsafe {
        match info.ssi_code {
            libc::SI_QUEUE if target > 0 => libc::sigqueue(target, number, value),
            _ => libc::kill(target, number),
        }
    };
}

fn is_fatal(number: i32) -> bool {
    // SAFETY: all zeros are a valid `sigaction`, and with no new action the call only fills it in.
    let disposition = unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(number, std::ptr::null(), &mut action);
        action.sa_sigaction
    };
    disposition != libc::SIG_IGN && !STOPS.contains(&number) && !HARMLESS.contains(&number)
}
