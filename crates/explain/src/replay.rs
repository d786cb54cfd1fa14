//! Running a trace through the real pool, on the simulated device.

use std::fmt;
use std::time::Duration;

use serde::Serialize;
use vramp_base::Size;
use vramp_pool::sim::{Call, SimDevice};
use vramp_pool::{Measure, PAGE, Pool, Stream};
use vramp_trace::{Event, History, Trace};

/// A trace has no times. Events this far apart never earn the slack that rapid churn does.
const BETWEEN_EVENTS: Duration = Duration::from_secs(10);

/// A launch queue holds about a thousand kernels, so even within a step the host gets no further
/// ahead of the GPU than this many allocations.
const MOST_QUEUED: usize = 4096;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Replay {
    /// Always true when no capacity was given.
    pub fits: bool,
    pub capacity_bytes: Option<u64>,
    pub peak_live_bytes: u64,
    /// Within the capacity if the job fits it, and otherwise on a card with room to spare.
    pub peak_held_bytes: u64,
    /// The job fits in this, and not in one page less.
    pub least_capacity_bytes: u64,
    /// Calls that create, map, open, unmap or release a page, in the run of `peak_held_bytes`.
    pub driver_calls: u64,
    /// The peak that the job's own allocator held, if its file says.
    pub recorded_held_bytes: Option<u64>,
}

struct Run {
    peak_held: u64,
    driver_calls: u64,
}

pub fn replay(history: &History, capacity: Option<u64>) -> Replay {
    let trace = &history.trace;
    let mut card = (2 * trace.peak_live_bytes + (1 << 30)).next_multiple_of(PAGE);
    let roomy = loop {
        match run(trace, card) {
            Some(run) => break run,
            None => card *= 2,
        }
    };
    // Addresses are in proportion to the card, so each capacity is a card of that size.
    let run_within = |capacity: u64| run(trace, capacity.min(card) / PAGE * PAGE);
    let limited = capacity.and_then(run_within);

    // In pages. Nothing fits below the live peak.
    let mut too_few = trace.peak_live_bytes.div_ceil(PAGE).saturating_sub(1);
    let mut enough = card / PAGE;
    match (capacity.map(|bytes| bytes / PAGE), &limited) {
        (Some(pages), Some(_)) => enough = enough.min(pages),
        (Some(pages), None) => too_few = too_few.max(pages),
        (None, _) => {}
    }
    // What the roomy run held is nearly always enough, and close to the answer.
    let mut guess = Some(roomy.peak_held / PAGE).filter(|pages| (too_few..enough).contains(pages));
    while too_few + 1 < enough {
        let pages = guess.take().unwrap_or(too_few.midpoint(enough));
        *if run_within(pages * PAGE).is_some() { &mut enough } else { &mut too_few } = pages;
    }

    let fits = capacity.is_none() || limited.is_some();
    let shown = limited.unwrap_or(roomy);
    Replay {
        fits,
        capacity_bytes: capacity,
        peak_live_bytes: trace.peak_live_bytes,
        peak_held_bytes: shown.peak_held,
        least_capacity_bytes: enough * PAGE,
        driver_calls: shown.driver_calls,
        recorded_held_bytes: history.peak_reserved_bytes,
    }
}

/// Returns `None` if the job runs out of memory.
fn run(trace: &Trace, card: u64) -> Option<Run> {
    let mut pool = Pool::new(SimDevice::new(card)).ok()?;
    // PyTorch serves a request for no bytes without its pool, so those have no address.
    let mut addresses: Vec<Option<u64>> = Vec::new();
    for &event in &trace.events {
        pool.device_mut().advance(BETWEEN_EVENTS);
        match event {
            Event::Alloc { bytes: 0, .. } => addresses.push(None),
            Event::Alloc { bytes, stream, .. } => {
                addresses.push(Some(pool.allocate(bytes, stream.into()).ok()?.address));
                if addresses.len().is_multiple_of(MOST_QUEUED) {
                    pool.device_mut().finish_all();
                }
                // Its work stays unfinished for as long as it could. Fences cover every stream, so
                // one can stand for them all.
                pool.device_mut().launch_unchecked(Stream { gpu: 0, id: 0 });
            }
            Event::Free { block } => {
                if let Some(address) = addresses[block as usize] {
                    pool.free(address).expect("a trace frees only what is allocated");
                }
            }
            Event::Step => pool.device_mut().finish_all(),
        }
    }
    let page_calls = [Call::Create, Call::Map, Call::Grant, Call::Unmap, Call::Release];
    Some(Run {
        peak_held: pool.stats().lifetime_peak(Measure::HeldBytes),
        driver_calls: page_calls.into_iter().map(|call| pool.device().calls(call)).sum(),
    })
}

impl fmt::Display for Replay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let of_live = |bytes: u64| match self.peak_live_bytes {
            0 => String::new(),
            live => format!("  {:.3} of live", bytes as f64 / live as f64),
        };
        let (held, least) = (self.peak_held_bytes, self.least_capacity_bytes);
        writeln!(f, "peak live       {:>11}", Size(self.peak_live_bytes))?;
        writeln!(f, "peak held       {:>11}{}", Size(held), of_live(held))?;
        writeln!(f, "least capacity  {:>11}{} ({}M)", Size(least), of_live(least), least >> 20)?;
        writeln!(f, "driver calls    {:>11}", self.driver_calls)?;
        if let Some(recorded) = self.recorded_held_bytes {
            writeln!(f, "held as recorded{:>11}{}", Size(recorded), of_live(recorded))?;
        }
        match self.capacity_bytes {
            Some(capacity) if self.fits => writeln!(f, "The job fits in {}.", Size(capacity))?,
            Some(capacity) => {
                let short = Size(least.saturating_sub(capacity));
                writeln!(f, "The job does not fit in {}: it needs {short} more.", Size(capacity))?;
            }
            None => {}
        }
        write!(f, "A real job also needs room for its CUDA context and libraries, about 0.8 GiB.")
    }
}
