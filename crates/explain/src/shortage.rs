//! A running job's view of its card, and the message of its out-of-memory error.

use std::fmt;

use vramp_base::Size;

use crate::advice;
use crate::failure::{Figures, Kind, Sign};
use crate::ledger::{Ledger, Part};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Relation {
    /// Started by this process.
    Worker,
    /// Started by the same launcher, with a rank.
    Rank(u32),
    Parent,
    Stranger,
}

/// Another process with memory on the card.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Neighbour {
    pub pid: u32,
    pub bytes: u64,
    /// Its user and program, unless it is in another container.
    pub identity: Option<(String, String)>,
    pub relation: Relation,
}

/// The host memory that could stand in for the card's, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HostMemory {
    /// The job has no `--spill`, and the host could spare this much.
    Unused { room: u64 },
    /// The job's `--spill`, how much of that it holds, and what the host could spare beyond.
    Spilling { size: u64, held: u64, room: u64 },
}

impl Default for HostMemory {
    fn default() -> Self {
        HostMemory::Unused { room: 0 }
    }
}

/// One GPU at one moment. All figures are bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Card {
    pub gpu: u16,
    /// As CUDA reports it, which leaves out `driver`.
    pub capacity: u64,
    pub driver: u64,
    pub free: u64,
    pub cap: Option<u64>,
    /// What the pool holds, in three parts.
    pub tensors: u64,
    pub idle: u64,
    pub partly_used: u64,
    /// What PyTorch's allocator holds for private pools, and how much of that tensors use.
    pub private_held: u64,
    pub private_tensors: u64,
    /// The job's reservation that no pool has.
    pub reserved_idle: u64,
    /// The job's `--limit`, and how much of it is left.
    pub limit: Option<(u64, u64)>,
    pub spill: HostMemory,
    /// All that this process has, if NVML can say.
    pub process: Option<u64>,
    pub neighbours: Vec<Neighbour>,
}

impl Card {
    pub fn held(&self) -> u64 {
        self.tensors + self.idle + self.partly_used + self.private_held
    }

    pub fn ledger(&self) -> Ledger {
        let mut ledger = Ledger::new(self.capacity + self.driver);
        ledger.add(Part::Tensors, "live tensors", self.tensors);
        ledger.add(Part::PrivatePools, "private pools (CUDA graphs, MemPool)", self.private_held);
        ledger.add(Part::PartlyUsed, "the rest of partly used pages", self.partly_used);
        ledger.add(Part::Idle, "idle pages, which any request can use", self.idle);
        ledger.add(Part::Reserved, "reserved for this job, and idle", self.reserved_idle);
        ledger.add(Part::Free, "free", self.free);
        ledger.add(Part::Driver, "the driver", self.driver);
        let context = self.process.map_or(0, |process| process.saturating_sub(self.held()));
        ledger.add(Part::Context, "this process's context and libraries", context);
        for neighbour in &self.neighbours {
            ledger.add(Part::Process, neighbour.to_string(), neighbour.bytes);
        }
        ledger.close(match self.process {
            Some(_) => "unattributed",
            None => "this process's context, and processes that NVML does not show",
        })
    }
}

impl fmt::Display for Neighbour {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "process {}", self.pid)?;
        match &self.identity {
            Some((user, program)) => write!(f, " ({user}, {program})")?,
            None => write!(f, " (owner unknown)")?,
        }
        match self.relation {
            Relation::Worker => write!(f, ", a worker of this process"),
            Relation::Rank(rank) => write!(f, ", rank {rank} of this job"),
            Relation::Parent => write!(f, ", which started this process"),
            Relation::Stranger => Ok(()),
        }
    }
}

/// A request that failed.
pub struct Shortage {
    pub requested: u64,
    pub card: Card,
}

impl Shortage {
    fn figures(&self) -> Figures {
        let card = &self.card;
        let allocated = card.tensors + card.private_tensors;
        Figures {
            requested: Some(self.requested),
            capacity: Some(card.capacity),
            free: Some(card.free),
            allocated: Some(allocated),
            reserved_unallocated: Some(card.held().saturating_sub(allocated)),
            process_total: card.process,
            allowed: card.cap,
            processes: card.neighbours.iter().map(|neighbour| neighbour.bytes).collect(),
            under_vramp: true,
            ..Figures::default()
        }
    }

