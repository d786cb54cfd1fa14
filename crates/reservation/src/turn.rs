//! Whose turn it is: a request may take only what no earlier one needs.

use vramp_base::Portion;
use vramp_pool::PAGE;

use crate::registry::Need;

/// One GPU, in bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Room {
    pub uuid: u128,
    pub capacity: u64,
    pub free: u64,
}

impl Need {
    /// `all` leaves `headroom` free, and is worth having only if it covers that much again.
    pub(crate) fn bytes(&self, room: &Room, headroom: u64) -> u64 {
        match self.portion {
            Portion::All => room.free.saturating_sub(headroom).max(headroom + PAGE) / PAGE * PAGE,
            portion => portion.of(room.capacity).min(1 << 60).next_multiple_of(PAGE),
        }
    }

    /// The GPUs that it takes, or else is waiting for: those with the most room.
    fn targets(&self, rooms: &[Room], headroom: u64) -> Vec<usize> {
        let would_do = |room: &Room| {
            self.among.contains(&room.uuid) && self.bytes(room, headroom) <= room.capacity
        };
        let mut places: Vec<usize> = (0..rooms.len()).filter(|&at| would_do(&rooms[at])).collect();
        // By UUID among equals, because launchers may see the GPUs in different orders.
        places.sort_by_key(|&at| (u64::MAX - rooms[at].free, rooms[at].uuid));
        places.truncate(self.count);
        places.sort_unstable();
        places
    }

    pub(crate) fn could_ever_fit(&self, rooms: &[Room], headroom: u64) -> bool {
        self.targets(rooms, headroom).len() == self.count
    }

    /// The places in `rooms` that it may take now, each with its bytes.
    pub(crate) fn choose(
        &self,
        earlier: &[&Need],
        rooms: &[Room],
        headroom: u64,
    ) -> Option<Vec<(usize, u64)>> {
        let mut rooms = rooms.to_vec();
        for need in
            earlier.iter().filter(|need| need.could_ever_fit(&rooms, headroom)).collect::<Vec<_>>()
        {
            for at in need.targets(&rooms, headroom) {
                rooms[at].free = rooms[at].free.saturating_sub(need.bytes(&rooms[at], headroom));
            }
        }
        let chosen = self
            .targets(&rooms, headroom)
            .into_iter()
            .map(|at| (at, self.bytes(&rooms[at], headroom)));
        let fitting: Vec<_> = chosen.filter(|&(at, bytes)| bytes <= rooms[at].free).collect();
        (fitting.len() == self.count).then_some(fitting)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn need(pages: u64, count: usize) -> Need {
        Need { portion: Portion::Bytes(pages * PAGE), count, among: (0..4).collect() }
    }

    fn choose(need: &Need, earlier: &[&Need], free_pages: [u64; 4]) -> Option<Vec<(usize, u64)>> {
        let room =
            |(uuid, pages): (u128, u64)| Room { uuid, capacity: 100 * PAGE, free: pages * PAGE };
        let rooms: Vec<_> = (0..).zip(free_pages).map(room).collect();
        let chosen = need.choose(earlier, &rooms, 5 * PAGE)?;
        Some(chosen.into_iter().map(|(at, bytes)| (at, bytes / PAGE)).collect())
    }

    #[test]
    fn a_request_takes_the_emptiest_gpus_or_none() {
        assert_eq!(choose(&need(50, 2), &[], [60, 10, 90, 55]), Some(vec![(0, 50), (2, 50)]));
        assert_eq!(choose(&need(50, 4), &[], [60, 10, 90, 55]), None);
        let all = Need { portion: Portion::All, ..need(0, 1) };
        assert_eq!(choose(&all, &[], [60, 10, 90, 55]), Some(vec![(2, 85)]));
    }

    #[test]
    fn a_small_request_passes_a_large_one_only_where_that_is_not_waiting() {
        let large = need(80, 3);
        assert_eq!(choose(&need(10, 1), &[&large], [70, 60, 50, 5]), None);
        assert_eq!(choose(&need(10, 1), &[&large], [70, 60, 50, 20]), Some(vec![(3, 10)]));
        assert_eq!(choose(&need(10, 1), &[&large], [95, 60, 50, 5]), Some(vec![(0, 10)]));
    }

    #[test]
    fn a_request_that_can_never_fit_holds_nobody_up() {
        assert!(
            choose(&need(10, 1), &[&need(1 << 40, 1), &need(90, usize::MAX)], [20; 4]).is_some()
        );
    }
}
