//! Finding room, on the card and on the host.

use std::time::Duration;

use vramp_pool::{
    ALIGNMENT, Block, Class, Device, Direction, DriverError, Effort, Link, Measure, PAGE, Use,
};

use super::Pager;
use crate::clearing::{self, Clearing, Occupant, Stretch, Way};
use crate::plan::{Id, State};
use crate::storages::Storages;
use crate::table::Entry;

/// Host pages go back when the card has had room for this long, or for the second figure for each
/// GiB of them. Creating a GiB takes 0.3 s, so a rare long batch then costs at most 3% for that.
const KEEP_HOST_PAGES: Duration = Duration::from_secs(5);
const KEEP_EACH_GIB: Duration = Duration::from_secs(10);

/// A storage that is needed in this many operators costs twice as much to evict as a distant one.
const NEAR: f32 = 64.0;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Urgency {
    /// The program can't go on without it.
    Needed,
    /// It may cost no wait, and evict only what the plan has given up.
    Early,
}

impl<C: Device, H: Link, S: Storages> Pager<C, H, S> {
    /// Gives `bytes` of the card's pages back to the driver, as far as paging can free them.
    pub fn vacate(&mut self, bytes: u64, stream: u64) -> Result<(), DriverError> {
        self.on_stream(stream, false, |this| {
            if !this.may_move(Urgency::Needed)? {
                return Ok(());
            }
            let goal = this.card.stats().own(Measure::HeldBytes).saturating_sub(bytes);
            while this.card.idle_bytes() < bytes && this.evict_cheapest(Urgency::Needed)? {}
            this.transfers.prepare_to_map(this.host.device_mut())?;
            this.card.trim(goal.saturating_sub(this.card.stats().own(Measure::AllocatedBytes)))?;
            this.measure_ceiling()
        })
    }

    /// A new block on the card.
    #[inline]
    pub(super) fn place(
        &mut self,
        bytes: u64,
        urgency: Urgency,
    ) -> Result<Option<Block>, DriverError> {
        let effort = if self.is_short() { Effort::Fit } else { Effort::Move };
        match self.card.try_allocate(bytes, self.transfers.current().id, effort)? {
            None if bytes <= self.card.device().capacity() => self.make_room(bytes, urgency),
            // The caller may split it between the card and the host, by the room that each has.
            None => self.measure_ceiling().map(|()| None),
            block => Ok(block),
        }
    }

    #[cold]
    fn make_room(&mut self, bytes: u64, urgency: Urgency) -> Result<Option<Block>, DriverError> {
        let (len, stream) = (bytes.max(1).next_multiple_of(ALIGNMENT), self.transfers.current().id);
        if !self.is_short() {
            self.measure_ceiling()?;
            if self.card.may_gain_by_waiting()
                && self.unallocated() >= len
                && self.may_move(Urgency::Needed)?
                && let Some(block) = self.card.try_allocate(bytes, stream, Effort::Wait)?
            {
                return Ok(Some(block));
            }
            (self.short_at, self.is_learning) = (Some(self.host.device().now()), true);
            self.card.disable_placement_cache();
        }
        if self.room_to_grow() >= len.clamp(PAGE, 16 * PAGE) {
            match self.card.try_allocate(bytes, stream, Effort::Grow)? {
                None => self.measure_ceiling()?,
                block => return Ok(block),
            }
        }
        let last_effort = if urgency == Urgency::Needed { Effort::Wait } else { Effort::Fit };
        if !self.may_move(urgency)? {
            // Waiting for the GPU could be waiting for a peer.
            return self.card.try_allocate(bytes, stream, last_effort.min(Effort::Move));
        }
        if len > self.unallocated() + self.pageable_if_below(len) {
            return Ok(None);
        }
        loop {
            while self.unallocated() < len && self.evict_cheapest(urgency)? {}
            if let Some(block) = self.card.try_allocate(bytes, stream, Effort::Fit)? {
                return Ok(Some(block));
            }
            let may_remap =
                urgency == Urgency::Needed && self.card.idle_bytes() + self.room_to_grow() >= len;
            let remap = self.transfers.costs.remap(len) + self.transfers.backlog(Direction::ToHost);
            let clearing =
                (Class::of(len) == Class::Large).then(|| self.find_clearing(len, urgency));
            match clearing.flatten().filter(|clearing| !may_remap || clearing.cost <= remap) {
                Some(clearing) if self.clear(&clearing)? => {
                    return Ok(self.card.allocate_at(clearing.address, bytes, stream));
                }
                // A storage turned out to be pinned or busy, or the host is full.
                Some(_) => continue,
                None => {}
            }
            if may_remap {
                if Class::of(len) == Class::Large {
                    self.transfers.prepare_to_map(self.host.device_mut())?;
                }
                if let Some(block) = self.card.try_allocate(bytes, stream, Effort::Move)? {
                    return Ok(Some(block));
                }
            }
            let may_wait = may_remap && self.card.may_gain_by_waiting();
            if may_wait && let Some(block) = self.card.try_allocate(bytes, stream, Effort::Wait)? {
                return Ok(Some(block));
            }
            if !self.evict_cheapest(urgency)? {
                return self.card.try_allocate(bytes, stream, last_effort);
            }
        }
    }

