//! Turning events that name blocks by address into a [`Trace`]. They may begin in mid-run.

use rustc_hash::FxHashMap;

use crate::error::ReadError;
use crate::model::{Event, MOST_EVENTS, MOST_LIVE_BYTES, MOST_STREAMS, Trace};

/// Marks a free that turned out to complete later.
const POSTPONED: Event = Event::Free { block: u32::MAX };
/// Set in the number of a block from before the first event, until `finish` renumbers them all.
const EARLIER: u32 = 1 << 31;

/// A block that is known from its free, or from the state at the end.
#[derive(Clone, Copy)]
pub(crate) struct Allocation {
    pub bytes: u64,
    pub stream: u64,
    pub stack: u32,
}

#[derive(Default)]
pub(crate) struct Builder {
    events: Vec<Event>,
    blocks: u32,
    earlier: Vec<Event>,
    live: FxHashMap<u64, u32>,
    /// Where the free stands, for each address whose free was requested and has not completed.
    requested: FxHashMap<u64, usize>,
    streams: FxHashMap<u64, u16>,
}

impl Builder {
    pub fn alloc(&mut self, address: u64, block: Allocation) -> Result<(), ReadError> {
        if !self.requested.is_empty() {
            self.requested.remove(&address);
        }
        if let Some(block) = self.live.insert(address, self.blocks) {
            self.push(Event::Free { block })?;
        }
        self.blocks += 1;
        let event = self.alloc_event(block)?;
        self.push(event)
    }

    /// Frees the block at `address`, and returns false if there is none.
    pub fn free(&mut self, address: u64) -> Result<bool, ReadError> {
        let Some(block) = self.live.remove(&address) else { return Ok(false) };
        self.push(Event::Free { block }).map(|()| true)
    }

    /// The free stands here, unless `complete_free` follows: a history can leave either kind out.
    pub fn request_free(&mut self, address: u64, block: Allocation) -> Result<(), ReadError> {
        self.free_or_adopt(address, block)?;
        self.requested.insert(address, self.events.len() - 1);
        Ok(())
    }

    pub fn complete_free(&mut self, address: u64, block: Allocation) -> Result<(), ReadError> {
        match self.requested.remove(&address) {
            Some(at) if at + 1 == self.events.len() => Ok(()),
            Some(at) => {
                let free = std::mem::replace(&mut self.events[at], POSTPONED);
                self.push(free)
            }
            None => self.free_or_adopt(address, block),
        }
    }

    /// Notes a block that is live at the end. If no event made it, it was there from the start.
    pub fn survivor(&mut self, address: u64, block: Allocation) -> Result<(), ReadError> {
        if !self.live.contains_key(&address) && !self.requested.contains_key(&address) {
            self.adopt(block)?;
        }
        Ok(())
    }

    /// How many events there are so far.
    pub fn position(&self) -> usize {
        self.events.len()
    }

    /// `steps` are ascending positions at which steps ended.
    pub fn finish(mut self, steps: &[usize]) -> Result<Trace, ReadError> {
        crate::steps::insert(&mut self.events, steps);
        self.events.retain(|event| *event != POSTPONED);
        let earlier_blocks = self.earlier.len();
        self.events.reserve_exact(earlier_blocks);
        self.events.splice(..0, self.earlier);
        let mut sizes = Vec::with_capacity(self.blocks as usize + earlier_blocks);
        let (mut live, mut peak) = (0u64, 0);
        for event in &mut self.events {
            match event {
                Event::Alloc { bytes, .. } => {
                    sizes.push(*bytes);
                    live = live.saturating_add(*bytes);
                    peak = peak.max(live);
                    if live > MOST_LIVE_BYTES {
                        return Err(ReadError::Limit("2 TiB live at once"));
                    }
                }
                Event::Free { block } => {
                    *block = block.checked_sub(EARLIER).unwrap_or(*block + earlier_blocks as u32);
                    live -= sizes[*block as usize];
                }
                Event::Step => {}
            }
        }
        Ok(Trace { events: self.events, peak_live_bytes: peak, earlier_blocks })
    }

    fn free_or_adopt(&mut self, address: u64, block: Allocation) -> Result<(), ReadError> {
        if self.free(address)? {
            return Ok(());
        }
        // A free's stack may be where it was freed, which says nothing of where it came from.
        let block = self.adopt(Allocation { stack: crate::stacks::NO_STACK, ..block })?;
        self.push(Event::Free { block })
    }

    fn adopt(&mut self, block: Allocation) -> Result<u32, ReadError> {
        let event = self.alloc_event(block)?;
        self.check_room()?;
        self.earlier.push(event);
        Ok(EARLIER + self.earlier.len() as u32 - 1)
    }

    fn alloc_event(&mut self, block: Allocation) -> Result<Event, ReadError> {
        let next = self.streams.len();
        if next > MOST_STREAMS {
            return Err(ReadError::Limit("4,096 streams"));
        }
        let stream = *self.streams.entry(block.stream).or_insert(next as u16);
        Ok(Event::Alloc { bytes: block.bytes, stream, stack: block.stack })
    }

    fn check_room(&self) -> Result<(), ReadError> {
        match self.events.len() + self.earlier.len() {
            MOST_EVENTS.. => Err(ReadError::Limit("100 million events")),
            _ => Ok(()),
        }
    }

    fn push(&mut self, event: Event) -> Result<(), ReadError> {
        self.check_room()?;
        self.events.push(event);
        Ok(())
    }
}
