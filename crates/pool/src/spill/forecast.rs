//! Predicting the peak of a forward and backward pass from those before it, while it is still young.
//!
//! Passes of one model save tensors in the same order, whatever the batch. So the earlier pass that
//! had saved about as much at this point is the best guide, scaled by the difference.

use std::collections::VecDeque;

const REMEMBERED_PASSES: usize = 32;
/// A pass that never ends, as in an evaluation that forgot `no_grad`, is followed only this far.
const REMEMBERED_SAVES: usize = 1 << 15;

/// Watching saved tensors costs the program time. So it lasts for this many passes at the start,
/// and after a shortage. Each further shortage multiplies that, up to the most.
const FIRST_WATCH: u32 = 2;
const WATCH_GROWTH: u32 = 8;
const LONGEST_WATCH: u32 = 8192;

#[derive(Default)]
struct Pass {
    /// The bytes saved so far, after each save.
    saved: Vec<u64>,
    /// Demand at its first save, and at its highest.
    base: u64,
    peak: u64,
    unpacks: Vec<Unpack>,
}

/// A point in the backward pass.
struct Unpack {
    /// The bytes unpacked so far, this tensor's included.
    unpacked: u64,
    demand: u64,
    /// The highest demand up to the next unpack, or once the pass has ended, up to its end.
    peak: u64,
}

pub(super) struct Forecast {
    past: VecDeque<Pass>,
    now: Pass,
    surge: u64,
    was_short: bool,
    next_watch: u32,
    watch_left: u32,
}

impl Default for Forecast {
    fn default() -> Self {
        Forecast {
            past: VecDeque::new(),
            now: Pass::default(),
            surge: 0,
            was_short: false,
            next_watch: FIRST_WATCH,
            watch_left: FIRST_WATCH,
        }
    }
}

impl Forecast {
    pub fn is_between_passes(&self) -> bool {
        self.now.saved.is_empty()
    }

    pub fn note_save(&mut self, bytes: u64, demand: u64) {
        if self.is_between_passes() {
            (self.now.base, self.now.peak) = (demand, demand);
        }
        let before = self.now.saved.last().copied().unwrap_or(0);
        if self.now.saved.len() < REMEMBERED_SAVES {
            self.now.saved.push(before + bytes);
        }
    }

    pub fn note_demand(&mut self, demand: u64) {
        self.now.peak = self.now.peak.max(demand);
        if let Some(unpack) = self.now.unpacks.last_mut() {
            unpack.peak = unpack.peak.max(demand);
            self.surge = self.surge.max(unpack.peak - unpack.demand);
        }
    }

    pub fn is_forward(&self) -> bool {
        self.now.unpacks.is_empty()
    }

    pub fn note_unpack(&mut self, bytes: u64, demand: u64) {
        let unpacked = self.now.unpacks.last().map_or(0, |unpack| unpack.unpacked) + bytes;
        if self.now.unpacks.len() < REMEMBERED_SAVES {
            self.now.unpacks.push(Unpack { unpacked, demand, peak: demand });
        }
    }

    pub fn note_shortage(&mut self) {
        self.was_short = true;
    }

    pub fn was_short(&self) -> bool {
        self.was_short
    }

    /// How far demand is expected to rise from the last unpack, before the backward pass ends.
    pub fn rise(&self) -> u64 {
        let foreseen =
            self.guide().zip(self.now.unpacks.last()).and_then(|((pass, scale), now)| {
                let then = (now.unpacked as f64 / scale) as u64;
                let after = pass.unpacks.partition_point(|unpack| unpack.unpacked < then);
                let near = pass.unpacks.iter().skip(after.saturating_sub(1)).take(2);
                let near = near.min_by_key(|unpack| unpack.unpacked.abs_diff(then))?;
                Some(((near.peak - near.demand) as f64 * scale) as u64)
            });
        foreseen.unwrap_or(2 * self.surge)
    }

    /// The highest demand expected of this pass.
    pub fn peak(&self) -> u64 {
        let rise = self.guide().map_or(0.0, |(pass, scale)| (pass.peak - pass.base) as f64 * scale);
        self.now.peak.max(self.now.base.saturating_add(rise as u64))
    }

    /// The earlier pass that is most like this one, and how many times as much this one has saved.
    fn guide(&self) -> Option<(&Pass, f64)> {
        let (&saved, at) = (self.now.saved.last()?, self.now.saved.len() - 1);
        let guides = self.past.iter().map(|pass| (pass.saved[at.min(pass.saved.len() - 1)], pass));
        let (then, pass) = guides.min_by_key(|(then, _)| then.abs_diff(saved))?;
        Some((pass, saved as f64 / then.max(1) as f64))
    }

    /// Returns whether the next pass should be watched.
    pub fn end_pass(&mut self) -> bool {
        let mut pass = std::mem::take(&mut self.now);
        let mut peak = 0;
        for unpack in pass.unpacks.iter_mut().rev() {
            peak = unpack.peak.max(peak);
            unpack.peak = peak;
        }
        if !pass.saved.is_empty() {
            self.past.truncate(REMEMBERED_PASSES - 1);
            self.past.push_front(pass);
        }
        self.surge = 0;
        self.watch_left = self.watch_left.saturating_sub(1);
        if std::mem::take(&mut self.was_short) {
            self.watch_left = self.next_watch;
            self.next_watch = (self.next_watch * WATCH_GROWTH).min(LONGEST_WATCH);
        }
        self.watch_left > 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Ten layers that each save a weight of 50 and the batch. Returns the forecast after two.
    fn pass(forecast: &mut Forecast, batch: u64) -> u64 {
        let mut early = 0;
        for layer in 0..10 {
            forecast.note_save(50 + batch, 1000 + layer * (50 + batch));
            early = if layer == 1 { forecast.peak() } else { early };
        }
        forecast.note_demand(1500 + 12 * batch);
        forecast.end_pass();
        early
    }

    #[test]
    fn a_new_batch_size_is_foreseen_from_its_neighbours() {
        let mut forecast = Forecast::default();
        assert_eq!(pass(&mut forecast, 20), 1000);
        assert_eq!(pass(&mut forecast, 20), 1500 + 12 * 20);
        pass(&mut forecast, 400);
        assert!(pass(&mut forecast, 450).abs_diff(1500 + 12 * 450) < 20);
    }

    #[test]
    fn watching_ends_soon_after_one_spike_and_lasts_after_several() {
        let mut forecast = Forecast::default();
        let mut calm_passes_after = |short: bool| {
            forecast.was_short = short;
            std::iter::from_fn(|| forecast.end_pass().then_some(())).count()
        };
        assert_eq!([false, true, true, true].map(&mut calm_passes_after), [1, 2, 16, 128]);
    }
}
