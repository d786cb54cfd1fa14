//! The layout of the address range: arithmetic on offsets, with no device in sight.
//!
//! ```text
//!  pages    |     |     |     |     |     |     |     |
//!  extents  [ taken ][ free, stream A ][hole ][ free, settled ][ taken ][ hole ...
//! ```
//!
//! Each class's offsets are tiled by a doubly linked list of extents. Those not taken are also in
//! the bins of their list. Neighbours in one list are always merged, and holes are whole pages.
//!
//! A run of backed addresses between two holes is an *island*. Each island with a block on it ends
//! in a partly used page, which is where nearly all waste lies. So placement keeps islands few.

use std::hint::select_unpredictable;
use std::iter::successors;
use std::num::NonZeroU32;
use std::ops::{Index, IndexMut, Range};

use crate::bins::{Bins, bin_of};
use crate::fences::Epoch;
use crate::units::{Class, PAGE};

/// How many extents a hit compares, and looks at in any one bin. It bounds the time of a hit.
/// Taking the first fit raises the waste of T5 from 0.79% to 0.89%.
const FIT_CANDIDATES: usize = 4;

/// How many extents a search by address walks through.
const LONGEST_WALK: usize = 128;

/// Who may use a free extent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct FreeList(pub u32);

impl FreeList {
    /// Addresses with no page behind them.
    pub const HOLES: FreeList = FreeList(0);
    /// Backed, and all work submitted before the free has finished: any stream may use it.
    pub const SETTLED: FreeList = FreeList(1);
    /// Backed, but no stream may use it until it has settled.
    pub const UNOWNED: FreeList = FreeList(2);
    /// Lists from here up each belong to one stream, which may reuse them at once.
    pub const FIRST_STREAM: FreeList = FreeList(3);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Id(NonZeroU32);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Extent {
    pub start: u64,
    pub end: u64,
    /// [`Extent::stream`] in a block, and otherwise [`Extent::freed`]. Sharing saves a seventh.
    stream_or_freed: u64,
    pub prev: Option<Id>,
    pub next: Option<Id>,
    bin_prev: Option<Id>,
    bin_next: Option<Id>,
    /// Meaningless while taken.
    pub list: FreeList,
    /// If taken: bytes added to the request by rounding.
    pub padding: u16,
    pub class: Class,
    pub taken: bool,
}

impl Extent {
    pub fn len(&self) -> u64 {
        self.end - self.start
    }

    /// The id of the stream that allocated this block.
    pub fn stream(&self) -> u64 {
        self.stream_or_freed
    }

    pub fn set_owner(&mut self, stream: u64, padding: u16) {
        (self.stream_or_freed, self.padding) = (stream, padding);
    }

    /// The fence after which nothing uses this free extent.
    pub fn freed(&self) -> Epoch {
        self.stream_or_freed
    }

    /// The offsets of the pages that lie wholly inside. May be empty.
    pub fn whole_pages(&self) -> Range<u64> {
        let start = self.start.next_multiple_of(PAGE);
        start..(self.end / PAGE * PAGE).max(start)
    }

    pub fn is_hole(&self) -> bool {
        !self.taken && self.list == FreeList::HOLES
    }

    /// Whether the stream of `list` could place a block here.
    pub fn is_open_to(&self, list: FreeList) -> bool {
        !self.taken && [list, FreeList::SETTLED, FreeList::HOLES].contains(&self.list)
    }
}

pub(crate) struct Extents {
    /// Element 0 is a placeholder that is never read, since ids are not zero.
    nodes: Vec<Extent>,
    /// Vacant nodes, linked through `next`.
    vacant: Option<Id>,
    /// Indexed by list, then class.
    bins: Vec<[Bins<Id>; 2]>,
    /// The lowest extent of each class. Splits and merges keep the lower id, so these never change.
    first: [Id; 2],
    /// By page number: the free extent whose first whole page this is. Entries go stale, and
    /// `free_pages_below` checks them, so that a hit pays one store and no search. The last entry
    /// is past the addresses, and takes the stores for extents that have no whole page.
    hints: Vec<u32>,
    /// One bit for each entry of `hints` that may still be true.
    hinted: Vec<u64>,
}

impl Index<Id> for Extents {
    type Output = Extent;

