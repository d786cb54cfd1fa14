//! Giving the card's pages to long-lived blocks that were put on the host.
//!
//! Any code may know such a block's address, so the address stays, and the pages under it change.
//! The new pages are those of a *shadow*: an ordinary block of the card's pool, which is freed when
//! the host's pool has let go of them all.

use std::collections::BTreeSet;

use rustc_hash::{FxHashMap, FxHashSet};

use super::saved::Place;
use super::{Link, Spill, Storages};
use crate::PAGE;
use crate::blocks::Block;
use crate::device::{Device, DriverError, Handle};
use crate::pool::Pool;
use crate::request::Effort;
use crate::stats::Measure;

/// A shadow wastes one page on alignment, and stays whole while any of its pages is in use.
const PAGES_PER_SHADOW: usize = 64;

/// Blocks of unknown use get this much even of a full card. It is meant for libraries' workspaces.
const ALWAYS_RESCUED: u64 = 128 << 20;

#[derive(Default)]
pub(super) struct Stranded {
    /// Host blocks that were alive at the last safe point, and whether they have been rescued.
    survivors: FxHashMap<u64, bool>,
    /// For each lent page, its shadow's address.
    lent: FxHashMap<Handle, u64>,
    /// For each shadow, how many of its pages are lent.
    shadows: FxHashMap<u64, usize>,
    /// A rescued block has been freed, so some of the card's pages may be idle among the host's.
    freed: bool,
    /// The most that was allocated on the card since the last safe point.
    card_peak: u64,
}

impl Stranded {
    pub fn note_card(&mut self, allocated: u64) {
        self.card_peak = self.card_peak.max(allocated);
    }

    pub fn note_free(&mut self, address: u64) {
        self.freed |= self.survivors.remove(&address) == Some(true);
    }

    pub fn take_freed(&mut self) -> bool {
        std::mem::take(&mut self.freed)
    }

    pub fn shadow_bytes(&self) -> u64 {
        self.lent.len() as u64 * PAGE
    }

    /// Frees the shadows whose pages have all come back.
    pub fn settle(&mut self, card: &mut Pool<impl Device>, host: &mut Pool<impl Device>) {
        for page in host.take_returned() {
            let shadow = self.lent.remove(&page).expect("a returned page was lent");
            let lent = self.shadows.entry(shadow).and_modify(|lent| *lent -= 1).or_default();
            if *lent == 0 {
                self.shadows.remove(&shadow);
                card.free(shadow).expect("a shadow is allocated");
            }
        }
    }
}

fn pages_under(block: &Block) -> impl Iterator<Item = u64> + use<> {
    (block.address / PAGE * PAGE..block.address + block.size).step_by(PAGE as usize)
}

impl<H: Device, S: Storages> Spill<H, S> {
    /// Whether [`Spill::rescue`] could have anything to do.
    pub fn has_stranded(&self) -> bool {
        let rescued = self.stranded.survivors.values().filter(|&&rescued| rescued).count();
        self.host.stats().own(Measure::AllocatedBlocks) > rescued as u64
    }

