//! What one direction of the link can still carry during each step of a forecast.

use std::ops::Range;

/// Where a transfer would lie.
#[derive(Clone, Copy)]
pub struct Slot {
    /// The step at which it starts, and the first at which it is over.
    pub start: u32,
    pub end: u32,
    /// The bytes that don't fit, for which the GPU would have to wait.
    pub short: f32,
}

pub struct Bookings {
    /// In bytes.
    free: Vec<f32>,
    /// One bit for each step that has any, so that a search passes over a busy stretch quickly.
    open: Vec<u64>,
}

impl Bookings {
    pub fn new(free: Vec<f32>) -> Self {
        Bookings { open: vec![u64::MAX; free.len().div_ceil(64)], free }
    }

    /// Notes that the GPU waits at `step`, while the link could carry this much more.
    pub fn widen(&mut self, step: u32, bytes: f32) {
        self.free[step as usize] += bytes;
        self.open[step as usize / 64] |= 1 << (step % 64);
    }

    /// The open step that is nearest to one end of `steps`.
    fn next_open(&self, steps: &Range<u32>, latest: bool) -> Option<u32> {
        let (mut low, mut high) = (steps.start, steps.end);
        while low < high {
            if latest {
                let bits = self.open[(high - 1) as usize / 64] << (63 - (high - 1) % 64);
                if bits != 0 {
                    return Some(high - 1 - bits.leading_zeros()).filter(|&step| step >= low);
                }
                high = (high - 1) / 64 * 64;
            } else {
                let bits = self.open[low as usize / 64] >> (low % 64);
                if bits != 0 {
                    return Some(low + bits.trailing_zeros()).filter(|&step| step < high);
                }
                low = (low / 64 + 1) * 64;
            }
        }
        None
    }

    /// Finds room for `bytes` within `steps`, as late or as early as it can. `books` takes it.
    pub fn find(&mut self, mut steps: Range<u32>, bytes: u64, latest: bool, books: bool) -> Slot {
        let edge = if latest { steps.end } else { steps.start };
        let mut slot = Slot { start: u32::MAX, end: 0, short: bytes as f32 };
        while slot.short > 0.0
            && let Some(step) = self.next_open(&steps, latest)
        {
            let taken = self.free[step as usize].min(slot.short);
            slot = Slot {
                start: slot.start.min(step),
                end: slot.end.max(step + 1),
                short: slot.short - taken,
            };
            if books {
                self.free[step as usize] -= taken;
                if self.free[step as usize] <= 0.0 {
                    self.open[step as usize / 64] &= !(1 << (step % 64));
                }
            }
            if latest { steps.end = step } else { steps.start = step + 1 }
        }
        if slot.end == 0 { Slot { start: edge, end: edge, ..slot } } else { slot }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn transfers_fill_the_free_time_from_either_end() {
        let mut link = Bookings::new(vec![10.0; 200]);
        let found = |slot: Slot| (slot.start, slot.end, slot.short);
        assert_eq!(found(link.find(5..150, 900, true, true)), (60, 150, 0.0));
        assert_eq!(found(link.find(5..150, 25, true, false)), (57, 60, 0.0));
        assert_eq!(found(link.find(58..152, 50, false, true)), (58, 152, 10.0));
        assert_eq!(found(link.find(58..152, 50, true, true)), (152, 152, 50.0));
        link.widen(100, 20.0);
        assert_eq!(found(link.find(58..152, 15, true, true)), (100, 101, 0.0));
    }
}
