//! What the watcher knows, and the chores that keep it current.

use std::time::{Duration, Instant};

use vramp_cuda::Usage;
use vramp_explain::host::strays;
use vramp_trace::host::{Finding, Gauge, Kind, Limit, Sample};

use super::blame::{self, End, Evidence, Kills, RECENT, Readings, Verdict};
use super::family::Family;
use super::trend::{Point, Trend};
use super::voice::{ONE_EVENT, Voice};
use super::{Chore, contexts, cpu_time};
use vramp_system::memory::{self as host, Cgroups, KillCount};

/// As a memory first gets this full, the job is measured in one round, whatever the pace. After a
/// death it would be too late.
const MARKS: [f64; 6] = [0.6, 0.78, 0.84, 0.89, 0.93, 0.97];
/// The CPU time after which a round starts on no further process, and on no further sibling of a
/// worker that it has measured.
const ROUND: Duration = Duration::from_millis(200);
const ROUND_FOR_SIBLINGS: Duration = Duration::from_millis(20);
/// Seconds from the first worker to the first such round, so that a short job has figures too.
const SETTLING: f64 = 1.5;
/// Shared memory with less room than this can fill and be freed again between two usual readings.
const SMALL: u64 = 2 << 30;

/// RAM, or shared memory.
#[derive(Default)]
struct Memory {
    readings: Readings,
    trend: Trend,
    /// How many of `MARKS` it has passed.
    marks: usize,
}

impl Memory {
    /// Returns whether this reading passes a new mark.
    fn add(&mut self, seconds: f64, gauge: Gauge) -> bool {
        self.readings.add(seconds, gauge);
        let before = self.marks;
        self.marks = before.max(MARKS.partition_point(|&mark| mark <= gauge.fullness()));
        self.marks > before
    }
}

pub(super) struct Observer {
    began: Instant,
    root: u32,
    voice: Voice,
    family: Family,
    cgroups: Cgroups,
    ram: Memory,
    shared: Memory,
    /// As of the last chore that could change it.
    sample: Sample,
    /// The last one with workers. When a job fails, they are gone before it is.
    with_workers: Option<Sample>,
    /// When the first round is due, and when the last one was, in seconds.
    first_round: Option<f64>,
    last_round: f64,
    kills: Option<KillCount>,
    /// When that count last rose, in seconds.
    killed: Option<f64>,
    /// To be said if the job fails.
    suspicion: Option<Finding>,
    /// `None` until it has been tried.
    has_nvml: Option<bool>,
    /// What the last look at the GPUs found. A context is reported once it has stopped growing.
    misplaced: Vec<Kind>,
    /// Time spent on what happens only a few times in a job. It does not slow any chore down.
    exempt: Duration,
}

impl Observer {
    pub fn new(root: u32, began: Instant, voice: Voice) -> Self {
        let cgroups = Cgroups::own();
        let shared_before_workers_bytes = host::shared().map_or(0, |bound| bound.used);
        Observer {
            began,
            root,
            voice,
            family: Family::new(root),
            kills: host::kills(&cgroups),
            cgroups,
            ram: Memory::default(),
            shared: Memory::default(),
            sample: Sample { shared_before_workers_bytes, ..Sample::default() },
            with_workers: None,
            first_round: None,
            last_round: f64::NEG_INFINITY,
            killed: None,
            suspicion: None,
            has_nvml: None,
            misplaced: Vec::new(),
            exempt: Duration::ZERO,
        }
    }

    /// How often a chore is wanted, if at all.
    pub fn period(&self, chore: Chore) -> Option<Duration> {
        let is_small = self.sample.shared.is_some_and(|gauge| gauge.room() < SMALL);
        let is_tight = self.sample.ram.is_some_and(|gauge| gauge.fullness() >= MARKS[1]);
        let could_be_misplaced = self.family.has_workers() || self.family.has_ranks();
        Some(Duration::from_millis(match chore {
            Chore::Shared if is_small => 20,
            Chore::Ram if is_tight => 100,
            Chore::Shared | Chore::Ram | Chore::Scan => 250,
            Chore::Measure => 500,
            Chore::Contexts if could_be_misplaced && self.has_nvml != Some(false) => 1000,
            Chore::Contexts => return None,
        }))
    }

    pub fn perform(&mut self, chore: Chore) {
        match chore {
            Chore::Shared => self.read_shared(),
            Chore::Ram => self.read_ram(),
            Chore::Scan => self.scan(),
            Chore::Measure => {
                if let Some(&pid) = self.family.stalest().first() {
                    self.measure(pid);
                    self.update();
                }
            }
            Chore::Contexts => self.find_contexts(),
        }
        if self.family.has_workers() {
            let now = self.seconds();
            let first_round = self.first_round.get_or_insert(now + SETTLING);
            if now >= *first_round {
                *first_round = f64::INFINITY;
                self.measure_round();
            }
        }
        self.voice.record(&self.sample);
    }

