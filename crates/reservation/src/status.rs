//! Who holds what on each GPU of the machine, and who is waiting.

use std::cmp::Reverse;

use vramp_cuda::Usage;
use vramp_explain::status::{Gpu, Holder, Reservation, Status, Waiter};
use vramp_system::process;

use crate::registry::{self, Entry, Kind, Notice};

/// `None` if NVML is missing.
pub fn status() -> Option<Status> {
    let cards = Usage::of_all()?;
    let entries =
        registry::read(&[registry::names(Kind::Holder), registry::names(Kind::Waiter)].concat());
    let devices = cards.into_iter().map(|(index, usage)| {
        let holders = holders(&usage, &entries);
        let Usage { uuid, name, total, driver, free, .. } = usage;
        Gpu::new(index, (uuid, name), total, driver, free, holders)
    });
    let queue = entries.iter().filter_map(|entry| {
        let Notice::Waiting { program, need } = &entry.notice else { return None };
        Some(Waiter {
            pid: entry.pid,
            user: process::user_name(entry.uid),
            program: shorten(program),
            wants: need.portion.to_string(),
            gpus: need.count,
            waited_seconds: registry::age(&entry.name).as_secs(),
        })
    });
    Some(Status { devices: devices.collect(), queue: queue.collect() })
}

pub(crate) fn holders_of(uuid: u128) -> Vec<Holder> {
    let entries = registry::read(&registry::names(Kind::Holder));
    Usage::of(uuid).map(|usage| holders(&usage, &entries)).unwrap_or_default()
}

fn shorten(program: &str) -> String {
    vramp_base::printable(program).chars().take(32).collect()
}

/// Launchers with their jobs' processes, and then every other process. Largest first.
fn holders(usage: &Usage, entries: &[Entry]) -> Vec<Holder> {
    let mut others = usage.processes.clone();
    let mut holders = Vec::new();
    for entry in entries {
        let Notice::Holding { program, holdings } = &entry.notice else { continue };
        let Some(holding) = holdings.iter().find(|holding| Some(holding.uuid) == usage.key())
        else {
            continue;
        };
        // A launcher may speak for its own user's processes only.
        let is_own = |pid| process::identity(pid).is_some_and(|(uid, _)| uid == entry.uid);
        let processes = holding.processes.iter().filter(|&&(pid, ..)| is_own(pid));
        let beyond = processes.map(|&(pid, lent, own)| {
            others.remove(&pid).map_or(own, |seen| without_lent(seen, lent, own))
        });
        let reservation = Reservation {
            reserved_bytes: holding.reserved,
            in_use_bytes: holding.in_use,
            idle_seconds: holding.idle_seconds,
        };
        holders.push(Holder {
            pid: entry.pid,
            user: process::user_name(entry.uid),
            program: shorten(program),
            bytes: beyond.fold(holding.held, u64::saturating_add),
            launcher: Some(reservation),
        });
    }
    holders.extend(others.into_iter().map(|(pid, bytes)| {
        let known = process::identity(pid)
            .map(|(uid, program)| (process::user_name(uid), shorten(&program)));
        let (user, program) = known.unwrap_or_else(|| ("unknown".into(), "unknown".into()));
        Holder { pid, user, program, bytes, launcher: None }
    }));
    holders.sort_by_key(|holder| Reverse(holder.bytes));
    holders
}

/// NVML's figure for a process, less the pages that its launcher lent it if NVML counted those.
pub fn without_lent(seen: u64, lent: u64, own: u64) -> u64 {
    if seen >= lent.saturating_add(own) { seen - lent } else { seen }
}
