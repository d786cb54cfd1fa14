//! Signal sentinels: idle forks of the launcher that note which signals reach them.
//!
//! A terminal, Slurm, systemd and `kill -- -GROUP` signal the command as well as the launcher.
//! Forwarding such a signal would run the command's handler again, in the middle of saving its
//! checkpoint. Nothing in a signal says who else got it, so the launcher asks a sentinel.
//!
//! One sentinel is in the launcher's process group, and one has a group of its own. The second also
//! acts for a launcher that can't, because it is stopped or has been killed.

use std::collections::VecDeque;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::time::{Duration, Instant};

use nix::sys::prctl;
use nix::sys::signal::{Signal, kill};
use nix::sys::signalfd::siginfo;
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid, waitpid};
use nix::unistd::{ForkResult, Pid, fork, setpgid};
use serde::{Deserialize, Serialize};
use vramp_system::channel::Channel;
use vramp_system::process;

use crate::signals::Signals;

/// `pkill vramp` does not reach the command, so it must not reach a sentinel.
const TITLE: &str = "signal-sentinel";
/// How often a sentinel looks whether the launcher is stopped.
const TICK: Duration = Duration::from_millis(250);
const TIMEOUT: Duration = Duration::from_secs(5);
const MOST_SIGNALS: usize = 4096;

#[derive(Serialize, Deserialize)]
enum Request {
    /// Whether this signal came from this sender. Each that came is confirmed only once.
    Confirm { signal: u32, sender: u32, within: Duration },
    /// The command's id, and whether the launcher is about to stop because the command has.
    Follow { command: Option<i32>, is_stopped: bool },
}

#[derive(Clone, Copy)]
pub(crate) enum Place<'a> {
    InGroup,
    /// It removes the directory if the launcher is killed.
    Apart {
        directory: Option<&'a Path>,
    },
}

pub(crate) struct Sentinel {
    pub pid: Pid,
    channel: Channel,
}

impl Sentinel {
    /// Call before any thread starts, and before the driver does: a fork would keep its memory.
    #[allow(unsafe_code)]
    pub fn start(signals: &Signals, place: Place) -> io::Result<Self> {
        let ((ours, theirs), launcher) = (UnixStream::pair()?, Pid::this());
        ours.set_read_timeout(Some(TIMEOUT))?;
        // SAFETY: the process has one thread, so the child finds no lock held.
        if let ForkResult::Parent { child } = unsafe { fork() }? {
            let sentinel = Sentinel { pid: child, channel: Channel(ours) };
            if let Place::Apart { .. } = place {
                setpgid(child, child)?;
            }
            return Ok(sentinel);
        }
        drop(ours);
        process::set_title(TITLE);
        if let Place::InGroup = place {
            // It may be stopped with its group, and then would not see its socket close.
            let _ = prctl::set_pdeathsig(Signal::SIGKILL);
        }
        let launcher = matches!(place, Place::Apart { .. }).then_some(launcher);
        let _ = catch_unwind(AssertUnwindSafe(|| serve(signals, Channel(theirs), launcher)));
        if let Place::Apart { directory: Some(directory) } = place {
            let _ = std::fs::remove_dir_all(directory);
        }
        // SAFETY: this runs none of the launcher's destructors or exit handlers.
        unsafe { nix::libc::_exit(0) }
    }

    /// Whether a signal that the launcher got has come here too, since that time.
    pub fn confirm(&mut self, info: &siginfo, since: Instant) -> io::Result<bool> {
        if stop_signal(self.pid).is_some() {
            kill(self.pid, Signal::SIGCONT)?;
        }
        let (signal, sender) = (info.ssi_signo, info.ssi_pid);
        self.channel.send(&Request::Confirm { signal, sender, within: since.elapsed() }, &[])?;
        Ok(self.channel.receive()?.0)
    }

    pub fn follow(&mut self, command: Option<Pid>, is_stopped: bool) {
        let command = command.map(Pid::as_raw);
        // It fails only if the sentinel has been killed. The job runs all the same.
        let _ = self.channel.send(&Request::Follow { command, is_stopped }, &[]);
    }
}

impl Drop for Sentinel {
    fn drop(&mut self) {
        // Once it has been reaped, its id may be a stranger's.
        if waitpid(self.pid, Some(WaitPidFlag::WNOHANG)) == Ok(WaitStatus::StillAlive) {
            let _ = kill(self.pid, Signal::SIGKILL).and_then(|()| waitpid(self.pid, None));
        }
    }
}

/// What stopped a child, if it is stopped now.
pub(crate) fn stop_signal(child: Pid) -> Option<Signal> {
    let flags = WaitPidFlag::WSTOPPED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
    match waitid(Id::Pid(child), flags) {
        Ok(WaitStatus::Stopped(_, signal)) => Some(signal),
        _ => None,
    }
}

/// Runs until the launcher has gone. Given its id, this also keeps it in step with the command.
fn serve(signals: &Signals, mut channel: Channel, launcher: Option<Pid>) -> io::Result<()> {
    let (mut seen, mut pair) = (VecDeque::new(), None::<Pair>);
    loop {
        let has_request = signals.wait(Some(channel.0.as_fd()), pair.as_ref().map(|_| TICK));
        seen.extend(signals.take().map(|info| (info.ssi_signo, info.ssi_pid, Instant::now())));
        seen.drain(..seen.len().saturating_sub(MOST_SIGNALS));
        match has_request.then(|| channel.receive()).transpose()? {
            Some((Request::Confirm { signal, sender, within }, _)) => {
                let place = seen.iter().position(|&(number, from, at)| {
                    (number, from) == (signal, sender) && at.elapsed() <= within
                });
                channel.send(&place.and_then(|place| seen.remove(place)).is_some(), &[])?;
            }
            Some((Request::Follow { command, is_stopped }, _)) => {
                pair = launcher.zip(command).map(|(launcher, command)| Pair {
                    launcher,
                    command: Pid::from_raw(command),
                    both_stopped: is_stopped,
                    apart_since: None,
                });
            }
            None => pair.iter_mut().for_each(Pair::keep_in_step),
        }
    }
}

/// A launcher can't forward SIGSTOP, and while it is stopped it can't see its command resume or die.
struct Pair {
    launcher: Pid,
    command: Pid,
    both_stopped: bool,
    apart_since: Option<Instant>,
}

impl Pair {
    fn keep_in_step(&mut self) {
        let is_stopped = |pid: Pid| process::is_stopped(pid.as_raw() as u32);
        let apart_since = self.apart_since.take().unwrap_or_else(Instant::now);
        if !is_stopped(self.launcher) {
            return;
        }
        if is_stopped(self.command) {
            self.both_stopped = true;
        } else if apart_since.elapsed() < TICK {
            // A sender that signals each process in turn may not have reached both yet.
            self.apart_since = Some(apart_since);
        } else if self.both_stopped {
            let _ = kill(self.launcher, Signal::SIGCONT);
        } else {
            let _ = kill(self.command, Signal::SIGSTOP);
        }
    }
}