    pub fn take_exempt(&mut self) -> Duration {
        std::mem::take(&mut self.exempt)
    }

    fn exempted(&mut self, work: impl FnOnce(&mut Self)) {
        let (before, exempt) = (cpu_time(self.began), self.exempt);
        work(self);
        self.exempt = exempt + cpu_time(self.began).saturating_sub(before);
    }

    fn seconds(&self) -> f64 {
        self.began.elapsed().as_secs_f64()
    }

    fn milliseconds(&self) -> u64 {
        self.began.elapsed().as_millis() as u64
    }

    fn update(&mut self) {
        self.sample.milliseconds = self.milliseconds();
        self.sample.processes = self.family.processes();
        // Workers leave one by one, so the fullest recent picture is the one to keep.
        let count = |sample: &Sample| sample.workers().count();
        if count(&self.sample) >= self.recent_workers().map_or(1, count) {
            self.with_workers = Some(self.sample.clone());
        }
    }

    fn recent_workers(&self) -> Option<&Sample> {
        self.with_workers.as_ref().filter(|old| self.is_recent(old.milliseconds as f64 / 1e3))
    }

    fn is_recent(&self, seconds: f64) -> bool {
        self.seconds() - seconds <= RECENT
    }

    fn measure(&mut self, pid: u32) {
        // What a victim shared becomes the survivors' own, and would be counted twice.
        if !self.killed.is_some_and(|when| self.is_recent(when)) {
            self.family.measure(pid, self.seconds());
        }
    }

    fn measure_round(&mut self) {
        self.exempted(|this| {
            this.scan();
            let (began, first) = (cpu_time(this.began), this.family.representatives());
            let mut siblings = this.family.stalest();
            siblings.retain(|pid| !first.contains(pid));
            for (pids, most) in [(first, ROUND), (siblings, ROUND_FOR_SIBLINGS)] {
                for pid in pids {
                    if cpu_time(this.began) < began + most {
                        this.measure(pid);
                    }
                }
            }
            this.update();
            this.last_round = this.seconds();
        });
    }

    fn warn(&mut self, kind: Kind, seconds_left: Option<f64>) {
        if self.voice.would_say(kind, self.milliseconds()) {
            // A fast end has just had a round, and another could make the warning late.
            if self.seconds() > self.last_round + SETTLING {
                self.measure_round();
            }
            let seconds_left = seconds_left.map(|seconds| seconds.ceil() as u64);
            self.voice.say(&Finding { kind, pid: None, seconds_left, sample: self.sample.clone() });
        }
    }

    fn point(&self, gauge: Gauge) -> Point {
        let has_workers = self.family.has_workers();
        Point { seconds: self.seconds(), gauge, has_workers, ..Point::default() }
    }

    fn read_shared(&mut self) {
        let Some(bound) = host::shared() else { return };
        let gauge = Gauge { size_bytes: bound.size, used_bytes: bound.used };
        self.sample.shared = Some(gauge);
        if self.shared.add(self.seconds(), gauge) {
            self.measure_round();
        }
        let mut point = self.point(gauge);
        // A batch on its way is mapped by nobody, so with workers all of it may be the job's.
        let mapped = self.sample.processes.iter().map(|process| process.shared_bytes).sum();
        point.job = if point.has_workers { gauge.used_bytes } else { mapped };
        match self.shared.trend.add(point) {
            _ if point.has_workers && blame::is_full(gauge) => {
                self.warn(Kind::SharedRunningOut, None)
            }
            Some(seconds) => self.warn(Kind::SharedRunningOut, Some(seconds)),
            None => {}
        }
    }

    fn read_ram(&mut self) {
        if self.count_kills() {
            self.scan();
        }
        let Some(bound) = host::tightest(&self.cgroups) else { return };
        let gauge = Gauge { size_bytes: bound.size, used_bytes: bound.used };
        self.sample.ram = Some(gauge);
        let is_new_mark = self.ram.add(self.seconds(), gauge);
        self.sample.limit = if bound.is_cgroup { Limit::Cgroup } else { Limit::Machine };
        if is_new_mark {
            self.measure_round();
        }
        let in_shared = self.sample.shared.map_or(0, |shared| shared.used_bytes);
        let point = Point {
            job: self.sample.job_bytes() + if self.family.has_workers() { in_shared } else { 0 },
            copied: self.sample.workers().map(|worker| worker.copied_bytes).sum(),
            inherited: self.sample.workers().map(|worker| worker.inherited_bytes).sum(),
            ..self.point(gauge)
        };
        if let Some(seconds) = self.ram.trend.add(point) {
            self.warn(Kind::RamRunningOut, Some(seconds));
        }
    }

