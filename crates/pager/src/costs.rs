//! What things take: measured on the GPU where they can be, and otherwise estimated here.
//! Times are in microseconds, and speeds in bytes a microsecond.

use std::collections::VecDeque;
use std::time::Duration;

use vramp_pool::{Direction, DriverError, Link, PAGE, Stream, Timestamp};

use crate::plan::{Index, Speeds};

/// PCIe 4, until the link has been measured.
const FIRST_SPEED: f32 = 25e3;
/// Each measurement of the link counts this much against all earlier ones.
const LATEST_WEIGHT: f32 = 0.2;
/// Smaller copies would measure the latency.
const LEAST_MEASURED: u64 = 4 << 20;
/// The first few copies are measured, and then one in this many.
const MEASURED_ONE_IN: u64 = 16;
/// A card's own memory is about this many times as fast as its link, for a copy within it.
const CARD_OVER_LINK: f32 = 25.0;
const LAUNCH: f32 = 4.0;
/// To map a page at a new address, and to unmap the old one later.
const REMAP: f32 = 80.0;

/// What a stretch of a stream's time was spent on.
#[derive(Clone, Copy)]
pub enum Purpose {
    Operator(Index),
    Copy(Direction, u64),
    /// An operator that used host pages.
    SlowOperator,
    Stall,
    /// One inside the next operator that is timed, whose own time it must not swell.
    InnerStall,
}

pub struct Costs {
    speeds: [f32; 2],
    copies: [u64; 2],
    /// Stretches that the GPU may not have got through, in order.
    running: VecDeque<([Timestamp; 2], Purpose)>,
    pub lost: Duration,
    /// The inner stalls since the last operator.
    inner: Duration,
    /// Whether an operator is being timed.
    pub is_in_operator: bool,
}

impl Default for Costs {
    fn default() -> Self {
        Costs {
            speeds: [FIRST_SPEED; 2],
            copies: [0; 2],
            running: VecDeque::new(),
            lost: Duration::ZERO,
            inner: Duration::ZERO,
            is_in_operator: false,
        }
    }
}

impl Costs {
    pub fn speeds(&self) -> Speeds {
        let [to_card, to_host] =
            [Direction::ToCard, Direction::ToHost].map(|way| self.speeds[way as usize]);
        Speeds { to_card, to_host }
    }

    pub fn transfer(&self, direction: Direction, bytes: u64) -> f32 {
        LAUNCH + bytes as f32 / self.speeds[direction as usize]
    }

    /// A copy within the card, or a kernel that only reads and writes as much.
    pub fn copy_on_card(&self, bytes: u64, pieces: u64) -> f32 {
        LAUNCH * pieces as f32
            + bytes as f32 / (self.speeds[0].max(self.speeds[1]) * CARD_OVER_LINK)
    }

    pub fn remap(&self, bytes: u64) -> f32 {
        bytes.div_ceil(PAGE) as f32 * REMAP
    }

    /// Call once for each copy.
    pub fn wants_copy_measured(&mut self, direction: Direction, bytes: u64) -> bool {
        let count = &mut self.copies[direction as usize];
        *count += u64::from(bytes >= LEAST_MEASURED);
        bytes >= LEAST_MEASURED
            && (*count < MEASURED_ONE_IN || count.is_multiple_of(MEASURED_ONE_IN))
    }

    /// Ends a stretch that began on the same stream.
    pub fn stop(
        &mut self,
        link: &mut impl Link,
        (start, stream): (Timestamp, Stream),
        purpose: Purpose,
    ) -> Result<(), DriverError> {
        match link.timestamp(stream) {
            Ok(end) => self.running.push_back(([start, end], purpose)),
            Err(error) => {
                link.recycle_timestamp(start);
                return Err(error);
            }
        }
        Ok(())
    }

    /// Takes in the stretches that have ended. `timed` gets the operators' times.
    pub fn collect(
        &mut self,
        link: &mut impl Link,
        mut timed: impl FnMut(Index, f32),
    ) -> Result<(), DriverError> {
        while let Some(([start, end], _)) = self.running.front()
            && let Some(time) = link.elapsed(start, end)?
            && let Some((stamps, purpose)) = self.running.pop_front()
        {
            stamps.into_iter().for_each(|stamp| link.recycle_timestamp(stamp));
            let micros = time.as_secs_f32() * 1e6;
            let mut own = || time.saturating_sub(std::mem::take(&mut self.inner));
            match purpose {
                Purpose::Operator(index) => timed(index, own().as_secs_f32() * 1e6),
                Purpose::SlowOperator => self.lost += own(),
                Purpose::Stall => self.lost += time,
                Purpose::InnerStall => {
                    (self.lost, self.inner) = (self.lost + time, self.inner + time)
                }
                Purpose::Copy(direction, bytes) if micros > 0.0 => {
                    let speed = &mut self.speeds[direction as usize];
                    // Times are averaged, so that a slow link is known for one at once.
                    *speed = 1.0
                        / ((1.0 - LATEST_WEIGHT) / *speed + LATEST_WEIGHT * micros / bytes as f32);
                }
                Purpose::Copy(..) => {}
            }
        }
        Ok(())
    }
}
