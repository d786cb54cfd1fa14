//! Sampling the host's memory and the job's processes. Times are seconds since the job started.

use std::time::{Duration, Instant};

use vramp_cuda::Usage;
use vramp_explain::host::strays;
use vramp_system::memory::{self, Bound, Cgroups, KillCount};
use vramp_trace::host::{Finding, Gauge, Kind, Limit, Sample};

use crate::attribution::{End, Kills, cause};
use crate::budget::{Budget, cpu_time};
use crate::contexts;
use crate::history::{FILLING, History, RECENT, is_full};
use crate::reporter::{ONE_EVENT, Reporter};
use crate::tree::ProcessTree;

type Reading = fn(&mut Sampler);

/// Each reading, with its share of a core. Together they have 0.8%.
const READINGS: [(Reading, f64); 5] = [
    (Sampler::read_shared, 0.002),
    (Sampler::read_ram, 0.001),
    (Sampler::scan, 0.002),
    (Sampler::measure, 0.002),
    (Sampler::find_contexts, 0.001),
];
/// Shared memory with less room than this can fill and be freed again between two usual readings.
const SMALL: u64 = 2 << 30;
/// The job is measured this long after it first has so many workers, so that short ones have figures.
const WARM_UP: f64 = 1.5;

pub(crate) struct Sampler {
    began: Instant,
    root: u32,
    reporter: Reporter,
    tree: ProcessTree,
    cgroups: Cgroups,
    budgets: [Budget; READINGS.len()],
    /// The thread's CPU time that has been charged, or that went on what happens only a few times.
    spent: f64,
    ram: History,
    shared: History,
    sample: Sample,
    /// The last one with all the workers. When a job fails, they are gone before it is.
    with_workers: Sample,
    /// The most workers so far, and when that number was reached, until they have been measured.
    most_workers: (usize, Option<f64>),
    /// The kernel's count, and when it last rose.
    kills: (Option<KillCount>, Option<f64>),
    /// To be reported if the job fails.
    suspicion: Option<Finding>,
    /// What the last look at the GPUs found, or `None` before the first.
    misplaced: Option<Vec<Kind>>,
}

fn gauge(bound: Bound) -> Gauge {
    Gauge { size_bytes: bound.size, used_bytes: bound.used }
}

impl Sampler {
    pub fn new(root: u32, reporter: Reporter) -> Self {
        let cgroups = Cgroups::own();
        let shared_before_workers_bytes = memory::shared().map_or(0, |bound| bound.used);
        Sampler {
            began: Instant::now(),
            root,
            reporter,
            tree: ProcessTree::new(root),
            kills: (memory::kills(&cgroups), None),
            cgroups,
            budgets: Default::default(),
            spent: cpu_time(),
            ram: History::default(),
            shared: History::default(),
            sample: Sample { shared_before_workers_bytes, ..Sample::default() },
            with_workers: Sample::default(),
            most_workers: (0, None),
            suspicion: None,
            misplaced: None,
        }
    }

    /// Which reading is due first, and when.
    fn next(&self) -> (usize, f64) {
        let is_small = self.sample.shared.is_some_and(|gauge| gauge.room() < SMALL);
        let is_tight = self.sample.ram.is_some_and(|gauge| gauge.fullness() >= FILLING);
        let periods =
            [if is_small { 0.02 } else { 0.25 }, if is_tight { 0.1 } else { 0.25 }, 0.25, 2.0, 1.0];
        let due = self.budgets.iter().zip(periods).map(|(budget, period)| budget.due(period));
        due.enumerate().min_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or_default()
    }

    pub fn pause(&self) -> Duration {
        Duration::from_secs_f64((self.next().1 - self.now()).max(0.0))
    }