    fn index(&self, id: Id) -> &Extent {
        &self.nodes[id.0.get() as usize]
    }
}

impl IndexMut<Id> for Extents {
    fn index_mut(&mut self, id: Id) -> &mut Extent {
        &mut self.nodes[id.0.get() as usize]
    }
}

impl Extents {
    /// Small blocks get the offsets below `boundary`, and large ones the rest up to `end`.
    pub fn new(boundary: u64, end: u64) -> Self {
        let hole = |class, start, end| Extent {
            start,
            end,
            stream_or_freed: 0,
            prev: None,
            next: None,
            bin_prev: None,
            bin_next: None,
            list: FreeList::HOLES,
            padding: 0,
            class,
            taken: false,
        };
        let (small, large) = (hole(Class::Small, 0, boundary), hole(Class::Large, boundary, end));
        let pages = (end / PAGE) as usize + 1;
        let mut extents = Extents {
            nodes: vec![small, small, large],
            vacant: None,
            bins: Vec::new(),
            first: [Id(NonZeroU32::MIN), Id(NonZeroU32::MIN.saturating_add(1))],
            hints: vec![0; pages],
            hinted: vec![0; pages.div_ceil(64)],
        };
        for _ in 0..FreeList::FIRST_STREAM.0 {
            extents.add_list();
        }
        for id in extents.first {
            extents.link(id);
        }
        extents
    }

    pub fn add_list(&mut self) -> FreeList {
        self.bins.push([Bins::new(), Bins::new()]);
        FreeList(self.bins.len() as u32 - 1)
    }

    /// The lists whose extents may not have settled.
    pub fn pending_lists(&self) -> impl Iterator<Item = FreeList> + use<> {
        (FreeList::UNOWNED.0..self.bins.len() as u32).map(FreeList)
    }

    pub fn table_bytes(&self) -> usize {
        self.nodes.capacity() * size_of::<Extent>() + size_of_val(&self.bins[..])
    }

    pub fn has_free(&self, list: FreeList) -> bool {
        self.bins[list.0 as usize].iter().any(|bins| !bins.is_empty())
    }

    /// A free extent of at least `len` bytes, which starts below `ceiling`.
    ///
    /// It is the first close fit. With `compare`, unless that is exact, it is the shortest of a few,
    /// an idle island being the last choice.
    #[inline(always)]
    pub fn fit(
        &self,
        list: FreeList,
        class: Class,
        len: u64,
        ceiling: u64,
        compare: bool,
    ) -> Option<Id> {
        let bins = self.bins(list, class);
        if bins.is_empty() {
            return None;
        }
        let (mut best, mut best_rank, mut wanted) = (None, (true, u64::MAX), FIT_CANDIDATES);
        let mut next = Some(bin_of(len));
        // Later bins hold longer extents, which can beat only an island.
        while let Some(bin) = next
            && best_rank.0
        {
            for id in self.bin_members(bins.head(bin)).take(FIT_CANDIDATES) {
                // Only the request's own bin can hold extents that are too short.
                if self[id].len() < len || self[id].start >= ceiling {
                    continue;
                }
                if !compare || self[id].len() == len {
                    return Some(id);
                }
                let rank = (self.holes_beside(id) == 2, self[id].len());
                if rank < best_rank {
                    (best, best_rank) = (Some(id), rank);
                }
                wanted -= 1;
                if wanted == 0 {
                    return best;
                }
            }
            next = bins.first_from(bin + 1);
        }
        best
    }

    /// How many of an extent's two neighbours are holes.
    #[inline]
    pub fn holes_beside(&self, id: Id) -> u8 {
        let is_hole = |other: Option<Id>| other.is_none_or(|other| self[other].is_hole());
        u8::from(is_hole(self[id].prev)) + u8::from(is_hole(self[id].next))
    }

    #[inline]
    pub fn is_taken(&self, id: Option<Id>) -> bool {
        id.is_some_and(|id| self[id].taken)
    }

    /// A list's free extents from about `len` bytes upwards.
    pub fn ascending(&self, list: FreeList, class: Class, len: u64) -> impl Iterator<Item = Id> {
        let bins = self.bins(list, class);
        successors(bins.first_from(bin_of(len)), |bin| bins.first_from(bin + 1))
            .flat_map(|bin| self.bin_members(bins.head(bin)))
    }

