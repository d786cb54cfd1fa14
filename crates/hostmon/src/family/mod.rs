//! The job's processes: finding them, measuring them, and noticing their ends.

mod estimate;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;

use procfs::FromRead;
use procfs::process::{self, Stat, StatFlags};
use vramp_trace::host::Context;

use super::blame::End;
use super::footprint::{Mappings, Pages, Resident};
use super::pidfd::Pidfd;
use vramp_system::memory::read;
use vramp_system::process::is_dead;

/// What PyTorch names the main thread of a DataLoader's worker.
const WORKER: &str = "pt_data_worker";
/// Descriptors are scarce, and a reservation needs many.
const MOST_PIDFDS: usize = 256;

#[derive(Default)]
struct Member {
    /// In ticks since boot. With the id, it tells one process from another.
    started: u64,
    parent: u32,
    program: String,
    rank: Option<u32>,
    pidfd: Option<Pidfd>,
    /// It has not called `exec`, so it began with its parent's pages, this many bytes of them.
    forked_with: Option<u64>,
    resident: Resident,
    pages: Option<Pages>,
    mappings: Mappings,
    /// The largest tensor of its making that any member has had mapped, in bytes.
    batch: u64,
    /// When measuring it was last tried, in seconds.
    measured: Option<f64>,
    contexts: Vec<Context>,
    end: Option<End>,
}

impl Member {
    fn is_worker(&self) -> bool {
        self.program == WORKER
    }
}

pub(super) struct Family {
    root: u32,
    /// Those that have ended stay until they are buried, so that a death's sample has them.
    members: BTreeMap<u32, Member>,
    /// Found, but not members yet.
    newcomers: BTreeSet<u32>,
    lists_children: bool,
}

fn stat(pid: u32) -> Option<Stat> {
    Stat::from_read(read(format!("/proc/{pid}/stat"))?.as_bytes()).ok()
}

/// The folder of each thread.
pub(super) fn threads(pid: u32) -> impl Iterator<Item = std::path::PathBuf> {
    let entries = std::fs::read_dir(format!("/proc/{pid}/task"));
    entries.into_iter().flatten().flatten().map(|entry| entry.path())
}

fn rank(pid: u32) -> Option<u32> {
    let variables = process::Process::new(pid as i32).ok()?.environ().ok()?;
    let number = |name: &&str| variables.get(OsStr::new(name))?.to_str()?.parse().ok();
    ["RANK", "LOCAL_RANK", "OMPI_COMM_WORLD_RANK"].iter().find_map(number)
}

impl Family {
    pub fn new(root: u32) -> Self {
        let own = std::process::id();
        let lists_children = read(format!("/proc/{own}/task/{own}/children")).is_some();
        Family { root, members: BTreeMap::new(), newcomers: BTreeSet::new(), lists_children }
    }

    fn living(&self) -> impl Iterator<Item = (u32, &Member)> {
        self.members.iter().filter(|(_, member)| member.end.is_none()).map(|(&pid, m)| (pid, m))
    }

    pub fn pids(&self) -> Vec<u32> {
        self.living().map(|(pid, _)| pid).collect()
    }

    pub fn has_workers(&self) -> bool {
        self.members.values().any(Member::is_worker)
    }

    pub fn has_ranks(&self) -> bool {
        self.living().filter(|(_, member)| member.rank.is_some()).count() > 1
    }

    /// Returns the ends of known processes, and finds new ones. An orphan stays a member.
    ///
    /// While any lie unburied the new ones wait, or one epoch's workers would be counted with the
    /// next one's. They are listed first, so that they lived beside all that are then found alive.
    pub fn scan(&mut self) -> Vec<(u32, End)> {
        let known = self.pids();
        self.newcomers =
            if self.members.is_empty() { [self.root].into() } else { self.children_of(&known) };
        let ends: Vec<_> =
            known.into_iter().filter_map(|pid| Some((pid, self.refresh(pid)?))).collect();
        if ends.is_empty() {
            self.admit();
        }
        ends
    }

