//! Running a command so that it gets signals, stops, resumes and dies as if it had no launcher.
//!
//! The launcher stays the command's parent, and does not `exec` it with a helper alongside. Only a
//! parent is sure to learn how the command ended, and to explain that and free the reservation before
//! the shell, the container or the scheduler moves on.

use std::collections::VecDeque;
use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::libc;
use nix::sys::prctl;
use nix::sys::signal::Signal;
use nix::sys::signalfd::siginfo;
use nix::unistd::{Pid, getpgid, getpgrp, getppid};
use vramp_system::process;

use crate::ending::Ending;
use crate::sentinel::{Place, Sentinel, stop_signal};
use crate::signals::{self, STOPS, Signals};

/// A sender that signals each process in turn has this long to get from the launcher to a sentinel.
const DELAY: Duration = Duration::from_millis(100);
/// How much earlier a sentinel may have read its copy. On a busy machine the launcher wakes late.
const LEAD: Duration = Duration::from_millis(500);

/// A signal that may have to be forwarded.
struct Received {
    info: siginfo,
    due: Instant,
    /// A sentinel's copy from before this is another signal.
    earliest: Instant,
}

/// Runs any number of commands, one after another. Without sentinels it forwards every signal.
pub(crate) struct Supervisor {
    pub signals: Signals,
    in_group: Option<Sentinel>,
    apart: Option<Sentinel>,
}

impl Supervisor {
    /// Call before any thread starts, and before the driver does. `directory` is removed if this
    /// process is killed.
    pub fn new(directory: Option<&Path>) -> io::Result<Self> {
        let signals = Signals::block()?;
        let in_group = Sentinel::start(&signals, Place::InGroup).ok();
        let apart = Sentinel::start(&signals, Place::Apart { directory }).ok();
        Ok(Supervisor { signals, in_group, apart })
    }

    /// Call from the main thread. Unless it is to `outlive` the launcher, the command is killed
    /// when that is.
    #[allow(unsafe_code)]
    pub fn spawn(&mut self, command: &mut Command, outlive: bool) -> io::Result<Child> {
        // With the command's words in its own, `pkill -f train.py` would reach both.
        process::set_title("vramp run");
        self.signals.restore_in(command);
        let launcher = Pid::this();
        let tie = move || {
            prctl::set_pdeathsig(Signal::SIGKILL)?;
            if getppid() == launcher { Ok(()) } else { Err(Errno::ESRCH.into()) }
        };
        if !outlive {
            // SAFETY: these are plain system calls that allocate nothing.
            unsafe { command.pre_exec(tie) };
        }
        let started = Instant::now();
        let pid = Pid::from_raw(command.spawn()?.id() as i32);
        self.follow(Some(pid), false);
        Ok(Child { pid, started })
    }

    pub fn wait(&mut self, child: Child) -> io::Result<Ending> {
        let (mut queue, mut heard_ctrl_c) = (VecDeque::new(), false);
        loop {
            // Before reaping, so that no SIGCHLD is taken without its child.
            let mut batch: Vec<siginfo> = self.signals.take().collect();
            let status = reap(child.pid)?;
            batch.extend(status.iter().flat_map(|_| self.signals.take()));
            heard_ctrl_c |= batch.iter().any(|info| {
                (info.ssi_signo as i32, info.ssi_code) == (libc::SIGINT, libc::SI_KERNEL)
            });
            if let Some(status) = status {
                self.follow(None, false);
                return Ok(Ending { status, heard_ctrl_c });
            }
            self.enqueue(&mut queue, batch, &child);
            while queue.front().is_some_and(|first| first.due <= Instant::now()) {
                queue.pop_front().into_iter().for_each(|first| self.forward(&first, child.pid));
            }
            let is_resuming = queue.iter().any(|it| it.info.ssi_signo as i32 == libc::SIGCONT);
            if let Some(signal) = stop_signal(child.pid).filter(|_| !is_resuming) {
                // A shell takes its terminal back only when its own child stops.
                self.follow(Some(child.pid), true);
                signals::raise_unblocked(signal);
                self.follow(Some(child.pid), false);
            }
            let next = queue.front().map(|first| first.due.duration_since(Instant::now()));
            self.signals.wait(None, next);
        }
    }

    fn follow(&mut self, command: Option<Pid>, is_stopped: bool) {
        self.apart.iter_mut().for_each(|sentinel| sentinel.follow(command, is_stopped));
    }

    fn enqueue(&mut self, queue: &mut VecDeque<Received>, batch: Vec<siginfo>, child: &Child) {
        let now = Instant::now();
        let mut earliest = child.started.max(now.checked_sub(LEAD).unwrap_or(child.started));
        if batch.iter().any(|info| info.ssi_signo as i32 == libc::SIGCONT) {
            // The others may have been pending for as long as the launcher was stopped.
            earliest = child.started;
            self.follow(Some(child.pid), false);
        }
        let own = [Some(Pid::this()), Some(child.pid), self.apart.as_ref().map(|it| it.pid)];
        for info in batch {
            let number = info.ssi_signo as i32;
            let is_about_a_child = number == libc::SIGCHLD && info.ssi_code > 0;
            if is_about_a_child || own.contains(&Some(Pid::from_raw(info.ssi_pid as i32))) {
                continue;
            }
            // As in the kernel, stopping and continuing cancel each other.
            let cancelled: &[i32] = match number {
                libc::SIGCONT => &STOPS,
                _ if STOPS.contains(&number) => &[libc::SIGCONT],
                _ => &[],
            };
            queue.retain(|earlier| !cancelled.contains(&(earlier.info.ssi_signo as i32)));
            queue.push_back(Received { info, due: now + DELAY, earliest });
        }
    }

    /// Forwards a signal, unless the command has had it too.
    fn forward(&mut self, Received { info, earliest, .. }: &Received, command: Pid) {
        let [to_group, to_all] = [&mut self.in_group, &mut self.apart].map(|sentinel| {
            let answer = sentinel.as_mut().map(|sentinel| sentinel.confirm(info, *earliest));
            // A late answer would be taken for the next one.
            sentinel.take_if(|_| matches!(answer, Some(Err(_))));
            matches!(answer, Some(Ok(true)))
        });
        // Some commands, such as `timeout`, start a group. Without a launcher that leads its own,
        // the two groups would have been one.
        let group = getpgid(Some(command));
        if to_all || to_group && group == Ok(getpgrp()) {
            return;
        }
        let is_for_its_group = to_group && group == Ok(command) && getpgrp() == Pid::this();
        signals::forward(info, if is_for_its_group { -command.as_raw() } else { command.as_raw() });
    }
}

pub(crate) struct Child {
    pub pid: Pid,
    started: Instant,
}

/// Reaps every child that has ended, since process 1 inherits orphans. Returns the command's status.
#[allow(unsafe_code)]
fn reap(command: Pid) -> io::Result<Option<ExitStatus>> {
    loop {
        let mut status = 0;
        // SAFETY: the call writes one integer. `nix` can't give the status of a real-time signal.
        match Errno::result(unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) })? {
            0 => return Ok(None),
            pid if pid == command.as_raw() => return Ok(Some(ExitStatus::from_raw(status))),
            _ => {}
        }
    }
}
