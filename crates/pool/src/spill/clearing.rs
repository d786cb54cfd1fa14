//! Choosing the addresses that are cheapest to clear for a new block. Costs are in nanoseconds, and
//! rounded from an H200.

use std::collections::VecDeque;

use super::Storage;
use crate::PAGE;

const LINK_BYTES_PER_NS: u64 = 50;
const CARD_BYTES_PER_NS: u64 = 1000;
/// The host's time for starting one copy.
const COPY_CALL_NS: u64 = 20_000;
/// Mapping a page and unmapping it takes the host 65 µs, but the GPU often has work meanwhile.
const MAP_NS: u64 = 26_000;
/// While the link is copying to the host, the driver's own traffic queues behind that.
const CROWDED_MAP_NS: u64 = 1_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Content {
    Free,
    Hole,
    /// A tensor that is on the host too, once the link has copied `behind` more bytes. One that
    /// `is_due` would have had to leave in this pass anyway.
    Doubled {
        storage: Storage,
        behind: u64,
        is_due: bool,
    },
    /// A tensor that only autograd holds, and that may move to another place on the card.
    Cold(Storage),
    Fixed,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Stretch {
    pub address: u64,
    pub len: u64,
    pub content: Content,
}

/// The link's queue.
#[derive(Clone, Copy)]
pub(super) struct Backlog {
    pub bytes: u64,
    pub is_outward: bool,
}

/// The work of several stretches adds up, but their waits for the link overlap.
#[derive(Clone, Copy)]
struct Price {
    work: u64,
    wait: u64,
}

/// Of clearing the first `used` bytes of a stretch. A tensor above `roomiest` has nowhere to go.
fn price(stretch: &Stretch, used: u64, backlog: Backlog, roomiest: u64) -> Option<Price> {
    let drained = backlog.bytes / LINK_BYTES_PER_NS;
    let (work, wait) = match stretch.content {
        Content::Free => (0, 0),
        Content::Hole => {
            let pages = used.div_ceil(PAGE);
            (pages * MAP_NS, drained.min(u64::from(backlog.is_outward) * pages * CROWDED_MAP_NS))
        }
        Content::Doubled { behind, is_due, .. } => {
            (u64::from(!is_due) * stretch.len / LINK_BYTES_PER_NS, behind / LINK_BYTES_PER_NS)
        }
        // A copy runs after all earlier work, the link's included.
        Content::Cold(_) if stretch.len > roomiest => {
            (stretch.len.div_ceil(PAGE) * MAP_NS, drained)
        }
        Content::Cold(_) => (COPY_CALL_NS + stretch.len / CARD_BYTES_PER_NS, drained),
        Content::Fixed => return None,
    };
    Some(Price { work, wait })
}

/// The adjacent stretches that give `len` bytes for the least. Linear in the layout's length.
pub(super) fn cheapest(layout: &[Stretch], len: u64, backlog: Backlog) -> Option<&[Stretch]> {
    let is_room = |s: &&Stretch| matches!(s.content, Content::Free | Content::Doubled { .. });
    let roomiest = layout.iter().filter(is_room).map(|stretch| stretch.len).max().unwrap_or(0);
    let price = |stretch: &Stretch, used| price(stretch, used, backlog, roomiest);
    // The stretches from `first` up to the one in hand: their work, and by index each wait that
    // exceeds all later ones.
    let (mut first, mut work, mut waits) = (0, 0, VecDeque::<(usize, u64)>::new());
    let mut best: Option<(u64, &[Stretch])> = None;
    for (last, stretch) in layout.iter().enumerate() {
        let Some(whole) = price(stretch, stretch.len) else {
            (first, work) = (last + 1, 0);
            waits.clear();
            continue;
        };
        while first <= last && layout[first].address + len <= stretch.address + stretch.len {
            let part = price(stretch, layout[first].address + len - stretch.address)?;
            let cost = work + part.work + waits.front().map_or(0, |&(_, wait)| wait).max(part.wait);
            if best.is_none_or(|(least, _)| cost < least) {
                best = Some((cost, &layout[first..=last]));
            }
            if first < last {
                work -= price(&layout[first], layout[first].len)?.work;
                if waits.front().is_some_and(|&(index, _)| index == first) {
                    waits.pop_front();
                }
            }
            first += 1;
        }
        if first <= last {
            work += whole.work;
            waits.truncate(waits.partition_point(|&(_, wait)| wait > whole.wait));
            waits.push_back((last, whole.wait));
        }
    }
    best.map(|(_, window)| window)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cost(window: &[Stretch], len: u64, backlog: Backlog, roomiest: u64) -> Option<u64> {
        let end = window[0].address + len;
        let used = |s: &Stretch| price(s, s.len.min(end - s.address), backlog, roomiest);
        let prices: Vec<Price> = window.iter().map(used).collect::<Option<_>>()?;
        Some(prices.iter().map(|p| p.work).sum::<u64>() + prices.iter().map(|p| p.wait).max()?)
    }

    #[test]
    fn no_window_is_cheaper_than_the_chosen_one() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut found = 0;
        for _ in 0..2000 {
            let (storage, behind) = (Storage(0), random.u64(..100 * PAGE));
            let backlog = Backlog { bytes: behind + PAGE, is_outward: random.bool() };
            // The first stretch is the roomiest, and the only one of 10 pages.
            let mut layout = vec![Stretch { address: 0, len: 10 * PAGE, content: Content::Free }];
            for _ in 0..40 {
                let (behind, is_due) = (random.u64(..=behind), random.bool());
                let (content, most) = match random.u8(..9) {
                    0 => (Content::Fixed, 20),
                    1 => (Content::Hole, 20),
                    2..5 => (Content::Cold(storage), 20),
                    5..7 => (Content::Doubled { storage, behind, is_due }, 10),
                    _ => (Content::Free, 10),
                };
                let address = layout.iter().map(|stretch| stretch.len).sum();
                layout.push(Stretch { address, len: random.u64(1..most * PAGE), content });
            }
            let len = random.u64(1..150 * PAGE);
            let windows = (0..layout.len()).filter_map(|first| {
                let reaches = |s: &Stretch| s.address + s.len >= layout[first].address + len;
                Some(&layout[first..=layout.iter().position(reaches)?])
            });
            let cost = |window| cost(window, len, backlog, 10 * PAGE);
            let chosen = cheapest(&layout, len, backlog).map(|window| cost(window).unwrap());
            assert_eq!(chosen, windows.filter_map(cost).min());
            found += usize::from(chosen.is_some());
        }
        assert!((1000..2000).contains(&found));
    }
}
