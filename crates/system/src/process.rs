//! What `/proc` says about another process.

use nix::unistd::{Uid, User};
use procfs::process::{Process, Stat};

pub fn user_name(uid: u32) -> String {
    User::from_uid(Uid::from_raw(uid))
        .ok()
        .flatten()
        .map_or_else(|| format!("user {uid}"), |user| user.name)
}

/// The owner's id, and the program's name. Its arguments could hold secrets.
pub fn identity(pid: u32) -> Option<(u32, String)> {
    let process = Process::new(pid as i32).ok()?;
    Some((process.uid().ok()?, process.stat().ok()?.comm))
}

/// True once all of its threads have gone, and with them its work on the GPU.
pub fn is_dead(stat: &Stat) -> bool {
    matches!(stat.state, 'Z' | 'X') && stat.num_threads <= 1
}

/// Tells when a process has ended, even if its id is then reused.
pub struct Watch(Option<Process>);

impl Watch {
    pub fn new(pid: i32) -> Self {
        Watch(Process::new(pid).ok())
    }

    pub fn has_ended(&self) -> bool {
        let stat = self.0.as_ref().and_then(|process| process.stat().ok());
        stat.is_none_or(|stat| is_dead(&stat))
    }
}
