//! Choosing blocks to give up, so that a new one fits where the pages are in place already.

use std::iter::successors;

use rustc_hash::FxHashMap;

use super::Pool;
use crate::device::Device;
use crate::extents::{Id, Lane};
use crate::{Class, PAGE};

/// Backing a byte of a hole costs as much as giving up this many.
const HOLE_COST: u64 = 4;

/// Going this many places down the candidates costs as much as giving up the new block's size again.
const PLACES_PER_BLOCK: u64 = 16;

impl<D: Device> Pool<D> {
    /// Which of the `candidates` to free, by their places there. The earlier ones are preferred.
    /// Empty if freeing them opens no window that is at least half backed.
    pub(crate) fn cheapest_clearing(
        &self,
        bytes: u64,
        stream: u64,
        candidates: &[u64],
    ) -> Vec<usize> {
        let Some(&lane) = self.lanes.get(&stream) else { return Vec::new() };
        let is_usable = |&id: &Id| {
            let extent = &self.extents[id];
            (extent.lane, extent.class) == (lane, Class::of(bytes))
        };
        let found = candidates.iter().map(|&address| self.find(address).ok().filter(is_usable));
        let places: FxHashMap<Id, usize> =
            found.enumerate().filter_map(|(place, id)| Some((id?, place))).collect();
        let clearings = places.keys().filter_map(|&seed| self.clearing(seed, bytes, lane, &places));
        clearings.min().map(|(_, victims)| victims).unwrap_or_default()
    }

    /// The size of the smallest free extent that would serve this request as it is.
    pub(crate) fn closest_fit(&self, bytes: u64, stream: u64) -> Option<u64> {
        let lanes = [*self.lanes.get(&stream)?, Lane::SETTLED].into_iter();
        let fits = lanes.filter_map(|lane| self.extents.fit(lane, Class::of(bytes), bytes, false));
        fits.map(|id| self.extents[id].len()).min()
    }

    /// The cost and the victims of the window that starts in the free run just below `seed`.
    fn clearing(
        &self,
        seed: Id,
        bytes: u64,
        lane: Lane,
        places: &FxHashMap<Id, usize>,
    ) -> Option<(u64, Vec<usize>)> {
        let is_backed = |&id: &Id| self.extents[id].is_open_to(lane) && !self.extents[id].is_hole();
        let mut next = successors(Some(seed), |&id| self.extents[id].prev.filter(is_backed)).last();
        let end = self.extents[next?].start + bytes;
        let (mut victims, mut freed, mut holes) = (Vec::new(), 0, 0);
        loop {
            let extent = &self.extents[next?];
            match places.get(&next?) {
                Some(&place) => {
                    victims.push(place);
                    freed += extent.len();
                }
                None if extent.is_hole() => {
                    holes += (extent.end.min(end) - extent.start).next_multiple_of(PAGE);
                }
                None if extent.is_open_to(lane) => {}
                None => return None,
            }
            if extent.end >= end {
                break;
            }
            next = extent.next;
        }
        let last = *victims.iter().max()? as u64;
        let cost = freed + holes * HOLE_COST + last * bytes / PLACES_PER_BLOCK;
        (holes <= bytes / 2).then_some((cost, victims))
    }
}