    pub fn tick(&mut self) {
        let (place, _) = self.next();
        let (reading, share) = READINGS[place];
        reading(self);
        if self.most_workers.1.is_some_and(|since| self.now() > since + WARM_UP) {
            self.most_workers.1 = None;
            self.uncharged(Self::measure);
        }
        // Waking up is part of a reading's cost.
        let (before, now) = (std::mem::replace(&mut self.spent, cpu_time()), self.now());
        self.budgets[place].charge(now, self.spent - before, share);
    }

    fn uncharged(&mut self, work: Reading) {
        let before = cpu_time();
        work(self);
        self.spent += cpu_time() - before;
    }

    fn now(&self) -> f64 {
        self.began.elapsed().as_secs_f64()
    }

    fn milliseconds(&self) -> u64 {
        self.began.elapsed().as_millis() as u64
    }

    fn recent_workers(&self) -> Option<&Sample> {
        let is_recent = |old: &&Sample| self.now() - old.milliseconds as f64 / 1e3 <= RECENT;
        Some(&self.with_workers).filter(is_recent).filter(|old| old.has_workers())
    }

    fn update(&mut self, is_measured: bool) {
        let processes = self.tree.processes();
        // Once the command has ended, the last sample with it is the one that explains why.
        if processes.iter().all(|process| process.pid != self.root) {
            return;
        }
        (self.sample.milliseconds, self.sample.processes) = (self.milliseconds(), processes);
        let workers = self.sample.workers().count();
        if workers >= self.recent_workers().map_or(1, |old| old.workers().count()) {
            self.with_workers = self.sample.clone();
        }
        if workers > self.most_workers.0 {
            self.most_workers = (workers, Some(self.now()));
        }
        // The least, since a scan can miss workers that are just starting, and their batches.
        let least = self.shared.gauges().map(|gauge| gauge.used_bytes).min();
        if let (None, Some(least)) = (self.recent_workers(), least) {
            self.sample.shared_before_workers_bytes = least;
        }
        self.reporter.record(&self.sample, is_measured);
    }

    fn measure(&mut self) {
        self.scan();
        self.tree.measure();
        self.update(true);
    }

    fn report(&mut self, kind: Kind, seconds_left: Option<f64>) {
        if self.reporter.is_news(kind, self.milliseconds()) {
            let (seconds_left, sample) =
                (seconds_left.map(|it| it.ceil() as u64), self.sample.clone());
            self.reporter.report(&Finding { kind, pid: None, seconds_left, sample });
        }
    }

    fn read_shared(&mut self) {
        let Some(gauge) = memory::shared().map(gauge) else { return };
        self.sample.shared = Some(gauge);
        if self.shared.add(self.now(), gauge) {
            self.uncharged(Self::measure);
        }
        // A batch on its way is mapped by nobody, so with workers all of it may be the job's.
        let mapped = self.sample.processes.iter().map(|process| process.shared_bytes).sum();
        let has_workers = self.sample.has_workers();
        let left = self.shared.forecast(if has_workers { gauge.used_bytes } else { mapped });
        if left.is_some() || has_workers && is_full(gauge) {
            self.report(Kind::SharedRunningOut, left.filter(|_| !is_full(gauge)));
        }
    }

    fn read_ram(&mut self) {
        if self.count_kills() {
            self.scan();
        }
        let Some(bound) = memory::tightest(&self.cgroups) else { return };
        self.sample.ram = Some(gauge(bound));
        self.sample.limit = if bound.is_cgroup { Limit::Cgroup } else { Limit::Machine };
        if self.ram.add(self.now(), gauge(bound)) {
            self.uncharged(Self::measure);
        }
        let in_shared =
            self.sample.shared.filter(|_| self.sample.has_workers()).unwrap_or_default();
        if let Some(left) = self.ram.forecast(self.sample.job_bytes() + in_shared.used_bytes) {
            self.report(Kind::RamRunningOut, Some(left));
        }
    }

