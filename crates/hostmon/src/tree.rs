//! The job's process tree: finding its processes, measuring them, and noticing their ends.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;

use procfs::process::{self, Stat, StatFlags};
use vramp_system::memory::{field, read};
use vramp_system::process::{children, is_dead, stat};
use vramp_trace::host::Process;

use crate::attribution::End;
use crate::budget::cpu_time;
use crate::footprint::{Mappings, Pages};
use crate::pidfd::Pidfd;

/// What PyTorch names the main thread of a DataLoader's worker.
const WORKER: &str = "pt_data_worker";
/// Descriptors are scarce, and a reservation needs many.
const MOST_PIDFDS: usize = 256;
/// Seconds of measuring after which a worker or a fork gets the figures of a sibling that started
/// in the same span of `TOGETHER` seconds. Another loader's workers say nothing about it.
const LONGEST_WALK: f64 = 0.02;
const TOGETHER: u64 = 2;

#[derive(Default)]
struct Member {
    process: Process,
    /// In ticks since boot. With the id, it tells one process from another.
    started: u64,
    pidfd: Option<Pidfd>,
    /// It has not called `exec`, so it began with its parent's pages, this many bytes of them.
    forked_with: Option<u64>,
    /// Resident bytes, which the kernel keeps counted, and so are cheap to read.
    anonymous: u64,
    locked: u64,
}

pub(crate) struct ProcessTree {
    root: Option<u32>,
    members: BTreeMap<u32, Member>,
}

impl ProcessTree {
    pub fn new(root: u32) -> Self {
        ProcessTree { root: Some(root), members: BTreeMap::new() }
    }

    pub fn processes(&self) -> Vec<Process> {
        let forks = self.members.values().filter(|member| member.forked_with.is_some());
        let sharing: BTreeSet<u32> =
            forks.flat_map(|m| [m.process.pid, m.process.parent]).collect();
        let describe = |Member { process, anonymous, .. }: &Member| {
            // Once its forks have ended, its pages are all its own again.
            let least = if sharing.contains(&process.pid) { 0 } else { *anonymous };
            let [pss_bytes, uss_bytes] =
                [process.pss_bytes, process.uss_bytes].map(|b| b.max(least));
            Process { pss_bytes, uss_bytes, ..process.clone() }
        };
        self.members.values().map(describe).collect()
    }

    pub fn processes_mut(&mut self) -> impl Iterator<Item = &mut Process> {
        self.members.values_mut().map(|member| &mut member.process)
    }

    /// Removes and returns the processes that have ended, and adds new ones. An orphan stays.
    pub fn scan(&mut self) -> Vec<(u32, End)> {
        let known: Vec<u32> = self.members.keys().copied().collect();
        // Listed first, or one epoch's workers could be counted with the next one's.
        let mut new = self.root.take().map_or_else(|| children(&known), |root| vec![root]);
        let ends = known.iter().filter_map(|&pid| Some((pid, self.refresh(pid)?))).collect();
        new.retain(|pid| !known.contains(pid));
        while !new.is_empty() {
            new.retain(|&pid| self.refresh(pid).is_none());
            new = children(&new);
            new.retain(|pid| !self.members.contains_key(pid));
        }
        ends
    }

    fn refresh(&mut self, pid: u32) -> Option<End> {
        let known = self.members.get(&pid).map(|member| member.started);
        let stat = match stat(pid).filter(|stat| known.is_none_or(|at| at == stat.starttime)) {
            Some(stat) if !is_dead(&stat) => stat,
            zombie => {
                let pidfd = self.members.remove(&pid).and_then(|member| member.pidfd);
                let status = zombie.and_then(|stat| stat.exit_code).or_else(|| pidfd?.status());
                return Some(status.map_or(End::Unknown, End::of_wait));
            }
        };
        let status = read(format!("/proc/{pid}/status")).unwrap_or_default();
        // A process that has begun to give up its memory keeps its last figures.
        let anonymous = field(&status, "RssAnon:").or_else(|| field(&status, "VmRSS:"));
        let has_room = self.members.len() < MOST_PIDFDS;
        let member = self.members.entry(pid).or_insert_with(|| Member {
            started: stat.starttime,
            pidfd: has_room.then(|| Pidfd::open(pid)).flatten(),
            forked_with: anonymous,
            anonymous: anonymous.unwrap_or(0),
            ..Member::default()
        });
        let process = &mut member.process;
        let has_exec = !has_flag(&stat, StatFlags::PF_FORKNOEXEC) && member.forked_with.is_some();
        if has_exec {
            (*process, member.forked_with, member.anonymous) = (Process::default(), None, 0);
        }
        let program = vramp_base::printable(&stat.comm);
        if process.program != program {
            (process.rank, process.worker, process.program) =
                (rank(pid), program == WORKER, program);
        }
        (process.pid, process.parent) = (pid, stat.ppid as u32);
        // Until it is next measured, all that it gains or loses is taken to be its own.
        let anonymous = anonymous.unwrap_or(member.anonymous);
        for bytes in [&mut process.pss_bytes, &mut process.uss_bytes] {
            *bytes = (*bytes + anonymous).saturating_sub(member.anonymous);
        }
        member.anonymous = anonymous;
        member.locked = ["VmPin:", "VmLck:"].iter().filter_map(|key| field(&status, key)).sum();
        None
    }