    fn room_to_grow(&self) -> u64 {
        self.ceiling.saturating_sub(self.card.stats().own(Measure::HeldBytes))
    }

    /// The bytes of the host's share that no block has.
    pub fn host_room(&self) -> u64 {
        let stats = self.host.stats();
        stats.own(Measure::HeldBytes) + self.host.room_under_cap()
            - stats.own(Measure::AllocatedBytes)
    }

    /// The same for the card, as far as its ceiling is known.
    pub fn unallocated(&self) -> u64 {
        let stats = self.card.stats();
        stats.own(Measure::HeldBytes) + self.room_to_grow() - stats.own(Measure::AllocatedBytes)
    }

    /// What could make way. It is counted exactly only for a request that may be hopeless.
    fn pageable_if_below(&self, len: u64) -> u64 {
        if len > self.table.card_bytes() / 4 {
            self.pageable_bytes()
        } else {
            self.table.card_bytes()
        }
    }

    fn is_movable(&self, entry: &Entry<S::Handle>) -> bool {
        entry.holders == 0 && entry.card().is_some() && entry.busy_at != Some(self.calls)
    }

    /// In microseconds: the wait for its block, and the link's time to bring it back.
    fn eviction_cost(&self, id: Id, entry: &Entry<S::Handle>, urgency: Urgency) -> f32 {
        let transfers = &self.transfers;
        let wait = match entry.state {
            State::Dirty => {
                let copy = transfers.costs.transfer(Direction::ToHost, entry.bytes);
                transfers.backlog(Direction::ToHost) + copy
            }
            _ => transfers.delay(entry.ticket.as_ref()),
        };
        match urgency {
            Urgency::Early if wait > 0.0 || !entry.is_leaving => f32::INFINITY,
            _ if entry.is_leaving => wait,
            _ => {
                let nearness = NEAR / self.predictor.distance(id).max(1) as f32;
                wait + transfers.costs.transfer(Direction::ToCard, entry.bytes) * (1.0 + nearness)
            }
        }
    }