    /// Makes members of the newcomers, and of their descendants.
    fn admit(&mut self) {
        while !self.newcomers.is_empty() {
            let mut admitted = Vec::from_iter(std::mem::take(&mut self.newcomers));
            admitted.retain(|&pid| self.refresh(pid).is_none() && self.members.contains_key(&pid));
            self.newcomers = self.children_of(&admitted);
        }
    }

    /// Those that are not members yet.
    fn children_of(&self, parents: &[u32]) -> BTreeSet<u32> {
        let mut children = BTreeSet::new();
        if self.lists_children {
            let threads = parents.iter().flat_map(|&pid| threads(pid));
            for list in threads.filter_map(|thread| read(thread.join("children"))) {
                children.extend(list.split_whitespace().flat_map(str::parse::<u32>));
            }
        } else {
            let all = process::all_processes().into_iter().flatten().flatten();
            let all = all.filter_map(|process| process.stat().ok());
            let all = all.filter(|stat| parents.contains(&(stat.ppid as u32)));
            children.extend(all.map(|stat| stat.pid as u32));
        }
        children.retain(|child| !self.members.contains_key(child));
        children
    }

    /// Returns its end, if it is a member that has ended.
    fn refresh(&mut self, pid: u32) -> Option<End> {
        let known = self.members.get(&pid).map(|member| member.started);
        let stat = stat(pid).filter(|stat| known.is_none_or(|started| started == stat.starttime));
        let stat = match stat {
            Some(stat) if !is_dead(&stat) => stat,
            zombie => {
                let member = self.members.get_mut(&pid)?;
                let status = zombie.and_then(|stat| stat.exit_code);
                let status = status.or_else(|| member.pidfd.as_ref()?.status());
                member.end = Some(status.map_or(End::Unknown, End::of_wait));
                return member.end;
            }
        };
        let resident = read(format!("/proc/{pid}/status")).and_then(|text| Resident::parse(&text));
        let has_room = self.members.len() < MOST_PIDFDS;
        if known.is_none()
            && let Some(Member { pages: Some(pages), .. }) =
                self.members.get_mut(&(stat.ppid as u32))
        {
            pages.unshared = None;
        }
        let member = self.members.entry(pid).or_insert_with(|| Member {
            started: stat.starttime,
            parent: stat.ppid as u32,
            pidfd: has_room.then(|| Pidfd::open(pid)).flatten(),
            forked_with: resident.map(|resident| resident.anonymous),
            ..Member::default()
        });
        let is_forked = stat.flags & StatFlags::PF_FORKNOEXEC.bits() != 0;
        let has_exec = !is_forked && member.forked_with.take().is_some();
        if has_exec {
            (member.pages, member.measured) = (None, None);
        }
        if has_exec || member.program != stat.comm {
            (member.rank, member.program) = (rank(pid), stat.comm);
        }
        member.resident = resident.unwrap_or(member.resident);
        None
    }

    /// Forgets those that have ended. The root stays, lest its id be taken for a new process's.
    pub fn bury(&mut self) {
        self.members.retain(|&pid, member| member.end.is_none() || pid == self.root);
        self.admit();
    }

    /// The living, from the one that has gone longest unmeasured.
    pub fn stalest(&self) -> Vec<u32> {
        let mut pids = self.pids();
        let measured = |pid: &u32| self.members[pid].measured.unwrap_or(-1.0);
        pids.sort_by(|a, b| measured(a).total_cmp(&measured(b)));
        pids
    }

    /// Of those, each one that is no worker, and one worker of each loader to stand for the rest.
    pub fn representatives(&self) -> Vec<u32> {
        let (mut pids, loaders, mut seen) = (self.stalest(), self.loaders(), BTreeSet::new());
        pids.retain(|pid| loaders.get(pid).is_none_or(|&loader| seen.insert(loader)));
        pids
    }

