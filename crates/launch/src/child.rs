//! Running a command so that it can hardly tell that a launcher stands above it.
//!
//! The command shares the launcher's terminal and process group. Signals are blocked and read, not
//! handled, so the command inherits every disposition as it was, and `nohup` keeps working.

use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus};
use std::time::Duration;

use nix::sys::signal::{SigHandler, SigSet, SigmaskHow, Signal, kill, raise, signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{Pid, getpgid, getpgrp};

use crate::LaunchError;
use crate::witness::Witness;

/// The signals that are passed on, besides `SIGCONT`. Each would end a process that had no handler.
const FATAL: [Signal; 7] = [
    Signal::SIGHUP,
    Signal::SIGINT,
    Signal::SIGQUIT,
    Signal::SIGTERM,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
    Signal::SIGALRM,
];

/// The signals that the launcher reads for itself. They stay blocked until it exits, so that a late
/// one can't replace the command's exit status.
pub(crate) struct Signals {
    watched: SigSet,
    inherited: SigSet,
}

#[allow(unsafe_code)]
impl Signals {
    /// Call before any thread starts, the driver's included: threads inherit the mask.
    pub fn block() -> io::Result<Self> {
        let watched: SigSet = FATAL.into_iter().chain([Signal::SIGCONT, Signal::SIGCHLD]).collect();
        // SAFETY: the default disposition runs no code. Were it ignored, the status would be lost.
        unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
        Ok(Signals { watched, inherited: watched.thread_swap_mask(SigmaskHow::SIG_BLOCK)? })
    }

    /// Lets signals have their usual effect meanwhile. Only for when there is no command.
    pub fn sleep(&self, time: Duration) {
        // Setting a valid mask can't fail.
        let _ = self.inherited.thread_set_mask();
        std::thread::sleep(time);
        let _ = self.watched.thread_block();
    }

    /// Lets `SIGTERM` have its usual effect from now on. Only for when there is no command.
    pub fn heed_only_termination(&self) {
        // Setting a valid mask can't fail.
        let _ = SigSet::from(Signal::SIGTERM).thread_unblock();
    }

    /// `started` gets the command's process id.
    pub fn supervise(
        &self,
        mut command: Command,
        started: impl FnOnce(u32),
    ) -> Result<Ending, LaunchError> {
        let signals =
            SignalFd::with_flags(&self.watched, SfdFlags::SFD_CLOEXEC).map_err(io::Error::from)?;
        let inherited = self.inherited;
        // SAFETY: setting the mask is async-signal-safe, and allocates nothing.
        unsafe { command.pre_exec(move || Ok(inherited.thread_set_mask()?)) };
        let spawned = command.spawn();
        let child =
            spawned.map_err(|error| LaunchError::Spawn(command.get_program().into(), error))?;
        started(child.id());
        Ok(wait(child, &signals)?)
    }
}

/// How the command ended. The shell sees only the launcher, which must make up for that.
pub(crate) struct Ending {
    status: ExitStatus,
    heard_ctrl_c: bool,
}

impl Ending {
    /// As a shell would give it.
    pub fn status(&self) -> u8 {
        self.status.code().or(self.status.signal().map(|number| 128 + number)).unwrap_or(125) as u8
    }

    /// What a shell would have said. A crash often prints nothing by itself.
    pub fn complaint(&self) -> Option<String> {
        let number = self.status.signal()?;
        let name = match Signal::try_from(number) {
            Ok(Signal::SIGINT | Signal::SIGPIPE) => return None,
            Ok(signal) => signal.to_string(),
            Err(_) => format!("signal {number}"),
        };
        let core = if self.status.core_dumped() { " (core dumped)" } else { "" };
        Some(format!("the command ended with {name}{core}"))
    }

    /// Dies of Ctrl-C if the command did. After any orderly exit, a shell goes on with its loop.
    pub fn pass_on_ctrl_c(&self) {
        if self.heard_ctrl_c && self.status.signal() == Some(Signal::SIGINT as i32) {
            // If the launcher lives through this, its status says the same.
            let _ =
                SigSet::from(Signal::SIGINT).thread_unblock().and_then(|()| raise(Signal::SIGINT));
        }
    }
}

fn wait(mut child: Child, signals: &SignalFd) -> io::Result<Ending> {
    let pid = Pid::from_raw(child.id() as i32);
    let mut witness = Witness::start(FATAL.into_iter().collect());
    let mut heard_ctrl_c = false;
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(Ending { status, heard_ctrl_c });
        }
        let Some(received) = signals.read_signal()? else { continue };
        let signal = Signal::try_from(received.ssi_signo as i32)?;
        if signal == Signal::SIGCHLD {
            witness.look();
            continue;
        }
        // The terminal signals the whole group, except that a hang-up may go to one process alone.
        let from_terminal = received.ssi_code == nix::libc::SI_KERNEL && signal != Signal::SIGHUP;
        heard_ctrl_c |= from_terminal && signal == Signal::SIGINT;
        let went_to_all = FATAL.contains(&signal) && witness.has_seen(signal) || from_terminal;
        // Some commands, such as `timeout`, leave the group.
        let has_it = went_to_all && getpgid(Some(pid)) == Ok(getpgrp());
        if !has_it && received.ssi_pid != child.id() {
            // It fails only if the command has changed its user, and then there is nothing to do.
            let _ = kill(pid, signal);
        }
    }
}
