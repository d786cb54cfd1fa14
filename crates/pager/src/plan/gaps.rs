//! The times for which storages lie unused.

use super::forecast::{Forecast, State};

#[derive(Clone, Copy)]
pub struct Gap {
    pub life: u32,
    /// The steps at which the storage is not used.
    pub start: u32,
    pub end: u32,
    /// Whether a use ends it, and not a free or the end of the forecast.
    pub returns: bool,
    /// The step after the last write, if there is one that the host's copy could lack.
    pub written: Option<u32>,
}

/// The gaps in the order of their starts, and the bytes that a large card would hold at each step.
pub fn gaps_and_demand(forecast: &Forecast) -> (Vec<Gap>, Vec<u64>) {
    let mut change = vec![0i64; forecast.steps.len() + 1];
    let open = |(life, state): (u32, State)| {
        let written = (state == State::Dirty).then_some(0);
        (state < State::Dropped).then_some(Gap { life, start: 0, end: 0, returns: true, written })
    };
    let mut open: Vec<_> =
        (0..).zip(forecast.lives.iter().map(|life| life.state)).map(open).collect();
    let mut gaps = Vec::new();
    for (life, _) in forecast.lives.iter().zip(&open).filter(|(_, gap)| gap.is_some()) {
        change[0] += life.bytes as i64;
    }
    for touch in &forecast.touches {
        let before = open[touch.life as usize];
        match before {
            Some(gap) if gap.start < touch.step => gaps.push(Gap { end: touch.step, ..gap }),
            Some(_) => {}
            None => change[touch.step as usize] += forecast.lives[touch.life as usize].bytes as i64,
        }
        let start = touch.step + 1;
        let written = if touch.writes { Some(start) } else { before.and_then(|gap| gap.written) };
        open[touch.life as usize] =
            Some(Gap { life: touch.life, start, end: 0, returns: true, written });
    }
    for (life, gap) in forecast.lives.iter().zip(open).filter_map(|(life, gap)| Some((life, gap?)))
    {
        change[life.end as usize] -= life.bytes as i64;
        gaps.extend((gap.start < life.end).then_some(Gap { end: life.end, returns: false, ..gap }));
    }
    gaps.sort_by_key(|gap| gap.start);
    let demand = forecast.steps.iter().zip(change).scan(0, |live, (step, change)| {
        *live += change;
        Some(*live as u64 + step.other)
    });
    (gaps, demand.collect())
}