    /// Returns false if nothing can leave.
    fn evict_cheapest(&mut self, urgency: Urgency) -> Result<bool, DriverError> {
        loop {
            // The plan's choices are in the order of their copies.
            let planned = self.follower.next_leaving(&self.table);
            let planned = planned.filter(|&id| self.is_movable(&self.table[id]));
            let cheapest = || {
                let movable = self.table.iter().filter(|(_, entry)| self.is_movable(entry));
                let prices = movable.map(|(id, entry)| {
                    // The link's backlog would make every large storage look cheap.
                    let backlog = if entry.state == State::Dirty {
                        self.transfers.backlog(Direction::ToHost)
                    } else {
                        0.0
                    };
                    ((self.eviction_cost(id, entry, urgency) - backlog) / entry.bytes as f32, id)
                });
                prices.min_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1))).map(|(_, id)| id)
            };
            let victim =
                if urgency == Urgency::Needed { planned.or_else(cheapest) } else { planned };
            let Some(id) =
                victim.filter(|&id| self.eviction_cost(id, &self.table[id], urgency).is_finite())
            else {
                return Ok(false);
            };
            if self.evict_or_pass_over(id)? {
                return Ok(true);
            }
        }
    }

    /// A storage that can't leave is not tried again during this call.
    pub(super) fn evict_or_pass_over(&mut self, id: Id) -> Result<bool, DriverError> {
        let has_left = self.evict(id)?;
        if !has_left && self.table.get(id).is_some() {
            self.table[id].is_leaving = false;
            self.table[id].busy_at = Some(self.calls);
        }
        Ok(has_left)
    }

    fn find_clearing(&self, len: u64, urgency: Urgency) -> Option<Clearing> {
        let stretches = self.card.large_layout(self.transfers.current().id);
        let layout = stretches.map(|(address, len, used)| {
            let storage = || {
                let id = self.table.at(address).filter(|&id| self.is_movable(&self.table[id]))?;
                let entry = &self.table[id];
                let delay = self.transfers.delay(entry.ticket.as_ref());
                let eviction = self.eviction_cost(id, entry, urgency);
                (urgency == Urgency::Needed || delay == 0.0).then_some(Occupant::Storage {
                    id,
                    delay,
                    eviction,
                })
            };
            let occupant = match used {
                Use::Free => Occupant::Nobody,
                Use::Taken => storage().unwrap_or(Occupant::Barrier),
                Use::Unusable => Occupant::Barrier,
            };
            Stretch { address, len, occupant }
        });
        let clearing = clearing::cheapest(&layout.collect::<Vec<_>>(), len, &self.transfers.costs)?;
        // An early fetch hides at most its own time, and often much less.
        let worth = self.transfers.costs.transfer(Direction::ToCard, len) / 4.0;
        (urgency == Urgency::Needed || clearing.cost <= worth).then_some(clearing)
    }

    /// Returns false if some storage did not make way.
    fn clear(&mut self, clearing: &Clearing) -> Result<bool, DriverError> {
        for &(id, way) in &clearing.steps {
            let has_made_way = match way {
                Way::Evict => self.evict_or_pass_over(id)?,
                Way::MoveTo(address) => self.relocate(id, address)?,
            };
            if !has_made_way {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// A new block on the host. Those of storages that are on the card too make way for it.
    pub(super) fn place_on_host(&mut self, bytes: u64) -> Result<Option<Block>, DriverError> {
        let stream = self.transfers.current().id;
        if let Some(block) = self.host.try_allocate(bytes, stream, Effort::Fit)? {
            return Ok(Some(block));
        }
        let is_alone = self.may_move(Urgency::Early)?;
        let spare =
            |entry: &Entry<_>| !entry.is_away() && !entry.is_leaving && entry.host.is_some();
        let spares = self.table.iter().filter(|(_, entry)| spare(entry));
        let mut spares: Vec<_> =
            spares.map(|(id, entry)| (entry.state == State::Dirty, id, entry.size())).collect();
        let unused = self.host_room();
        if bytes > spares.iter().fold(unused, |sum, &(.., size)| sum + size) {
            return Ok(None);
        }
        if is_alone {
            self.transfers.prepare_to_map(self.host.device_mut())?;
        }
        if let Some(block) = self.host.try_allocate(bytes, stream, Effort::Grow)? {
            return Ok(Some(block));
        }
        spares.sort_unstable();
        while let Some((_, id, _)) = spares.pop() {
            self.drop_spare(id);
            if let Some(block) = self.host.try_allocate(bytes, stream, Effort::Fit)? {
                return Ok(Some(block));
            }
        }
        self.host.try_allocate(bytes, stream, if is_alone { Effort::Wait } else { Effort::Move })
    }

    /// Gives host pages back once the card has had room for a while.
    #[inline]
    pub(super) fn shed_if_unneeded(&mut self) -> Result<(), DriverError> {
        let Some(short_at) = self.short_at else { return Ok(()) };
        let held = self.host.stats().own(Measure::HeldBytes);
        let kept = KEEP_HOST_PAGES.max(KEEP_EACH_GIB * (held >> 30) as u32);
        if self.host.device().now() < short_at + kept || self.is_capturing {
            return Ok(());
        }
        let on_card = self.table.iter().filter(|(_, entry)| !entry.is_away());
        on_card
            .map(|(id, _)| id)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|id| self.drop_spare(id));
        // The pages whose work has not been seen to finish go at a later allocation.
        self.host.shed(0, self.transfers.current().id)?;
        if self.host.idle_bytes() == 0 {
            self.short_at = None;
        }
        Ok(())
    }
}
