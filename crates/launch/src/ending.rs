//! How a command ended. The shell sees only the launcher, which must make up for that.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use nix::sys::signal::Signal;

use crate::signals;

pub(crate) struct Ending {
    pub status: ExitStatus,
    pub heard_ctrl_c: bool,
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
            signals::raise_unblocked(Signal::SIGINT);
        }
    }
}
