//! The order of simulated work, as vector clocks.

use rustc_hash::FxHashMap;

use crate::device::Stream;

/// For each stream, how many of its kernels are covered.
#[derive(Clone, Default)]
pub(super) struct Clock(FxHashMap<Stream, u64>);

impl Clock {
    fn covers(&self, stream: Stream, tick: u64) -> bool {
        self.0.get(&stream).is_some_and(|&covered| covered >= tick)
    }

    fn absorb(&mut self, other: &Clock) {
        for (&stream, &tick) in &other.0 {
            let own = self.0.entry(stream).or_default();
            *own = tick.max(*own);
        }
    }
}

#[derive(Default)]
pub(super) struct Timeline {
    /// What each stream's next kernel will run after.
    queued: FxHashMap<Stream, Clock>,
    finished: Clock,
}

impl Timeline {
    /// Queues a kernel, and returns its number on that stream.
    pub fn submit(&mut self, stream: Stream) -> u64 {
        let clock = self.queued.entry(stream).or_default();
        let tick = clock.0.entry(stream).or_default();
        *tick += 1;
        *tick
    }

    pub fn wait(&mut self, stream: Stream, other: Stream) {
        let mark = self.mark(|candidate| candidate == other);
        self.wait_for(stream, &mark);
    }

    pub fn wait_for(&mut self, stream: Stream, mark: &Clock) {
        self.queued.entry(stream).or_default().absorb(mark);
    }

    /// The work queued so far on the chosen streams, with all that it waits for.
    pub fn mark(&self, chosen: impl Fn(Stream) -> bool) -> Clock {
        let mut mark = Clock::default();
        for (_, clock) in self.queued.iter().filter(|&(&stream, _)| chosen(stream)) {
            mark.absorb(clock);
        }
        mark
    }

    pub fn finish(&mut self, mark: &Clock) {
        self.finished.absorb(mark);
    }

    pub fn has_finished(&self, stream: Stream, tick: u64) -> bool {
        self.finished.covers(stream, tick)
    }

    pub fn has_reached(&self, mark: &Clock) -> bool {
        mark.0.iter().all(|(&stream, &tick)| self.has_finished(stream, tick))
    }

    /// Whether a kernel runs before anything that is queued on `later` from now on.
    pub fn precedes(&self, stream: Stream, tick: u64, later: Stream) -> bool {
        self.queued.get(&later).is_some_and(|clock| clock.covers(stream, tick))
    }
}
