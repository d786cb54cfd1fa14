//! What each of the job's processes holds now, from measurements of various ages.

use std::collections::BTreeMap;

use vramp_trace::host::Process;

use super::{Family, Member, Pages};

/// Seconds after which a fresher measurement of a sibling says more about a worker than its own.
const STALE: f64 = 2.0;
/// The most seconds between the starts of two workers of one loader. A large process forks slowly.
const TOGETHER: u64 = 2;

impl Family {
    /// For each worker, the first of those that its parent started together with it. Another
    /// loader's workers have another dataset or another age, and say nothing about it.
    pub(super) fn loaders(&self) -> BTreeMap<u32, u32> {
        let workers = self.members.iter().filter(|(_, member)| member.is_worker());
        let mut workers: Vec<_> = workers.map(|(&pid, m)| (m.parent, m.started, pid)).collect();
        workers.sort_unstable();
        let gap = TOGETHER * procfs::ticks_per_second();
        let loaders = workers.chunk_by(|a, b| a.0 == b.0 && b.1 - a.1 <= gap);
        loaders.flat_map(|loader| loader.iter().map(|&(.., pid)| (pid, loader[0].2))).collect()
    }

    /// Each process by itself, from its own last measurement or a sibling's.
    fn latest(&self) -> BTreeMap<u32, Pages> {
        let (loaders, mut freshest) = (self.loaders(), BTreeMap::<u32, &Member>::new());
        for (pid, &loader) in loaders.iter().filter(|(pid, _)| self.members[pid].pages.is_some()) {
            let worker = &self.members[pid];
            let known = freshest.entry(loader).or_insert(worker);
            if worker.measured > known.measured {
                *known = worker;
            }
        }
        let estimate = |(&pid, member): (&u32, &Member)| {
            let is_fresher = |sibling: &&&Member| {
                member.pages.is_none() || member.measured.map(|at| at + STALE) < sibling.measured
            };
            let sibling = loaders.get(&pid).and_then(|loader| freshest.get(loader));
            let measured = sibling.filter(is_fresher).map_or(member.pages, |sibling| sibling.pages);
            // Until it is measured, a fork is taken to have copied nothing.
            let unmeasured =
                Pages { anonymous: member.forked_with.unwrap_or(0), ..Pages::default() };
            (pid, measured.unwrap_or(unmeasured).updated(member.resident.anonymous))
        };
        self.members.iter().map(estimate).collect()
    }

    /// Those, adjusted so that a page that several processes share counts once.
    fn estimates(&self) -> BTreeMap<u32, Pages> {
        let mut all = self.latest();
        // Only workers, since any other fork may have called `exec` since the last scan.
        let mut workers = BTreeMap::<u32, Vec<u32>>::new();
        for (&pid, member) in &self.members {
            if member.is_worker() && member.forked_with.is_some() {
                workers.entry(member.parent).or_default().push(pid);
            }
        }
        let mut pools = BTreeMap::new();
        for (parent, workers) in workers {
            let Some(pages) = all.get(&parent) else { continue };
            let inherited = workers.iter().map(|pid| all[pid].inherited()).max().unwrap_or(0);
            let pool = pages.with_forks(inherited);
            pools.insert(parent, pool);
            // A share that was measured while there were fewer workers is too large.
            let theirs = pool.saturating_sub(pages.least_beside(workers.len() as u64));
            let shares: u64 = workers.iter().map(|pid| all[pid].share()).sum();
            for pid in workers.into_iter().filter(|_| shares > theirs) {
                all.entry(pid)
                    .and_modify(|pages| *pages = pages.diluted(theirs as f64 / shares as f64));
            }
        }
        let mut shares = BTreeMap::<u32, u64>::new();
        for (&pid, pages) in &all {
            if let Some(origin) = self.origin(pid) {
                *shares.entry(origin).or_default() += if origin == pid { 0 } else { pages.share() };
            }
        }
        for (origin, shares) in shares {
            all.entry(origin).and_modify(|pages| {
                let pool = pools.get(&origin).unwrap_or(&pages.anonymous);
                *pages = pages.bearing(pool.saturating_sub(shares));
            });
        }
        all
    }