    pub fn descending(&self, list: FreeList, class: Class) -> impl Iterator<Item = Id> {
        let bins = self.bins(list, class);
        successors(bins.last(), |&bin| bins.last_before(bin))
            .flat_map(|bin| self.bin_members(bins.head(bin)))
    }

    /// Every extent of a class, by address.
    pub fn in_order(&self, class: Class) -> impl Iterator<Item = Id> {
        successors(Some(self.first[class as usize]), |&id| self[id].next)
    }

    /// The free, backed extent that covers the whole page at `offset`.
    pub fn idle_extent(&mut self, offset: u64) -> Option<Id> {
        let id = self.free_pages_below(offset)?;
        (!self[id].is_hole() && self[id].whole_pages().contains(&offset)).then_some(id)
    }

    /// The extent in which `offset` lies, unless it is far from any free page.
    pub fn containing(&mut self, class: Class, offset: u64) -> Option<Id> {
        let below = self.free_pages_below(offset).filter(|&id| self[id].class == class);
        let onwards = successors(below.or(Some(self.first[class as usize])), |&id| self[id].next);
        onwards.take(LONGEST_WALK).find(|&id| offset < self[id].end)
    }

    /// The last extent that is not taken, and whose first whole page is not above `offset`.
    fn free_pages_below(&mut self, offset: u64) -> Option<Id> {
        let page = (offset / PAGE) as usize;
        let mut mask = u64::MAX >> (63 - page % 64);
        for word in (0..=page / 64).rev() {
            while let Some(bit) = (self.hinted[word] & mask).checked_ilog2() {
                let hinted = word * 64 + bit as usize;
                let id = Id(NonZeroU32::new(self.hints[hinted])?);
                let pages = self[id].whole_pages();
                if !self[id].taken && !pages.is_empty() && pages.start == hinted as u64 * PAGE {
                    return Some(id);
                }
                self.hinted[word] &= !(1 << bit);
            }
            mask = u64::MAX;
        }
        None
    }

    /// Takes `range` out of the free extent `id`. What is left on either side stays as it was.
    #[inline(always)]
    pub fn take(&mut self, mut id: Id, range: Range<u64>) -> Id {
        debug_assert!(self[id].start <= range.start && range.end <= self[id].end);
        self.unlink(id);
        if self[id].start < range.start {
            let before = id;
            id = self.split(before, range.start);
            self.link(before);
        }
        if range.end < self[id].end {
            let after = self.split(id, range.end);
            self.link(after);
        }
        self[id].taken = true;
        id
    }

    /// Frees a taken extent into `list`, merging it with neighbours in that list.
    #[inline(always)]
    pub fn put(&mut self, mut id: Id, list: FreeList, mut freed: Epoch) {
        let mergeable = |this: &Self, other: Option<Id>| {
            other.filter(|&other| !this[other].taken && this[other].list == list)
        };
        if let Some(next) = mergeable(self, self[id].next) {
            self.unlink(next);
            freed = freed.max(self[next].freed());
            self.join(id, next);
        }
        if let Some(prev) = mergeable(self, self[id].prev) {
            self.unlink(prev);
            freed = freed.max(self[prev].freed());
            self.join(prev, id);
            id = prev;
        }
        let extent = &mut self[id];
        (extent.taken, extent.list, extent.stream_or_freed) = (false, list, freed);
        self.link(id);
    }

    /// Moves the extents that were freed by `fence` from one list to another.
    pub fn transfer(&mut self, from: FreeList, to: FreeList, fence: Epoch) {
        let free = Class::ALL.into_iter().flat_map(|class| self.descending(from, class));
        for id in free.filter(|&id| self[id].freed() <= fence).collect::<Vec<_>>() {
            self.unlink(id);
            self.put(id, to, if to == FreeList::SETTLED { 0 } else { self[id].freed() });
        }
    }

    /// Cuts an extent that is in no bin at `offset`, and returns the upper part.
    #[inline(always)]
    pub fn split(&mut self, id: Id, offset: u64) -> Id {
        let upper = Extent { start: offset, prev: Some(id), ..self[id] };
        let new = match self.vacant {
            Some(new) => {
                self.vacant = self[new].next;
                self[new] = upper;
                new
            }
            None => self.push(upper),
        };
        if let Some(next) = upper.next {
            self[next].prev = Some(new);
        }
        let lower = &mut self[id];
        (lower.end, lower.next) = (offset, Some(new));
        new
    }

