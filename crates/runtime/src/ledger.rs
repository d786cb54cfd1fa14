//! Gathering the figures of a card's ledger, from the pool, the driver, NVML and `/proc`.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::iter::successors;

use procfs::process::Process;
use vramp_cuda::Usage;
use vramp_explain::{Card, HostMemory, Neighbour, Relation};
use vramp_pool::{Device, Measure};
use vramp_reservation::without_lent;
use vramp_system::process::{identity, user_name};
use vramp_system::spare::host_to_spare;

use crate::error::Error;
use crate::gpu::VrampGpu;
use crate::page_source::PageSource;
use crate::quota::Quota;

/// `rank` is this process's.
pub(crate) fn read(gpu: &VrampGpu, rank: Option<u32>) -> Result<Card, Error> {
    let (mut card, uuid, borrowed) = {
        let memory = &mut gpu.lock()?.memory;
        let PageSource { cuda, quota, .. } = memory.source();
        let (free, uuid) = (cuda.free_bytes()?, cuda.driver().uuid(gpu.index)?);
        let borrowed = quota.as_ref().map_or(0, Quota::borrowed_bytes);
        let status = quota.as_mut().map(Quota::look);
        let (pool, room) = (memory.card(), host_to_spare());
        let (stats, idle) = (pool.stats(), pool.idle_bytes());
        let tensors = stats.own(Measure::ActiveBytes);
        let card = Card {
            gpu: gpu.index,
            capacity: pool.device().capacity(),
            free,
            cap: pool.cap(),
            tensors,
            idle,
            partly_used: stats.own(Measure::HeldBytes) - tensors - idle,
            private_held: stats.native(Measure::HeldBytes),
            private_tensors: stats.native(Measure::ActiveBytes),
            reserved_idle: status.map_or(0, |status| status.idle),
            limit: status.and_then(|status| Some((status.limit?, status.room))),
            spill: memory.host().map_or(HostMemory::Unused { room }, |host| HostMemory::Spilling {
                size: host.cap().unwrap_or(host.device().capacity()),
                held: host.stats().own(Measure::HeldBytes),
                room,
            }),
            ..Card::default()
        };
        (card, uuid, borrowed)
    };
    if let Some(Usage { total, mut processes, .. }) = Usage::of(uuid) {
        card.driver = total.saturating_sub(card.capacity);
        let own = card.held().saturating_sub(borrowed);
        processes
            .entry(std::process::id())
            .and_modify(|seen| *seen = without_lent(*seen, borrowed, own) + borrowed);
        add_processes(&mut card, processes, rank);
    }
    Ok(card)
}

fn add_processes(card: &mut Card, mut processes: BTreeMap<u32, u64>, rank: Option<u32>) {
    let own_pid = std::process::id();
    // If this process is not listed, the ids are another namespace's, and name nobody here. It is
    // then most likely the smallest process that is large enough.
    let held = card.held();
    let ids_are_ours = processes.get(&own_pid).is_some_and(|&bytes| bytes >= held);
    let could_be = processes.iter().filter(|&(_, &bytes)| bytes >= held);
    let own = if ids_are_ours {
        Some(own_pid)
    } else {
        could_be.min_by_key(|entry| entry.1).map(|entry| *entry.0)
    };
    card.process = own.and_then(|pid| processes.remove(&pid));
    card.neighbours.extend(processes.into_iter().map(|(pid, bytes)| {
        let process = Process::new(pid as i32).ok().filter(|_| ids_are_ours);
        let identity =
            identity(pid).filter(|_| ids_are_ours).map(|(uid, program)| (user_name(uid), program));
        let relation =
            process.map_or(Relation::Stranger, |other| relation(&other, own_pid as i32, rank));
        Neighbour { pid, bytes, identity, relation }
    }));
    card.neighbours.sort_by_key(|neighbour| Reverse(neighbour.bytes));
}

fn ancestors(pid: i32) -> impl Iterator<Item = i32> {
    let parent =
        |&pid: &i32| Some(Process::new(pid).ok()?.stat().ok()?.ppid).filter(|&parent| parent > 0);
    successors(Some(pid), parent).skip(1).take(64)
}

fn relation(other: &Process, own_pid: i32, own_rank: Option<u32>) -> Relation {
    let rank = || other.environ().ok()?.get(OsStr::new("RANK"))?.to_str()?.parse().ok();
    let is_sibling = ancestors(other.pid).next() == ancestors(own_pid).next();
    if let Some(rank) = rank().filter(|&rank| is_sibling && own_rank.is_some_and(|own| own != rank))
    {
        Relation::Rank(rank)
    } else if ancestors(other.pid).any(|pid| pid == own_pid) {
        Relation::Worker
    } else if ancestors(own_pid).any(|pid| pid == other.pid) {
        Relation::Parent
    } else {
        Relation::Stranger
    }
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use super::*;

    fn card_with(processes: &[(u32, u64)]) -> Card {
        let mut card = Card { capacity: 1000, tensors: 100, ..Card::default() };
        add_processes(&mut card, processes.iter().copied().collect(), None);
        card
    }

    #[test]
    fn a_child_is_named_as_a_worker() {
        let mut child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let card = card_with(&[(std::process::id(), 130), (child.id(), 110)]);
        child.wait().unwrap();
        assert_eq!(card.process, Some(130));
        let [neighbour] = &card.neighbours[..] else { panic!("{card:?}") };
        assert_eq!(neighbour.relation, Relation::Worker);
        assert!(neighbour.identity.is_some());
    }

    #[test]
    fn the_ids_of_another_namespace_name_nobody() {
        let card = card_with(&[(1, 500), (u32::MAX, 130), (u32::MAX - 1, 50)]);
        assert_eq!(card.process, Some(130));
        let neighbours: Vec<_> =
            card.neighbours.iter().map(|n| (n.bytes, n.identity.clone())).collect();
        assert_eq!(neighbours, [(500, None), (50, None)]);
    }
}