    pub fn processes(&self) -> Vec<Process> {
        let describe = |(pid, pages): (u32, Pages)| {
            let member = &self.members[&pid];
            let began_with = member.forked_with.filter(|_| member.is_worker()).unwrap_or(0);
            let began_with = began_with.min(pages.anonymous);
            Process {
                pid,
                parent: member.parent,
                program: vramp_base::printable(&member.program),
                worker: member.is_worker(),
                rank: member.rank,
                pss_bytes: pages.pss,
                uss_bytes: pages.uss,
                copied_bytes: began_with.saturating_sub(pages.inherited()),
                inherited_bytes: began_with.min(pages.inherited()),
                shared_bytes: member.mappings.shared,
                batch_bytes: if member.is_worker() { member.batch } else { 0 },
                // A fork has its parent's mappings, but the pinning is the parent's.
                pinned_bytes: match member.forked_with {
                    Some(_) if member.is_worker() => member.resident.locked,
                    _ => member.resident.locked.max(member.mappings.pinned),
                },
                contexts: member.contexts.clone(),
            }
        };
        self.estimates().into_iter().map(describe).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::super::{Resident, WORKER};
    use super::*;

    /// What the parent has, and each worker began with, in bytes.
    const DATASET: u64 = 6000;

    fn member(pages: Option<Pages>) -> Member {
        let resident = Resident { anonymous: DATASET, locked: 0 };
        Member { resident, pages, measured: pages.map(|_| 0.0), ..Member::default() }
    }

    /// It has copied some bytes, and when it was measured, so many processes shared the rest.
    fn worker(started_second: u64, measured: Option<(u64, u64)>) -> Member {
        let pages = measured.map(|(uss, among)| {
            let pss = uss + (DATASET - uss) / among;
            Pages { pss, uss, anonymous: DATASET, ..Pages::default() }
        });
        Member {
            started: started_second * procfs::ticks_per_second(),
            parent: 1,
            program: WORKER.into(),
            forked_with: Some(DATASET),
            ..member(pages)
        }
    }

    fn each(parent: Member, workers: impl IntoIterator<Item = Member>) -> Vec<u64> {
        let members = (1..).zip(std::iter::once(parent).chain(workers)).collect();
        let family = Family { members, ..Family::new(1) };
        family.processes().iter().map(|process| process.pss_bytes).collect()
    }

    fn held(parent: Member, workers: impl IntoIterator<Item = Member>) -> u64 {
        each(parent, workers).iter().sum()
    }

    #[test]
    fn a_parent_that_was_measured_before_it_forked_is_not_counted_twice() {
        let alone = Pages { pss: DATASET, uss: DATASET, anonymous: DATASET, ..Pages::default() };
        assert_eq!(held(member(Some(alone)), [worker(0, Some((1000, 2)))]), DATASET + 1000);
    }

    #[test]
    fn a_worker_stands_in_for_those_of_its_loader_alone() {
        let workers =
            [worker(0, Some((3000, 5))), worker(2, None), worker(4, None), worker(7, None)];
        assert_eq!(held(member(None), workers), DATASET + 3 * 3000);
    }

    #[test]
    fn the_share_of_the_first_worker_does_not_multiply_as_more_start() {
        let later = (0..7).map(|_| worker(0, None));
        let all = each(member(None), later.chain([worker(0, Some((0, 2)))]));
        assert_eq!(all.iter().sum::<u64>(), DATASET);
        assert!(all.iter().all(|bytes| bytes.abs_diff(DATASET / 9) < 9), "{all:?}");
    }

    #[test]
    fn what_a_parent_has_rewritten_or_freed_is_still_held_by_its_workers() {
        let workers = || [(); 2].map(|()| worker(0, Some((0, 2))));
        let pages = Pages { anonymous: DATASET, unshared: Some(4000), ..Pages::default() };
        assert_eq!(held(member(Some(pages)), workers()), DATASET + 4000);
        let freed =
            Member { resident: Resident { anonymous: 2000, locked: 0 }, ..member(Some(pages)) };
        assert_eq!(held(freed, workers()), DATASET);
    }
}
