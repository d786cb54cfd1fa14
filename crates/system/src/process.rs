//! Processes, as `/proc` shows them.

use std::ffi::CString;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use nix::unistd::{Uid, User};
use procfs::FromRead;
use procfs::process::{Process, Stat, all_processes};

use crate::memory::read;

pub fn stat(pid: u32) -> Option<Stat> {
    Stat::from_read(read(format!("/proc/{pid}/stat"))?.as_bytes()).ok()
}

/// The folder of each thread.
pub fn threads(pid: u32) -> impl Iterator<Item = PathBuf> {
    let entries = std::fs::read_dir(format!("/proc/{pid}/task"));
    entries.into_iter().flatten().flatten().map(|entry| entry.path())
}

pub fn children(parents: &[u32]) -> Vec<u32> {
    if !Path::new("/proc/thread-self/children").exists() {
        return search_for_children(parents);
    }
    let threads = parents.iter().flat_map(|&pid| threads(pid));
    let lists: String = threads.filter_map(|thread| read(thread.join("children"))).collect();
    lists.split_whitespace().flat_map(str::parse).collect()
}

/// For a kernel that keeps no lists.
fn search_for_children(parents: &[u32]) -> Vec<u32> {
    let all = all_processes().into_iter().flatten().flatten().flat_map(|process| process.stat());
    all.filter(|stat| parents.contains(&(stat.ppid as u32))).map(|stat| stat.pid as u32).collect()
}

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

/// Whether a signal has stopped it. False where `/proc` is that of another namespace of process ids.
pub fn is_stopped(pid: u32) -> bool {
    let is_ours = || Process::myself().is_ok_and(|own| own.pid as u32 == std::process::id());
    stat(pid).is_some_and(|stat| stat.state == 'T') && is_ours()
}

/// Replaces the command line that `ps` and `pkill` see, and makes its first word the process's name.
/// Call from the main thread. `std::env::args` is of no use afterwards.
pub fn set_title(title: &str) {
    let name = CString::new(title.split(' ').next().unwrap_or_default()).unwrap_or_default();
    let _ = nix::sys::prctl::set_name(&name);
    let overwrite = || {
        let stat = Process::myself().ok()?.stat().ok()?;
        let (start, end) = (stat.arg_start?, stat.arg_end?);
        let mut bytes = title.as_bytes().to_vec();
        bytes.resize(end.checked_sub(start + 1)? as usize, 0);
        let memory = File::options().write(true).open("/proc/self/mem").ok()?;
        memory.write_all_at(&bytes, start).ok()
    };
    overwrite();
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

#[test]
fn a_child_is_found_with_or_without_the_kernels_lists() {
    let mut child = std::process::Command::new("true").spawn().unwrap();
    let found = [children, search_for_children].map(|find| find(&[std::process::id()]));
    assert_eq!(found, [[child.id()], [child.id()]]);
    child.wait().unwrap();
}