    /// Absorbs `upper` into the extent just below it. Neither may be in a bin.
    #[inline(always)]
    pub fn join(&mut self, lower: Id, upper: Id) {
        let Extent { end, next, .. } = self[upper];
        (self[lower].end, self[lower].next) = (end, next);
        if let Some(next) = next {
            self[next].prev = Some(lower);
        }
        // Marked as taken, so that no stale hint believes it.
        (self[upper].taken, self[upper].next) = (true, self.vacant);
        self.vacant = Some(upper);
    }

    #[cold]
    fn push(&mut self, extent: Extent) -> Id {
        let index = u32::try_from(self.nodes.len()).ok().and_then(NonZeroU32::new);
        if self.nodes.len() == self.nodes.capacity() {
            // Doubling would leave up to half of the pool's largest table unused.
            self.nodes.reserve_exact(self.nodes.len() / 4 + 16);
        }
        self.nodes.push(extent);
        Id(index.expect("a card holds fewer than 2^32 blocks of 512 bytes"))
    }

    fn bins(&self, list: FreeList, class: Class) -> &Bins<Id> {
        &self.bins[list.0 as usize][class as usize]
    }

    fn bin_members(&self, head: Option<Id>) -> impl Iterator<Item = Id> {
        successors(head, |&id| self[id].bin_next)
    }

    /// Writing to the placeholder is harmless, and saves a branch that churn would mispredict.
    #[inline(always)]
    fn or_placeholder(&mut self, id: Option<Id>) -> &mut Extent {
        &mut self.nodes[id.map_or(0, |id| id.0.get() as usize)]
    }

    #[inline(always)]
    fn link(&mut self, id: Id) {
        let extent = self[id];
        let bin = bin_of(extent.len());
        let bins = &mut self.bins[extent.list.0 as usize][extent.class as usize];
        let head = bins.head(bin);
        bins.set_head(bin, Some(id));
        (self[id].bin_prev, self[id].bin_next) = (None, head);
        self.or_placeholder(head).bin_prev = Some(id);
        // Without a branch, which churn would mispredict.
        let (pages, spare) = (extent.whole_pages(), self.hints.len() - 1);
        let page = select_unpredictable(pages.is_empty(), spare, (pages.start / PAGE) as usize);
        self.hints[page] = id.0.get();
        self.hinted[page / 64] |= 1 << (page % 64);
    }

    #[inline(always)]
    fn unlink(&mut self, id: Id) {
        let extent = self[id];
        debug_assert!(!extent.taken);
        self.or_placeholder(extent.bin_next).bin_prev = extent.bin_prev;
        match extent.bin_prev {
            Some(prev) => self[prev].bin_next = extent.bin_next,
            None => self.bins[extent.list.0 as usize][extent.class as usize]
                .set_head(bin_of(extent.len()), extent.bin_next),
        }
    }

    /// Panics unless the lists, the bins and the hints agree.
    pub fn validate(&mut self) {
        let mut nodes = 1 + successors(self.vacant, |&id| self[id].next).count();
        for class in Class::ALL {
            let ids: Vec<Id> = self.in_order(class).collect();
            nodes += ids.len();
            for pair in ids.windows(2) {
                let (lower, upper) = (self[pair[0]], self[pair[1]]);
                assert_eq!((lower.end, upper.prev), (upper.start, Some(pair[0])));
                assert!(lower.taken || upper.taken || lower.list != upper.list, "unmerged");
            }
            let mut free = 0;
            for id in ids {
                let extent = self[id];
                assert!(extent.start < extent.end && extent.class == class);
                if extent.is_hole() {
                    assert_eq!(extent.whole_pages(), extent.start..extent.end);
                } else if let Some(page) = extent.whole_pages().next_back() {
                    let found = self.idle_extent(page / PAGE * PAGE);
                    assert_eq!(found, (!extent.taken).then_some(id));
                }
                if !extent.taken {
                    free += 1;
                    let head = self.bins(extent.list, class).head(bin_of(extent.len()));
                    assert!(self.bin_members(head).any(|other| other == id), "not in its bin");
                }
            }
            let lists = (0..self.bins.len() as u32).map(FreeList);
            let binned: usize = lists.map(|list| self.descending(list, class).count()).sum();
            assert_eq!(binned, free);
        }
        assert_eq!(nodes, self.nodes.len(), "a node leaked");
    }
}
