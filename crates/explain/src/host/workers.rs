//! What a DataLoader's worker costs, and how many fit.

use serde::Serialize;
use vramp_trace::host::{Gauge, Kind, Process, Sample};

/// Every forked interpreter copies some of its parent's pages, whatever its dataset is.
const USUAL_COPY: u64 = 64 << 20;

/// How many batches a worker keeps ready, unless the program says otherwise.
const PREFETCH: u64 = 2;

/// Sizes are those of one worker, on average.
#[derive(Debug, PartialEq, Eq, Serialize)]
pub struct Workers {
    /// Of all ranks together.
    pub count: u64,
    /// Its USS.
    pub ram_bytes: u64,
    pub copied_bytes: u64,
    /// Whether copies of the parent's pages are most of `ram_bytes`.
    pub copy_on_read: bool,
    /// With `copy_on_read`, its cost once it has copied all that it shares. Otherwise `ram_bytes`.
    pub full_ram_bytes: u64,
    /// Its batches on their way to the parent.
    pub shared_bytes: u64,
    /// What they take once it has caught up. When shared memory runs out, it never has.
    pub full_shared_bytes: u64,
    /// Among those that have a context of known size.
    pub gpu_bytes: Option<u64>,
    /// How many fit with a tenth of the memory to spare. `None` if they take none of it.
    pub fit_in_ram: Option<u64>,
    pub fit_in_shared: Option<u64>,
}

impl Workers {
    pub(super) fn of(sample: &Sample, kind: Option<Kind>) -> Option<Self> {
        let count = sample.workers().count() as u64;
        let mean = |of: fn(&Process) -> u64| total(sample.workers().map(of)).checked_div(count);
        let (ram_bytes, copied_bytes) = (mean(|w| w.uss_bytes)?, mean(|w| w.copied_bytes)?);
        let copy_on_read = copied_bytes >= USUAL_COPY.max(ram_bytes / 2);
        let to_copy = if copy_on_read { mean(|w| w.inherited_bytes)? } else { 0 };

        let batch = sample.workers().map(|worker| worker.batch_bytes).max()?;
        // A parent maps the batch that it is using, and any that arrived out of turn.
        let passing = batch.saturating_mul(PREFETCH * count + 2);
        let others = sample.processes.iter().filter(|process| !process.worker);
        let kept = others.map(|process| process.shared_bytes).filter(|&bytes| bytes > passing);
        let not_theirs = total(kept).max(sample.shared_before_workers_bytes);
        let used = sample.shared.map_or(0, |shared| shared.used_bytes);
        let shared_bytes = used.saturating_sub(not_theirs) / count;
        let full_shared_bytes = shared_bytes.max(batch.saturating_mul(PREFETCH));

        let on_gpu = sample.workers().map(|w| total(w.contexts.iter().filter_map(|on| on.bytes)));
        let on_gpu: Vec<u64> = on_gpu.filter(|&bytes| bytes > 0).collect();

        // Shared memory is RAM too.
        let cost = ram_bytes.saturating_add(shared_bytes);
        let fit = |gauge: Option<Gauge>, now: u64, later: u64, ran_out: bool| {
            let Gauge { size_bytes, used_bytes } = gauge?;
            let rest = used_bytes.saturating_sub(now.saturating_mul(count)).saturating_add(batch);
            let fit = (size_bytes / 10 * 9).saturating_sub(rest).checked_div(later)?;
            // The last sample may be from well before the end, but this many did not fit.
            Some(if ran_out { fit.min(count - 1) } else { fit })
        };
        let ram_ran_out = matches!(kind, Some(Kind::RamKill | Kind::LikelyRamKill));
        let shared_ran_out = matches!(kind, Some(Kind::SharedKill | Kind::SharedFailure));
        Some(Workers {
            count,
            ram_bytes,
            copied_bytes,
            copy_on_read,
            full_ram_bytes: ram_bytes.saturating_add(to_copy),
            shared_bytes,
            full_shared_bytes,
            gpu_bytes: total(on_gpu.iter().copied()).checked_div(on_gpu.len() as u64),
            fit_in_ram: fit(sample.ram, cost, cost.saturating_add(to_copy), ram_ran_out),
            fit_in_shared: fit(sample.shared, shared_bytes, full_shared_bytes, shared_ran_out),
        })
    }
}

/// Files come from anywhere, so no sum may overflow.
pub(super) fn total(bytes: impl IntoIterator<Item = u64>) -> u64 {
    bytes.into_iter().fold(0, u64::saturating_add)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    fn gauge(used: u64, size: u64) -> Option<Gauge> {
        Some(Gauge { size_bytes: size * MIB, used_bytes: used * MIB })
    }

    /// Eight workers of 1000 MiB each, and 2000 MiB of other things, in 10,000 MiB.
    fn full(copied: u64, inherited: u64) -> Sample {
        let worker = Process {
            worker: true,
            uss_bytes: 1000 * MIB,
            copied_bytes: copied * MIB,
            inherited_bytes: inherited * MIB,
            ..Process::default()
        };
        Sample { ram: gauge(10_000, 10_000), processes: vec![worker; 8], ..Sample::default() }
    }

    #[test]
    fn workers_that_copy_are_counted_at_the_size_that_they_could_reach() {
        let plain = Workers::of(&full(30, 750), None).unwrap();
        assert_eq!((plain.copy_on_read, plain.fit_in_ram), (false, Some(7)));
        let copying = Workers::of(&full(900, 750), None).unwrap();
        assert_eq!((copying.copy_on_read, copying.fit_in_ram), (true, Some(4)));
    }

    #[test]
    fn as_many_as_were_killed_never_fit() {
        let early = Sample { ram: gauge(10_000, 20_000), ..full(0, 0) };
        let fit = |kind| Workers::of(&early, kind).unwrap().fit_in_ram;
        assert_eq!((fit(None), fit(Some(Kind::RamKill))), (Some(16), Some(7)));
    }

    #[test]
    fn workers_that_were_cut_short_need_room_for_whole_batches() {
        let mut sample = Sample { shared: gauge(64, 64), ..full(0, 0) };
        sample.processes[0].batch_bytes = 9 * MIB;
        sample.processes.push(Process { shared_bytes: 45 * MIB, ..Process::default() });
        let workers = Workers::of(&sample, Some(Kind::SharedFailure)).unwrap();
        assert_eq!((workers.full_shared_bytes, workers.fit_in_shared), (18 * MIB, Some(2)));
    }

    #[test]
    fn shared_memory_that_is_not_the_workers_is_not_their_cost() {
        let mut sample = full(0, 0);
        (sample.shared, sample.shared_before_workers_bytes) = (gauge(1000, 1000), 200 * MIB);
        let workers = Workers::of(&sample, None).unwrap();
        assert_eq!((workers.shared_bytes, workers.fit_in_shared), (100 * MIB, Some(7)));
        sample.processes.push(Process { shared_bytes: 1000 * MIB, ..Process::default() });
        assert_eq!(Workers::of(&sample, None).unwrap().fit_in_shared, None);
    }
}
