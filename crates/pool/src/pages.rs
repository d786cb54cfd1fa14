//! Physical pages and their mappings. Every call that changes a mapping is made here, and the
//! tables change only after it has succeeded.
//!
//! A page has one *home*, the address at which blocks may use it. When it moves, the old mapping
//! stays behind as an *alias*, because queued kernels may still use that address. An alias costs
//! no memory, and lets the page move back for nothing. No other page can be mapped there until the
//! alias has settled (see Note [Stream order]) and been dropped.

use std::collections::BTreeMap;
use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::device::{Device, DriverError, Gpu, Handle};
use crate::fences::Epoch;
use crate::units::PAGE;

#[derive(Clone, Copy, Debug)]
struct Mapping {
    page: Handle,
    /// How many captures had begun or ended when it was made.
    captures: u64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Alias {
    mapping: Mapping,
    /// The fence after which nothing uses this address.
    freed: Epoch,
    /// False if granting access failed: then it can only be dropped.
    accessible: bool,
}

#[derive(Default)]
struct Page {
    home: Option<u64>,
    aliases: Vec<u64>,
}

/// Offsets are in bytes from `base`, and page-aligned.
pub(crate) struct Pages {
    base: u64,
    /// This GPU, then the peers that may reach its memory.
    gpus: Vec<Gpu>,
    pages: FxHashMap<Handle, Page>,
    homes: FxHashMap<u64, Mapping>,
    aliases: BTreeMap<u64, Alias>,
    /// Pages with no home. No unfinished work uses them.
    spare: Vec<Handle>,
    captures: u64,
    /// Where `shed_aliases` goes on from.
    cursor: u64,
}

impl Pages {
    pub fn new(base: u64, gpu: Gpu) -> Self {
        Pages {
            base,
            gpus: vec![gpu],
            pages: FxHashMap::default(),
            homes: FxHashMap::default(),
            aliases: BTreeMap::new(),
            spare: Vec::new(),
            captures: 0,
            cursor: 0,
        }
    }

    pub fn gpus(&self) -> &[Gpu] {
        &self.gpus
    }

    pub fn held_bytes(&self) -> u64 {
        self.pages.len() as u64 * PAGE
    }

    pub fn spare_count(&self) -> usize {
        self.spare.len()
    }

    pub fn alias_count(&self) -> usize {
        self.aliases.len()
    }

    /// The page whose home is `offset`.
    pub fn at(&self, offset: u64) -> Option<Handle> {
        self.homes.get(&offset).map(|mapping| mapping.page)
    }

    pub fn aliases_in(&self, range: Range<u64>) -> impl DoubleEndedIterator<Item = (u64, Alias)> {
        self.aliases.range(range).map(|(&offset, &alias)| (offset, alias))
    }

    /// The home of the page that could return to this alias without a driver call.
    pub fn home_of(&self, alias: Alias) -> Option<u64> {
        self.pages[&alias.mapping.page].home.filter(|_| alias.accessible)
    }

    /// Whether the pool may unmap this alias on its own initiative.
    ///
    /// A graph may still refer to memory that was freed after its capture. Under PyTorch's
    /// allocator that address stays mapped until the cache is emptied, so it does here too.
    pub fn is_droppable(&self, alias: Alias, settled: Epoch) -> bool {
        alias.freed <= settled && alias.mapping.captures == self.captures
    }

    /// Notes that a graph may refer to any mapping that exists now.
    pub fn note_capture(&mut self) {
        self.captures += 1;
    }

    /// Adds one spare page.
    pub fn create(&mut self, device: &mut impl Device) -> Result<(), DriverError> {
        let page = device.create()?;
        self.pages.insert(page, Page::default());
        self.spare.push(page);
        Ok(())
    }

    /// Gives the spare pages back to the driver.
    pub fn release_spare(&mut self, device: &mut impl Device) -> Result<(), DriverError> {
        while let Some(&page) = self.spare.last() {
            self.drop_aliases_of(device, page)?;
            device.release(page)?;
            self.pages.remove(&page);
            self.spare.pop();
        }
        Ok(())
    }

    fn drop_aliases_of(
        &mut self,
        device: &mut impl Device,
        page: Handle,
    ) -> Result<(), DriverError> {
        while let Some(&offset) = self.pages[&page].aliases.last() {
            self.drop_alias(device, offset)?;
        }
        Ok(())
    }

    /// Gives a spare page its home at `to`, where nothing is mapped.
    pub fn place_spare(&mut self, device: &mut impl Device, to: u64) -> Result<(), DriverError> {
        let page = *self.spare.last().expect("the caller counted the spare pages");
        let mapping = self.map(device, to, page)?;
        self.spare.pop();
        self.set_home(to, mapping);
        Ok(())
    }

