//! What a launcher sees of a job's processes and the host's memory.
//!
//! Recordings hold these types, so the order of variants and fields is their encoding.

use serde::{Deserialize, Serialize};

/// What sets the size of the RAM that a job may use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Limit {
    #[default]
    Machine,
    Cgroup,
}

/// One kind of memory, with all its users, in the job or not. Reclaimable cache is not used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gauge {
    pub size_bytes: u64,
    pub used_bytes: u64,
}

impl Gauge {
    pub fn room(&self) -> u64 {
        self.size_bytes.saturating_sub(self.used_bytes)
    }

    /// The used part, from 0 to 1.
    pub fn fullness(&self) -> f64 {
        self.used_bytes.min(self.size_bytes) as f64 / self.size_bytes.max(1) as f64
    }
}

/// A process's hold on one GPU. Both are unknown where NVML does not list the process by its id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Context {
    /// As `nvidia-smi` numbers it.
    pub gpu: Option<u32>,
    pub bytes: Option<u64>,
}

/// Mapped files are left out of every figure, since the kernel can drop their pages.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    pub pid: u32,
    pub parent: u32,
    /// Its name, and never its arguments.
    pub program: String,
    /// Whether it is a DataLoader's worker.
    pub worker: bool,
    pub rank: Option<u32>,
    /// Its own pages, and its share of those that others map too.
    pub pss_bytes: u64,
    /// Its own pages: what its end would free.
    pub uss_bytes: u64,
    /// Of what a forked worker shared with its parent, what is now its own copy, and what is not.
    pub copied_bytes: u64,
    pub inherited_bytes: u64,
    /// What it has mapped of `/dev/shm`.
    pub shared_bytes: u64,
    /// The largest tensor that a worker has been seen to put there.
    pub batch_bytes: u64,
    pub pinned_bytes: u64,
    pub contexts: Vec<Context>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sample {
    /// Since the job started.
    pub milliseconds: u64,
    /// Of the machine and the enclosing cgroups, the one with the least room.
    pub ram: Option<Gauge>,
    pub limit: Limit,
    /// `/dev/shm`, and what was used of it when the job last had no workers.
    pub shared: Option<Gauge>,
    pub shared_before_workers_bytes: u64,
    pub processes: Vec<Process>,
}

impl Sample {
    /// What the job's processes hold together.
    pub fn job_bytes(&self) -> u64 {
        self.processes.iter().fold(0, |sum, process| sum.saturating_add(process.pss_bytes))
    }

    pub fn workers(&self) -> impl Iterator<Item = &Process> {
        self.processes.iter().filter(|process| process.worker)
    }

    pub fn has_workers(&self) -> bool {
        self.workers().next().is_some()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    WorkerContext,
    /// A rank has a context on another rank's GPU.
    StrayContext,
    RamRunningOut,
    SharedRunningOut,
    /// The kernel counted a kill for lack of memory.
    RamKill,
    /// A SIGKILL with RAM nearly full, where the kernel keeps no count.
    LikelyRamKill,
    /// A SIGBUS with shared memory full.
    SharedKill,
    /// The job failed with shared memory full, and no SIGBUS was seen.
    SharedFailure,
}

impl Kind {
    pub fn is_warning(self) -> bool {
        use Kind::*;
        matches!(self, WorkerContext | StrayContext | RamRunningOut | SharedRunningOut)
    }
}

/// A warning or a death, with the figures behind it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub kind: Kind,
    /// The process that died, where that is known.
    pub pid: Option<u32>,
    /// Until the memory runs out, at its recent rate.
    pub seconds_left: Option<u64>,
    pub sample: Sample,
}

/// What a reader keeps of a launcher's recording.
#[derive(Debug, Default)]
pub struct Watched {
    /// The last of the samples in which the job held the most.
    pub peak: Option<Sample>,
    /// The same, among those with workers.
    pub peak_with_workers: Option<Sample>,
    /// The first few, and the last.
    pub findings: Vec<Finding>,
}
