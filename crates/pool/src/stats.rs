//! The pool's counters, in the shape of `torch.cuda.memory_stats`.

use std::ops::{Index, IndexMut};

use crate::units::{Class, PAGE};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Gauge {
    pub current: u64,
    pub peak: u64,
    pub added: u64,
    pub removed: u64,
}

impl Gauge {
    #[inline]
    fn add(&mut self, amount: u64) {
        self.current += amount;
        self.peak = self.peak.max(self.current);
        self.added = self.added.wrapping_add(amount);
    }

    #[inline]
    fn remove(&mut self, amount: u64) {
        self.current -= amount;
        self.removed = self.removed.wrapping_add(amount);
    }
}

/// One measure: in total, and for each [`Class`]. The peak of the total is not the sum of peaks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Gauges {
    pub all: Gauge,
    pub by_class: [Gauge; 2],
}

impl Gauges {
    #[inline]
    pub(crate) fn add(&mut self, class: Class, amount: u64) {
        self.all.add(amount);
        self.by_class[class as usize].add(amount);
    }

    #[inline]
    pub(crate) fn remove(&mut self, class: Class, amount: u64) {
        self.all.remove(amount);
        self.by_class[class as usize].remove(amount);
    }

    /// Moves a class from one level to another.
    fn shift(&mut self, class: Class, from: u64, to: u64) {
        self.remove(class, from.saturating_sub(to));
        self.add(class, to.saturating_sub(from));
    }

    fn each(&mut self) -> impl Iterator<Item = &mut Gauge> {
        [&mut self.all].into_iter().chain(&mut self.by_class)
    }
}

/// A block is *allocated* until its free, and *active* until it can be reused, which is later if
/// its free was deferred for another stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Measure {
    AllocatedBlocks,
    AllocatedBytes,
    ActiveBlocks,
    ActiveBytes,
    /// Active bytes before rounding: the floor for any allocator.
    RequestedBytes,
    /// Taken from the driver.
    HeldBytes,
    /// The driver's allocations that make up `HeldBytes`. The pool's are pages.
    HeldPieces,
}

impl Measure {
    pub const ALL: [Measure; 7] = [
        Measure::AllocatedBlocks,
        Measure::AllocatedBytes,
        Measure::ActiveBlocks,
        Measure::ActiveBytes,
        Measure::RequestedBytes,
        Measure::HeldBytes,
        Measure::HeldPieces,
    ];
}

/// What PyTorch's native allocator has on the same GPU for this process, by [`Measure`] and then by
/// [`Class`]. It is counted in, so that the peaks and the cap cover both.
pub type NativeStats = [[u64; 2]; Measure::ALL.len()];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    gauges: [Gauges; Measure::ALL.len()],
    native: NativeStats,
    /// The pool's own held bytes by class, as last counted in.
    held: [u64; 2],
    /// Each measure's peak before the last reset.
    earlier_peaks: [u64; Measure::ALL.len()],
    pub pages_created: u64,
    pub pages_released: u64,
    /// Moves that needed a new mapping.
    pub pages_moved: u64,
    /// Times that an allocation had to wait for the GPU.
    pub retries: u64,
    /// Times that the pool waited for the GPU, for any reason.
    pub synchronizations: u64,
}

impl Index<Measure> for Stats {
    type Output = Gauges;

    fn index(&self, measure: Measure) -> &Gauges {
        &self.gauges[measure as usize]
    }
}

impl IndexMut<Measure> for Stats {
    fn index_mut(&mut self, measure: Measure) -> &mut Gauges {
        &mut self.gauges[measure as usize]
    }
}

impl Stats {
    /// The highest total ever, whatever the program has reset.
    pub fn lifetime_peak(&self, measure: Measure) -> u64 {
        self.earlier_peaks[measure as usize].max(self[measure].all.peak)
    }

    /// The native allocator's share of the current total.
    #[inline]
    pub fn native(&self, measure: Measure) -> u64 {
        self.native[measure as usize].iter().sum()
    }

    /// The pool's share of the current total.
    #[inline]
    pub fn own(&self, measure: Measure) -> u64 {
        self[measure].all.current - self.native(measure)
    }

    pub(crate) fn set_native_stats(&mut self, native: NativeStats) {
        for measure in Measure::ALL {
            let before = self.native[measure as usize];
            self.shift(measure, before, native[measure as usize]);
        }
        self.native = native;
    }

    pub(crate) fn set_held(&mut self, held: [u64; 2]) {
        self.shift(Measure::HeldBytes, self.held, held);
        let pages = |bytes: [u64; 2]| bytes.map(|bytes| bytes / PAGE);
        self.shift(Measure::HeldPieces, pages(self.held), pages(held));
        self.held = held;
    }

    /// Falls come before rises, so that memory passing between the classes makes no false peak.
    fn shift(&mut self, measure: Measure, from: [u64; 2], to: [u64; 2]) {
        let mut classes = Class::ALL;
        classes.sort_by_key(|&class| to[class as usize] > from[class as usize]);
        for class in classes {
            self[measure].shift(class, from[class as usize], to[class as usize]);
        }
    }

    pub(crate) fn reset_peaks(&mut self) {
        self.earlier_peaks = Measure::ALL.map(|measure| self.lifetime_peak(measure));
        for gauge in self.gauges.iter_mut().flat_map(Gauges::each) {
            gauge.peak = gauge.current;
        }
    }

    pub(crate) fn reset_totals(&mut self) {
        for gauge in self.gauges.iter_mut().flat_map(Gauges::each) {
            (gauge.added, gauge.removed) = (0, 0);
        }
        (self.pages_created, self.pages_released, self.pages_moved) = (0, 0, 0);
        (self.retries, self.synchronizations) = (0, 0);
    }
}
