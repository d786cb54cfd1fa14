//! A diagnosis in words.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::fmt::{self, Write};

use vramp_base::{Size, printable};
use vramp_trace::host::{Gauge, Kind, Limit, Process};

use super::Diagnosis;
use super::contexts::strays;
use super::workers::{Workers, total};

const LISTED: usize = 6;
/// Less than this is not worth a mention.
const NOTABLE: u64 = 1 << 20;

fn plural(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn duration(seconds: u64) -> String {
    match seconds {
        ..120 => plural(seconds.max(1), "second"),
        120..7200 => plural(seconds / 60, "minute"),
        _ => plural(seconds / 3600, "hour"),
    }
}

fn name(process: &Process) -> String {
    let rank = process.rank.map(|rank| format!(", rank {rank}")).unwrap_or_default();
    if process.worker {
        format!("DataLoader worker {}", process.pid)
    } else {
        format!("process {} ({}{rank})", process.pid, printable(&process.program))
    }
}

fn usage(gauge: Option<Gauge>) -> String {
    let Gauge { size_bytes, used_bytes } = gauge.unwrap_or_default();
    format!("{} of {}", Size(used_bytes), Size(size_bytes))
}

impl Diagnosis {
    fn is_about_shared(&self) -> bool {
        matches!(self.kind, Some(Kind::SharedRunningOut | Kind::SharedKill | Kind::SharedFailure))
    }

    fn is_about_contexts(&self) -> bool {
        matches!(self.kind, Some(Kind::WorkerContext | Kind::StrayContext))
    }

    /// Whether the tightest limit that the launcher could see was too far off to be the cause.
    fn limit_is_unseen(&self) -> bool {
        let is_far = |ram: Gauge| self.sample.limit == Limit::Machine && ram.fullness() < 0.75;
        self.kind == Some(Kind::RamKill) && self.sample.ram.is_none_or(is_far)
    }

    pub(crate) fn title(&self) -> String {
        let what = match self.kind {
            None => "host memory at its peak",
            Some(kind) if kind.is_warning() => "a warning",
            Some(_) => "out of host memory",
        };
        format!("{}: {what}, after {}", self.file, duration(self.sample.milliseconds / 1000))
    }

    fn ram(&self) -> String {
        let whose = match self.sample.limit {
            Limit::Machine => "on the machine",
            Limit::Cgroup => "under the cgroup's limit",
        };
        format!("{} in use {whose}", usage(self.sample.ram))
    }

    pub(super) fn summarise(&self) -> String {
        let sample = &self.sample;
        let dead = sample.processes.iter().find(|process| Some(process.pid) == self.pid);
        let dead = dead.map_or("one of the job's processes".into(), name);
        let (ram, shared) = (self.ram(), usage(sample.shared));
        let course = self.seconds_left.map_or("is full".into(), |seconds| {
            format!("is on course to run out in about {}", duration(seconds))
        });
        let Some(kind) = self.kind else {
            let ram = sample.ram.map(|_| format!(", with {ram}")).unwrap_or_default();
            return format!("The job's host memory peaked at {}{ram}.", Size(sample.job_bytes()));
        };
        match kind {
            Kind::WorkerContext => self.summarise_workers_contexts(),
            Kind::StrayContext => {
                let strays = strays(sample);
                let gpus: BTreeSet<u32> = strays.iter().filter_map(|(_, on)| on.gpu).collect();
                let gpus: Vec<String> = gpus.iter().map(u32::to_string).collect();
                let bytes = Size(total(strays.iter().filter_map(|(_, on)| on.bytes)));
                format!("Ranks hold {bytes} on GPU {}, which is another rank's.", gpus.join(", "))
            }
            Kind::RamRunningOut => format!("Host memory (RAM) {course}: {ram}."),
            Kind::SharedRunningOut => {
                format!("Shared memory (/dev/shm) {course}: {shared} in use.")
            }
            Kind::RamKill if self.limit_is_unseen() => format!(
                "Host memory (RAM) ran out, and the kernel killed {dead}. The limit is one that \
                 vramp can't see, or was reached between two samples."
            ),
            Kind::RamKill => format!(
                "Host memory (RAM) ran out, and the kernel killed {dead}. The last reading was \
                 {ram}."
            ),
            Kind::LikelyRamKill => {
                format!("Host memory (RAM) probably ran out: {dead} got SIGKILL with {ram}.")
            }
            Kind::SharedKill => format!(
                "Shared memory (/dev/shm) ran out, and {dead} died of SIGBUS. The last reading \
                 was {shared} in use."
            ),
            Kind::SharedFailure => format!(
                "Shared memory (/dev/shm) probably ran out: the job failed with {shared} in use."
            ),
        }
    }

    fn summarise_workers_contexts(&self) -> String {
        let all = self.sample.workers().count() as u64;
        let holding = self.sample.workers().filter(|worker| !worker.contexts.is_empty()).count();
        let each = self.workers.as_ref().and_then(|workers| workers.gpu_bytes);
        format!(
            "{holding} of {} {} a GPU context{}, which PyTorch's own figures leave out.",
            plural(all, "DataLoader worker"),
            if holding == 1 { "holds" } else { "hold" },
            each.map(|bytes| format!(" of {}", Size(bytes))).unwrap_or_default(),
        )
    }

    /// Who holds the memory in question, largest first: a size, and a printable name.
    pub(crate) fn rows(&self) -> Vec<(String, String)> {
        let mut rows = match self.kind {
            Some(Kind::WorkerContext) => Vec::new(),
            Some(Kind::StrayContext) => {
                let strays = strays(&self.sample).into_iter();
                strays.map(|(process, on)| (on.bytes.unwrap_or(0), name(process))).collect()
            }
            _ if self.is_about_shared() => self.holders_of_shared(),
            _ => self.holders_of_ram(),
        };
        rows.sort_by_key(|&(bytes, _)| Reverse(bytes));
        if rows.len() > LISTED + 1 {
            let rest = rows.split_off(LISTED);
            rows.push((total(rest.iter().map(|row| row.0)), format!("{} more", rest.len())));
        }
        rows.retain(|&(bytes, _)| bytes >= NOTABLE);
        rows.into_iter().map(|(bytes, who)| (Size(bytes).to_string(), who)).collect()
    }

    fn others(&self) -> impl Iterator<Item = &Process> {
        self.sample.processes.iter().filter(|process| !process.worker)
    }

    fn holders_of_ram(&self) -> Vec<(u64, String)> {
        let row = |process: &Process| match process.pinned_bytes {
            ..NOTABLE => (process.pss_bytes, name(process)),
            pinned => (process.pss_bytes, format!("{}, {} pinned", name(process), Size(pinned))),
        };
        let mut rows: Vec<_> = self.others().map(row).collect();
        if let Some(workers) = &self.workers {
            let bytes = total(self.sample.workers().map(|worker| worker.pss_bytes));
            rows.push((bytes, plural(workers.count, "DataLoader worker")));
        }
        let used = self.sample.ram.map_or(0, |ram| ram.used_bytes);
        let rest = used.saturating_sub(self.sample.job_bytes());
        rows.push((rest, "other programs, unmapped shared memory and the kernel".into()));
        rows
    }

    fn holders_of_shared(&self) -> Vec<(u64, String)> {
        // Processes that map the same memory are listed as far as it goes.
        let mut left = self.sample.shared.map_or(0, |shared| shared.used_bytes);
        let mut take = |bytes: u64| {
            let taken = bytes.min(left);
            left -= taken;
            taken
        };
        let mut rows = Vec::new();
        if let Some(Workers { count, shared_bytes, .. }) = self.workers {
            let who = format!("batches from {}", plural(count, "DataLoader worker"));
            rows.push((take(shared_bytes.saturating_mul(count)), who));
        }
        rows.extend(self.others().map(|process| (take(process.shared_bytes), name(process))));
        rows.push((left, "files, batches in transit and other programs".into()));
        rows
    }

    pub(super) fn advise(&self) -> Vec<String> {
        let mut advice: Vec<String> = self.cost().into_iter().collect();
        let mut say = |applies: bool, line: &str| advice.extend(applies.then(|| line.into()));
        let is_trouble = self.kind.is_some();
        let is_about_ram = !self.is_about_contexts() && !self.is_about_shared();
        let job = self.sample.job_bytes();
        say(
            self.kind == Some(Kind::WorkerContext),
            "Keep the dataset and collate_fn on the CPU, and move each batch in the training \
             loop. Pass map_location=\"cpu\" to any torch.load in a worker.",
        );
        say(
            self.kind == Some(Kind::StrayContext),
            "Call torch.cuda.set_device(local_rank) before anything else uses CUDA, and pass \
             map_location to torch.load.",
        );
        say(
            is_about_ram && self.workers.as_ref().is_some_and(|workers| workers.copy_on_read),
            "This is copy-on-read: reading a Python object writes its reference count, so a \
             forked worker copies its page. Keep the dataset in NumPy arrays, tensors or Arrow, \
             and not in lists or dicts.",
        );
        say(
            is_trouble && is_about_ram && total(self.others().map(|p| p.pinned_bytes)) > job / 4,
            "Much of it is pinned: lower prefetch_factor, or pass pin_memory=False.",
        );
        say(
            is_trouble && is_about_ram && self.sample.limit == Limit::Cgroup,
            "The limit is set by docker --memory, Slurm's --mem, or a pod's limits.memory.",
        );
        let shared = self.sample.shared.unwrap_or_default();
        let mapped = self.others().map(|process| process.shared_bytes).max().unwrap_or(0);
        let in_batches =
            self.workers.as_ref().map_or(0, |w| w.shared_bytes.saturating_mul(w.count));
        say(
            self.is_about_shared() && mapped > shared.used_bytes / 2 && in_batches < mapped,
            "One process maps most of it. A batch stays in shared memory while any part of it is \
             kept, so clone() what you keep.",
        );
        say(
            self.is_about_shared(),
            "Lower prefetch_factor or the batch size, or enlarge /dev/shm: docker --shm-size, or \
             an emptyDir with medium Memory in a pod.",
        );
        advice
    }

    /// What a worker costs in the memory in question, and how many would fit.
    fn cost(&self) -> Option<String> {
        let workers = self.workers.as_ref().filter(|_| !self.is_about_contexts())?;
        let mut text = String::from("A worker costs ");
        let fit = if self.is_about_shared() {
            let _ = write!(text, "at least {} of shared memory", Size(workers.full_shared_bytes));
            workers.fit_in_shared
        } else {
            let _ = write!(text, "{} of RAM", Size(workers.ram_bytes));
            if workers.shared_bytes >= NOTABLE {
                let _ = write!(text, " and {} of shared memory", Size(workers.shared_bytes));
            }
            if workers.copy_on_read {
                let (copied, full) = (Size(workers.copied_bytes), Size(workers.full_ram_bytes));
                let _ = write!(
                    text,
                    ". It has copied {copied} from its parent, and could reach {full}"
                );
            }
            workers.fit_in_ram.filter(|_| !self.limit_is_unseen())
        };
        let parents: BTreeSet<u32> = self.sample.workers().map(|worker| worker.parent).collect();
        let _ = match (fit, parents.len() as u64) {
            (None, _) => write!(text, "."),
            (Some(0), _) => write!(text, ". At that size, none would fit beside the rest."),
            (Some(fit), ..=1) => write!(text, ". At that size, {fit} would fit."),
            (Some(fit), parents) => write!(
                text,
                ". At that size, {fit} would fit: {} for each of the {parents} processes \
                 that load data.",
                fit / parents
            ),
        };
        Some(text)
    }
}

/// As the launcher prints it.
impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lead = if self.is_death() { "" } else { "warning: " };
        write!(f, "{lead}{}", self.summary)?;
        self.rows().iter().try_for_each(|(size, who)| write!(f, "\n{size:>13}  {who}"))?;
        self.advice.iter().try_for_each(|line| write!(f, "\n  - {line}"))
    }
}