    /// Moves the idle page at `from` to `to`, where only an alias of that same page may be mapped.
    pub fn relocate(
        &mut self,
        device: &mut impl Device,
        (from, freed): (u64, Epoch),
        to: u64,
    ) -> Result<(), DriverError> {
        let page = self.homes[&from].page;
        let mapping = match self.forget_alias(to) {
            Some(alias) => alias.mapping,
            None => self.map(device, to, page)?,
        };
        assert_eq!(mapping.page, page, "another page is still mapped here");
        self.leave_home(from, freed);
        self.set_home(to, mapping);
        Ok(())
    }

    /// Makes the page at `offset` spare. Its last use must have settled.
    pub fn evict(&mut self, offset: u64) {
        let page = self.leave_home(offset, 0);
        self.spare.push(page);
    }

    pub fn drop_alias(&mut self, device: &mut impl Device, offset: u64) -> Result<(), DriverError> {
        device.unmap(self.base + offset)?;
        self.forget_alias(offset);
        Ok(())
    }

    /// Drops up to `count` droppable aliases, looking at a bounded number of them.
    pub fn shed_aliases(
        &mut self,
        device: &mut impl Device,
        settled: Epoch,
        count: usize,
    ) -> Result<(), DriverError> {
        let round = self.aliases_in(self.cursor..u64::MAX).chain(self.aliases_in(0..self.cursor));
        let seen: Vec<_> = round.take(count.saturating_mul(4)).collect();
        let mut left = count;
        for (offset, alias) in seen {
            if left == 0 {
                break;
            }
            self.cursor = offset + PAGE;
            if self.is_droppable(alias, settled) {
                self.drop_alias(device, offset)?;
                left -= 1;
            }
        }
        Ok(())
    }

    /// Drops every alias. All work must have finished.
    pub fn drop_all_aliases(&mut self, device: &mut impl Device) -> Result<(), DriverError> {
        while let Some((&offset, _)) = self.aliases.first_key_value() {
            self.drop_alias(device, offset)?;
        }
        Ok(())
    }

    /// Opens every mapping, present and future, to `peer`. After a failure it may be repeated.
    pub fn add_peer(&mut self, device: &mut impl Device, peer: Gpu) -> Result<(), DriverError> {
        if !self.gpus.contains(&peer) {
            for offset in self.homes.keys().chain(self.aliases.keys()) {
                device.grant(self.base + offset, peer)?;
            }
            self.gpus.push(peer);
        }
        Ok(())
    }

    fn map(
        &mut self,
        device: &mut impl Device,
        offset: u64,
        page: Handle,
    ) -> Result<Mapping, DriverError> {
        let address = self.base + offset;
        device.map(address, page)?;
        let mapping = Mapping { page, captures: self.captures };
        let granted = self.gpus.iter().try_for_each(|&gpu| device.grant(address, gpu));
        if granted.is_err() {
            // Unmapping could fail too, so it is left to whoever next wants the address.
            self.add_alias(offset, Alias { mapping, freed: 0, accessible: false });
        }
        granted.map(|()| mapping)
    }

    fn page_mut(&mut self, page: Handle) -> &mut Page {
        self.pages.get_mut(&page).expect("a mapped page is held")
    }

    fn set_home(&mut self, offset: u64, mapping: Mapping) {
        self.homes.insert(offset, mapping);
        self.page_mut(mapping.page).home = Some(offset);
    }

    fn leave_home(&mut self, offset: u64, freed: Epoch) -> Handle {
        let mapping = self.homes.remove(&offset).expect("a backed address has a page");
        self.page_mut(mapping.page).home = None;
        self.add_alias(offset, Alias { mapping, freed, accessible: true });
        mapping.page
    }

    fn add_alias(&mut self, offset: u64, alias: Alias) {
        self.aliases.insert(offset, alias);
        self.page_mut(alias.mapping.page).aliases.push(offset);
    }

    fn forget_alias(&mut self, offset: u64) -> Option<Alias> {
        let alias = self.aliases.remove(&offset)?;
        self.page_mut(alias.mapping.page).aliases.retain(|&other| other != offset);
        Some(alias)
    }

    /// Panics unless the tables agree, and exactly the `backed` offsets are homes.
    pub fn validate(&self, backed: &[u64]) {
        assert_eq!(backed.len(), self.homes.len());
        assert_eq!(backed.len() + self.spare.len(), self.pages.len(), "a page is lost");
        for offset in backed {
            assert_eq!(self.pages[&self.homes[offset].page].home, Some(*offset));
            assert!(!self.aliases.contains_key(offset));
        }
        assert!(self.spare.iter().all(|page| self.pages[page].home.is_none()));
        for (offset, alias) in &self.aliases {
            assert!(self.pages[&alias.mapping.page].aliases.contains(offset));
        }
        let listed: usize = self.pages.values().map(|page| page.aliases.len()).sum();
        assert_eq!(listed, self.aliases.len());
    }
}