    /// A safe point: no thread may submit work that uses a host block until this returns.
    ///
    /// The blocks at `hot` are used in every step, and move if they fit now. Others move once they
    /// have outlived a safe point, into room that was not needed since. Those at `shared` are
    /// mapped by other processes, and never move.
    pub fn rescue(
        &mut self,
        card: &mut Pool<impl Link>,
        hot: &FxHashSet<u64>,
        shared: &[u64],
        stream: u64,
    ) -> Result<(), DriverError> {
        if !self.transfers.are_possible(card, stream)? {
            return Ok(());
        }
        self.measure_ceiling(card)?;
        let fixed = shared.iter().filter_map(|&address| self.host.lookup(address).ok());
        let fixed: FxHashSet<u64> = fixed.flat_map(|block| pages_under(&block)).collect();
        let mut fits = self.unallocated(card);
        let peak = std::mem::take(&mut self.stranded.card_peak);
        let always = ALWAYS_RESCUED.saturating_sub(self.stranded.shadow_bytes());
        let mut unneeded = self.ceiling.saturating_sub(peak).max(always);
        let (mut pages, mut chosen) = (BTreeSet::new(), Vec::new());
        for block in self.stranded_blocks(hot) {
            let room = if hot.contains(&block.address) { fits } else { fits.min(unneeded) };
            if block.size < room && pages_under(&block).all(|page| !fixed.contains(&page)) {
                (fits, unneeded) = (fits - block.size, unneeded.saturating_sub(block.size));
                pages.extend(pages_under(&block).filter(|&page| !self.host.is_foreign(page)));
                chosen.push(block);
            }
        }
        let pages: Vec<u64> = pages.into_iter().collect();
        let runs = pages.chunk_by(|lower, upper| lower + PAGE == *upper);
        for run in runs.flat_map(|run| run.chunks(PAGES_PER_SHADOW)) {
            if !self.move_to_card(card, run, stream)? {
                break;
            }
        }
        for block in chosen {
            let is_rescued = pages_under(&block).all(|page| self.host.is_foreign(page));
            self.stranded.survivors.insert(block.address, is_rescued);
        }
        Ok(())
    }

    /// Those that may move now, the hot ones first and then the smallest. Notes the others.
    fn stranded_blocks(&mut self, hot: &FxHashSet<u64>) -> Vec<Block> {
        let paged = [Place::Host, Place::Both].into_iter().flat_map(|p| self.saved.oldest_first(p));
        let paged: FxHashSet<u64> = paged
            .flat_map(|saved| [Some(saved.block), saved.spare.as_ref().map(|spare| spare.block)])
            .filter_map(|block| Some(block?.address))
            .collect();
        let mut blocks = Vec::new();
        for block in self.host.allocated().filter(|block| !paged.contains(&block.address)) {
            let seen = self.stranded.survivors.get(&block.address).copied();
            self.stranded.survivors.insert(block.address, seen == Some(true));
            if seen.map_or(hot.contains(&block.address), |rescued| !rescued) {
                blocks.push(block);
            }
        }
        blocks.sort_by_key(|block| (!hot.contains(&block.address), block.size, block.address));
        blocks
    }

    /// Moves a run of adjacent pages. Returns false if there is no room, or no way to copy.
    fn move_to_card(
        &mut self,
        card: &mut Pool<impl Link>,
        run: &[u64],
        stream: u64,
    ) -> Result<bool, DriverError> {
        let bytes = run.len() as u64 * PAGE;
        let Some(shadow) = card.try_allocate(bytes + PAGE, stream, Effort::Move)? else {
            return Ok(false);
        };
        let first = shadow.address.next_multiple_of(PAGE);
        let mut lent = 0;
        let mut replace = || {
            if !self.transfers.follow_all_work(card)? {
                return Ok(false);
            }
            let copied = self.transfers.start(card, (first, run[0], bytes))?.copied;
            // The copy ran after all other work, so once it is over nothing uses these pages.
            let finished = self.transfers.wait(card, &copied, stream);
            card.device_mut().recycle(copied);
            if !finished? {
                return Ok(false);
            }
            let pages = card.pages_of(shadow.address).expect("the shadow is allocated");
            for (&address, &page) in run.iter().zip(&pages[usize::from(first > shadow.address)..]) {
                let replaced = self.host.replace_page(address, page);
                if self.host.is_foreign(address) {
                    self.stranded.lent.insert(page, shadow.address);
                    lent += 1;
                }
                replaced?;
            }
            Ok(true)
        };
        let result = replace();
        self.totals.rescued_bytes += lent as u64 * PAGE;
        if lent > 0 {
            self.stranded.shadows.insert(shadow.address, lent);
        } else {
            self.free_behind_copy(card, shadow);
        }
        result
    }
}