    /// Returns whether the count has risen.
    fn count_kills(&mut self) -> bool {
        let Some(now) = self.kills.and_then(|_| host::kills(&self.cgroups)) else { return false };
        let has_risen = self.kills.replace(now).is_some_and(|before| now.count > before.count);
        if has_risen {
            self.killed = Some(self.seconds());
        }
        has_risen
    }

    fn scan(&mut self) {
        // Old figures of the dead, beside new ones of the living, could pass for a peak.
        if self.judge_ends() {
            self.update();
        }
    }

    /// Returns whether any process has ended. If so, the sample still lists it.
    fn judge_ends(&mut self) -> bool {
        let mut ends = self.family.scan();
        let has_ends = !ends.is_empty();
        self.update();
        // The least, since a scan can miss workers that are just starting, and their batches.
        if self.recent_workers().is_none()
            && let Some(used) = self.shared.readings.least_used()
        {
            self.sample.shared_before_workers_bytes = used;
        }
        // The launcher hears of the root's end for itself, and reliably.
        ends.retain(|&(pid, end)| pid != self.root && end != End::Orderly);
        // Of several whose ends are unknown, any could be the one that was killed.
        let unknown = ends.iter().filter(|&&(_, end)| end == End::Unknown).count();
        for (pid, end) in ends {
            self.judge((end != End::Unknown || unknown == 1).then_some(pid), end);
        }
        self.family.bury();
        has_ends
    }

    fn judge(&mut self, pid: Option<u32>, end: End) {
        self.count_kills();
        let kills = match self.kills {
            None => Kills::NotCounted,
            Some(_) if !self.killed.is_some_and(|when| self.is_recent(when)) => Kills::None,
            Some(KillCount { is_cgroups: true, .. }) => Kills::InCgroup,
            Some(_) => Kills::OnMachine,
        };
        let recent = self.recent_workers();
        let evidence = Evidence {
            kills,
            ram: self.ram.readings.fullest(),
            shared_filled_up: self.shared.readings.filled_up(self.seconds()),
            has_workers: recent.is_some(),
        };
        let finding = |kind| {
            let lists_it =
                |old: &&Sample| pid.is_none_or(|pid| old.processes.iter().any(|p| p.pid == pid));
            let sample = Sample {
                milliseconds: self.milliseconds(),
                ram: evidence.ram,
                shared: self.shared.readings.fullest(),
                ..recent.filter(lists_it).unwrap_or(&self.sample).clone()
            };
            let pid = pid.filter(|_| kind != Kind::SharedFailure);
            Finding { kind, pid, seconds_left: None, sample }
        };
        match blame::judge(end, &evidence) {
            Verdict::Innocent => {}
            Verdict::Guilty(kind) => {
                let finding = finding(kind);
                self.voice.say(&finding);
            }
            // The first death is the cause, and the rest follow from it.
            Verdict::Suspect(_) if self.fresh_suspicion().is_some() => {}
            Verdict::Suspect(kind) => self.suspicion = Some(finding(kind)),
        }
    }

    fn fresh_suspicion(&self) -> Option<&Finding> {
        let age =
            |of: &Finding| Duration::from_millis(self.milliseconds() - of.sample.milliseconds);
        self.suspicion.as_ref().filter(|finding| age(finding) < ONE_EVENT)
    }

    fn find_contexts(&mut self) {
        if self.has_nvml.is_none() {
            self.exempted(|this| this.has_nvml = Some(Usage::of_all().is_some()));
        }
        let Some(found) = contexts::find(&self.family.pids()) else { return };
        self.family.set_contexts(found);
        self.update();
        let has_worker = self.sample.workers().any(|worker| !worker.contexts.is_empty());
        let now = [
            has_worker.then_some(Kind::WorkerContext),
            (!strays(&self.sample).is_empty()).then_some(Kind::StrayContext),
        ];
        let before = std::mem::replace(&mut self.misplaced, now.into_iter().flatten().collect());
        for kind in now.into_iter().flatten().filter(|kind| before.contains(kind)) {
            let sample = self.sample.clone();
            self.voice.say(&Finding { kind, pid: None, seconds_left: None, sample });
        }
    }

    /// Takes the command's status as a shell gives it.
    pub fn conclude(mut self, status: u8) {
        let end = End::of_shell(status);
        self.judge_ends();
        if end != End::Orderly {
            // A shell passes on its child's status, and that child is then the one to name.
            let is_alone = self.sample.processes.iter().all(|p| p.pid == self.root || p.worker);
            self.judge(is_alone.then_some(self.root), end);
            if let Some(finding) = self.fresh_suspicion().cloned() {
                self.voice.say(&finding);
            }
        }
        self.voice.finish();
    }
}