    /// Whether one of those that share pages with a process has begun to end since the last scan.
    fn is_losing_kin(&self, pid: u32) -> bool {
        let origin = self.origin(pid);
        let is_ending = |stat: Stat| stat.flags & StatFlags::PF_EXITING.bits() != 0;
        let mut kin = self.pids().into_iter().filter(|&other| self.origin(other) == origin);
        kin.any(|other| stat(other).is_none_or(is_ending))
    }

    /// The costly part. A process that is ending keeps its last figures. So do its kin until it is
    /// buried, since what it shared becomes theirs, and would be counted twice.
    pub fn measure(&mut self, pid: u32, seconds: f64) {
        let pages = Pages::read(pid).filter(|_| !self.is_losing_kin(pid));
        let Some(member) = self.members.get_mut(&pid) else { return };
        member.measured = Some(seconds);
        if let Some(pages) = pages {
            (member.pages, member.resident.anonymous) = (Some(pages), pages.anonymous);
        }
        let Some(mut mappings) = Mappings::read(pid) else { return };
        let tensors = std::mem::take(&mut mappings.tensors);
        member.mappings = mappings;
        for (maker, bytes) in tensors {
            self.members.entry(maker).and_modify(|maker| maker.batch = maker.batch.max(bytes));
        }
    }

    pub fn set_contexts(&mut self, mut contexts: BTreeMap<u32, Vec<Context>>) {
        for (pid, member) in &mut self.members {
            member.contexts = contexts.remove(pid).unwrap_or_default();
        }
    }

    /// The nearest of a process and its ancestors that is not a fork.
    fn origin(&self, pid: u32) -> Option<u32> {
        let line = std::iter::successors(Some(pid), |pid| Some(self.members.get(pid)?.parent));
        // Reused ids could make a loop of it.
        line.take(self.members.len())
            .find(|pid| self.members.get(pid).is_some_and(|member| member.forked_with.is_none()))
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn a_grandchild_is_found_with_or_without_the_kernels_lists_and_a_kill_is_seen() {
        for may_use_lists in [true, false] {
            let mut command = Command::new("sh");
            command.args(["-c", "exec 3<&0; cat <&3 & echo $!; wait"]).env("RANK", "5");
            let mut shell = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
            let mut line = String::new();
            BufReader::new(shell.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();

            let mut family = Family::new(shell.id());
            family.lists_children &= may_use_lists;
            assert_eq!(family.scan(), []);
            let found = family.processes();
            let child = found.iter().find(|process| process.parent == shell.id()).unwrap();
            assert_eq!((found.len(), child.pid.to_string()), (2, line.trim().into()));
            assert!(found.iter().any(|process| process.rank == Some(5)));

            shell.kill().unwrap();
            let ends = std::iter::repeat_with(|| family.scan()).find(|ends| !ends.is_empty());
            assert_eq!(ends.unwrap(), [(shell.id(), End::Sigkill)]);
            assert_eq!(family.pids(), [child.pid]);
            shell.wait().unwrap();
        }
    }

    #[test]
    fn a_child_is_never_seen_beside_the_one_that_it_replaced() {
        let mut command = Command::new("sh");
        command.args(["-c", "for child in 1 2; do sh -c 'echo $$; read line'; done"]);
        let mut shell = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut children = BufReader::new(shell.stdout.take().unwrap()).lines();
        let mut next_child = || children.next().unwrap().unwrap().parse::<u32>().unwrap();
        let (root, mut family) = (shell.id(), Family::new(shell.id()));
        let seen = |family: &Family| -> BTreeSet<u32> {
            family.processes().iter().map(|process| process.pid).collect()
        };

        let first = next_child();
        family.scan();
        writeln!(shell.stdin.as_mut().unwrap()).unwrap();
        let second = next_child();
        assert_eq!(family.scan().len(), 1);
        assert_eq!(seen(&family), [root, first].into());
        family.bury();
        assert_eq!(seen(&family), [root, second].into());
        shell.wait().unwrap();
    }
}
