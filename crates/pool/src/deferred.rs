//! `record_stream`: the free of a block that other streams have used is deferred until they have
//! finished the work that was queued at that moment.
//!
//! Those streams are named to the driver only during the free. The program may destroy them next.

use std::collections::{BTreeMap, VecDeque};

use rustc_hash::FxHashMap;

use crate::device::{Device, DriverError, Event, Stream};
use crate::extents::Id;
use crate::fences::Epoch;

#[derive(Default)]
pub(crate) struct DeferredFrees {
    /// The other streams that each allocated block was recorded on.
    recorded: FxHashMap<Id, Vec<Stream>>,
    /// For each freed block, its stamp and how many of its events are not done.
    waiting: FxHashMap<Id, (Epoch, usize)>,
    /// A queue for each stream, so that a slow one doesn't hold up the others. None is empty.
    events: BTreeMap<Stream, VecDeque<(Id, Event)>>,
}

impl DeferredFrees {
    pub fn record_stream(&mut self, block: Id, stream: Stream) {
        let streams = self.recorded.entry(block).or_default();
        if !streams.contains(&stream) {
            streams.push(stream);
        }
    }

    #[inline]
    pub fn has_streams(&self, block: Id) -> bool {
        self.recorded.contains_key(&block)
    }

    pub fn take_streams(&mut self, block: Id) -> Vec<Stream> {
        self.recorded.remove(&block).unwrap_or_default()
    }

    #[inline]
    pub fn any_outstanding(&self) -> bool {
        !self.events.is_empty()
    }

    /// Records an event on each stream, after which `poll` hands the block back. Returns false, and
    /// keeps nothing, if a stream is being captured or the driver fails.
    pub fn defer(
        &mut self,
        device: &mut impl Device,
        (block, freed): (Id, Epoch),
        streams: &[Stream],
    ) -> bool {
        if streams.iter().any(|&stream| device.is_capturing(stream) != Ok(false)) {
            return false;
        }
        let events: Vec<_> = streams.iter().map_while(|&s| device.record(s).ok()).collect();
        if events.len() < streams.len() {
            events.into_iter().for_each(|event| device.recycle(event));
            return false;
        }
        self.waiting.insert(block, (freed, events.len()));
        for (&stream, event) in streams.iter().zip(events) {
            self.events.entry(stream).or_default().push_back((block, event));
        }
        true
    }

    /// Appends the blocks whose events are all done. They stand even after an error.
    pub fn poll(
        &mut self,
        device: &mut impl Device,
        finished: &mut Vec<(Id, Epoch)>,
    ) -> Result<(), DriverError> {
        let result = self.events.values_mut().try_for_each(|queue| {
            while let Some((_, event)) = queue.front()
                && device.is_done(event)?
                && let Some((block, event)) = queue.pop_front()
            {
                device.recycle(event);
                let (freed, left) = self.waiting.get_mut(&block).expect("an event has its block");
                *left -= 1;
                if *left == 0 {
                    finished.push((block, *freed));
                    self.waiting.remove(&block);
                }
            }
            Ok(())
        });
        self.events.retain(|_, queue| !queue.is_empty());
        result
    }

    /// Waits for every event, so that the next `poll` returns all freed blocks.
    pub fn wait(&self, device: &mut impl Device) -> Result<(), DriverError> {
        let mut gpus: Vec<_> = self.events.keys().map(|stream| stream.gpu).collect();
        gpus.dedup();
        gpus.into_iter().try_for_each(|gpu| device.synchronize(gpu))
    }
}