    /// The costly part. All are measured together, so that a page that they share counts once.
    pub fn measure(&mut self) {
        let (deadline, span) = (cpu_time() + LONGEST_WALK, TOGETHER * procfs::ticks_per_second());
        let (mut siblings, mut found) = (BTreeMap::new(), Vec::new());
        for (&pid, Member { process, forked_with, started, .. }) in &self.members {
            let is_alike = process.worker || forked_with.is_some();
            let group =
                (process.parent, process.worker, started / span, (!is_alike).then_some(pid));
            if cpu_time() < deadline || !siblings.contains_key(&group) {
                siblings.insert(group, (Pages::read(pid), Mappings::read(pid)));
            }
            found.push(siblings[&group].clone());
        }
        // What an ending process shared becomes the survivors' own, and would be counted twice.
        let is_ending = |pid| stat(pid).is_none_or(|stat| has_flag(&stat, StatFlags::PF_EXITING));
        let forks = self.members.values().filter(|member| member.forked_with.is_some());
        let mut sharing = forks.flat_map(|member| [member.process.pid, member.process.parent]);
        if sharing.any(|pid| self.members.contains_key(&pid) && is_ending(pid)) {
            return;
        }
        for (member, (pages, mappings)) in self.members.values_mut().zip(&found) {
            let process = &mut member.process;
            // A forked worker has its parent's mappings, but the pinning is the parent's.
            let began_with = member.forked_with.filter(|_| process.worker);
            process.pinned_bytes = member.locked.max(began_with.map_or(mappings.pinned, |_| 0));
            process.shared_bytes = mappings.shared;
            let Some(Pages { pss, uss, anonymous }) = *pages else { continue };
            let began_with = began_with.unwrap_or(0).min(anonymous);
            process.inherited_bytes = began_with.min(anonymous.saturating_sub(uss));
            process.copied_bytes = began_with - process.inherited_bytes;
            (process.pss_bytes, process.uss_bytes, member.anonymous) = (pss, uss, anonymous);
        }
        for (maker, bytes) in found.into_iter().flat_map(|(_, mappings)| mappings.tensors) {
            if let Some(maker) = self.members.get_mut(&maker).filter(|it| it.process.worker) {
                maker.process.batch_bytes = maker.process.batch_bytes.max(bytes);
            }
        }
    }
}

fn has_flag(stat: &Stat, flag: StatFlags) -> bool {
    stat.flags & flag.bits() != 0
}

fn rank(pid: u32) -> Option<u32> {
    let variables = process::Process::new(pid as i32).ok()?.environ().ok()?;
    let number = |name: &&str| variables.get(OsStr::new(name))?.to_str()?.parse().ok();
    ["RANK", "LOCAL_RANK", "OMPI_COMM_WORLD_RANK"].iter().find_map(number)
}

#[test]
fn a_child_replaces_the_one_before_it_and_outlives_a_killed_parent() {
    use std::io::{BufRead, BufReader, Write};
    use std::process::{Command, Stdio};

    let mut command = Command::new("sh");
    command
        .args(["-c", "for child in 1 2; do sh -c 'echo $$; read line'; done; :"])
        .env("RANK", "5");
    let mut shell = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(shell.stdout.take().unwrap()).lines();
    let mut next_child = || lines.next().unwrap().unwrap().parse::<u32>().unwrap();
    let (root, mut tree) = (shell.id(), ProcessTree::new(shell.id()));
    let seen = |tree: &ProcessTree| BTreeSet::from_iter(tree.processes().iter().map(|it| it.pid));

    let first = next_child();
    assert_eq!((tree.scan(), seen(&tree)), (vec![], [root, first].into()));
    assert!(tree.processes().iter().all(|process| process.rank == Some(5)));
    writeln!(shell.stdin.as_mut().unwrap()).unwrap();
    let second = next_child();
    assert_eq!((tree.scan().len(), seen(&tree)), (1, [root, second].into()));
    shell.kill().unwrap();
    let ends = std::iter::repeat_with(|| tree.scan()).find(|ends| !ends.is_empty());
    assert_eq!((ends.unwrap(), seen(&tree)), (vec![(root, End::Sigkill)], [second].into()));
    shell.wait().unwrap();
}
