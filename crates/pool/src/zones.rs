//! How many addresses a pool needs, and how high a block of each size may lie.
//!
//! A block never moves, so a few kept blocks, spread evenly, could leave no gap wide enough for a
//! large one on a card that is nearly empty. Zones rule that out:
//!
//! ```text
//!  [ small blocks ][ any large block ][ 2 MiB and up ][ 4 MiB and up ][ 8 MiB and up ] ...
//!      2 cards           2 zones           1 zone          1 zone          1 zone
//! ```
//!
//! To keep a request of `s` bytes out of a zone whose blocks have at least `m`, a share of
//! `m / (m + s)` of the zone must be live. Over the zones that the request may use, that adds up to
//! at least 1/3 + 1/5 + 1/9 + ... = 0.76 of a zone, which is more than the card holds. So some gap
//! always fits the request. This is Robson's bound for first fit.

use crate::units::{LARGEST_SMALL, PAGE};

#[derive(Clone, Copy)]
pub(crate) struct Zones {
    card: u64,
    width: u64,
}

impl Zones {
    /// The layout that the argument above needs, which is 31.5 times a card of 141 GiB. Then two
    /// narrower ones, of at most 18 and 11 times, for a process that is short of addresses.
    pub fn choices(card: u64) -> [Zones; 3] {
        [2, 4, 8].map(|parts| Zones { card, width: (3 * card / parts).next_multiple_of(PAGE) })
    }

    /// The offset at which small blocks end and large ones begin.
    #[inline]
    pub fn boundary(self) -> u64 {
        2 * self.card
    }

    /// A block of `len` bytes must start below this offset.
    #[inline]
    pub fn ceiling(self, len: u64) -> u64 {
        self.boundary() + self.width * u64::from(((len / (LARGEST_SMALL / 4)) | 1).ilog2())
    }

    pub fn end(self) -> u64 {
        self.ceiling(self.card) + self.card
    }
}