    /// What `--spill` could do about a request that falls `short`.
    fn spill_advice(&self, short: u64) -> Option<String> {
        const GIB: u64 = 1 << 30;
        match self.card.spill {
            // The rest of the step needs more. Beyond the job's own size, it would only crawl.
            HostMemory::Unused { room } if short.max(self.requested) <= self.card.held() => {
                let size = (2 * short.max(self.requested)).max(self.card.held() / 2);
                let gib = size.div_ceil(GIB).min(room / GIB);
                (gib * GIB >= short.max(self.requested)).then(|| {
                    format!(
                        "To run it as it is, though more slowly, let it borrow host memory: `vramp \
                         run --spill {gib}G`."
                    )
                })
            }
            HostMemory::Unused { .. } => None,
            HostMemory::Spilling { size, held, room } => {
                let advice = match size.saturating_sub(held) {
                    left if left >= self.requested && room >= self.requested => {
                        "CUDA graphs, MemPool and cuDNN's autotuning can't use host memory"
                    }
                    _ if room >= self.requested => "Raise --spill, or use `--spill auto`",
                    _ => "The host has no more to spare, so the job needs more RAM",
                };
                Some(format!("--spill holds {} of its {}. {advice}.", Size(held), Size(size)))
            }
        }
    }

    /// PyTorch's own sentences, which batch-size finders and log parsers look for.
    fn open(&self, f: &mut fmt::Formatter<'_>, figures: &Figures) -> fmt::Result {
        let card = &self.card;
        write!(f, "CUDA out of memory. Tried to allocate {}. ", Size(self.requested))?;
        write!(f, "GPU {} has a total capacity of {} ", card.gpu, Size(card.capacity))?;
        write!(f, "of which {} is free. ", Size(card.free))?;
        for Neighbour { pid, bytes, .. } in &card.neighbours {
            write!(f, "Process {pid} has {} memory in use. ", Size(*bytes))?;
        }
        if let Some(bytes) = card.process.map(Size) {
            write!(f, "Including non-PyTorch memory, this process has {bytes} memory in use. ")?;
        }
        if let Some(cap) = card.cap {
            write!(f, "{} allowed; ", Size(cap))?;
        }
        write!(
            f,
            "Of the allocated memory {} is allocated by PyTorch, and {} is reserved by PyTorch \
             but unallocated.",
            Size(card.tensors + card.private_tensors),
            Size(figures.unallocated()),
        )
    }
}

impl fmt::Display for Shortage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (card, figures) = (&self.card, self.figures());
        self.open(f, &figures)?;
        writeln!(f, "\n\nvramp's ledger for GPU {}:\n{}\n", card.gpu, card.ledger())?;
        let (summary, advice) = match card.limit {
            Some((limit, left)) if left < card.free && self.requested <= card.capacity => (
                format!(
                    "The job has reached its --limit of {}, which counts contexts too.",
                    Size(limit)
                ),
                vec!["Raise the limit, or make each step smaller.".to_owned()],
            ),
            _ => advice::give(
                Sign::Allocator,
                Kind::CudaOom,
                figures.cause(Sign::Allocator),
                &figures,
            ),
        };
        write!(f, "{summary}")?;
        let room =
            card.free.min(card.limit.map_or(u64::MAX, |(_, left)| left)) + card.reserved_idle;
        let room = room.min(card.cap.map_or(u64::MAX, |cap| cap.saturating_sub(card.held())));
        let short = self.requested.saturating_sub(card.idle + room);
        if short > 0 {
            write!(
                f,
                " The job needs at least {} more. The step stopped partway, so the rest of it may \
                 need more still.",
                Size(short),
            )?;
        }
        advice
            .into_iter()
            .chain(self.spill_advice(short))
            .try_for_each(|line| write!(f, "\n- {line}"))
    }
}