    /// Returns whether the count has risen.
    fn count_kills(&mut self) -> bool {
        let Some(before) = self.kills.0 else { return false };
        let risen = memory::kills(&self.cgroups).filter(|now| now.count > before.count);
        risen.map(|now| self.kills = (Some(now), Some(self.now()))).is_some()
    }

    fn scan(&mut self) {
        self.explain_ends();
        self.update(false);
    }

    /// Leaves the sample as it was, with the dead in it.
    fn explain_ends(&mut self) {
        let mut ends = self.tree.scan();
        // The launcher hears of the root's end for itself, and reliably.
        ends.retain(|&(pid, end)| pid != self.root && end != End::Orderly);
        // Of several whose ends are unknown, any could be the one that was killed.
        let unknown = ends.iter().filter(|&&(_, end)| end == End::Unknown).count();
        for (pid, end) in ends {
            self.explain((end != End::Unknown || unknown == 1).then_some(pid), end);
        }
    }

    fn explain(&mut self, pid: Option<u32>, end: End) {
        self.count_kills();
        let kills = match self.kills {
            (None, _) => Kills::NotCounted,
            (_, rose) if rose.is_none_or(|when| self.now() - when > RECENT) => Kills::None,
            (Some(KillCount { is_cgroups: true, .. }), _) => Kills::InCgroup,
            _ => Kills::OnMachine,
        };
        let (recent, ram) = (self.recent_workers(), self.ram.fullest());
        let shared_full = self.shared.filled_up() && (recent.is_some() || end == End::Sigbus);
        let Some(kind) = cause(end, kills, ram, shared_full) else { return };
        let lists_it =
            |old: &&Sample| old.processes.iter().any(|it| pid.is_none_or(|pid| it.pid == pid));
        let (milliseconds, shared) = (self.milliseconds(), self.shared.fullest());
        let sample = recent.filter(lists_it).unwrap_or(&self.sample).clone();
        let sample = Sample { milliseconds, ram, shared, ..sample };
        let pid = pid.filter(|_| kind != Kind::SharedFailure);
        let finding = Finding { kind, pid, seconds_left: None, sample };
        if matches!(end, End::Sigkill | End::Sigbus) {
            self.reporter.report(&finding);
        } else {
            // The first death is the cause, and the rest follow from it.
            self.suspicion = self.take_suspicion().or(Some(finding));
        }
    }

    fn take_suspicion(&mut self) -> Option<Finding> {
        self.suspicion.take().filter(|it| self.milliseconds() < it.sample.milliseconds + ONE_EVENT)
    }

    fn find_contexts(&mut self) {
        let ranks = self.sample.processes.iter().filter(|process| process.rank.is_some());
        if ranks.count() < 2 && !self.sample.has_workers() {
            return;
        } else if self.misplaced.is_none() {
            // The first call starts NVML.
            self.uncharged(|_| drop(Usage::of_all()));
        }
        contexts::fill_in(self.tree.processes_mut().collect());
        self.update(false);
        let has_worker = self.sample.workers().any(|worker| !worker.contexts.is_empty());
        let has_stray = !strays(&self.sample).is_empty();
        let found =
            [has_worker.then_some(Kind::WorkerContext), has_stray.then_some(Kind::StrayContext)];
        // A context is reported when it is seen again, and so has stopped growing.
        let before = self.misplaced.replace(found.into_iter().flatten().collect());
        for kind in before.into_iter().flatten().filter(|&kind| found.contains(&Some(kind))) {
            self.report(kind, None);
        }
    }

    /// Takes the command's status as a shell gives it.
    pub fn conclude(mut self, status: u8) {
        let end = End::of_shell(status);
        self.explain_ends();
        if end != End::Orderly {
            // A shell passes on its child's status, and that child is then the one to name.
            let is_alone = self.sample.processes.iter().all(|it| it.pid == self.root || it.worker);
            self.explain(is_alone.then_some(self.root), end);
            self.take_suspicion().inspect(|finding| self.reporter.report(finding));
        }
        self.reporter.finish();
    }
}
