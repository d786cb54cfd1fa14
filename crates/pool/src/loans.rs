//! `record_stream`: a block lent to other streams stays taken, after its free, until they have
//! finished the work that was queued at that moment.

use std::collections::{BTreeMap, VecDeque};

use rustc_hash::FxHashMap;

use crate::device::{Device, DriverError, Event, Stream};
use crate::extents::Id;

#[derive(Default)]
pub(crate) struct Loans {
    /// For each lent block, the streams that have not finished with it.
    borrowers: FxHashMap<Id, Vec<Stream>>,
    /// Freed blocks that lack an event: a capture was under way, or the driver failed.
    unrecorded: Vec<(Id, Stream)>,
    /// A queue for each stream, so that a slow one doesn't hold up the others. None is empty.
    recorded: BTreeMap<Stream, VecDeque<(Id, Event)>>,
}

impl Loans {
    pub fn lend(&mut self, block: Id, stream: Stream) {
        let streams = self.borrowers.entry(block).or_default();
        if !streams.contains(&stream) {
            streams.push(stream);
        }
    }

    /// Ends the loans of a block that is still allocated, and returns who had them.
    pub fn recall(&mut self, block: Id) -> Vec<Stream> {
        self.borrowers.remove(&block).unwrap_or_default()
    }

    /// Notes a free. If the block is lent, returns true, and `poll` will hand it back later.
    #[inline]
    pub fn hold_back(&mut self, block: Id) -> bool {
        let Some(streams) = self.borrowers.get(&block) else { return false };
        self.unrecorded.extend(streams.iter().map(|&stream| (block, stream)));
        true
    }

    #[inline]
    pub fn any_outstanding(&self) -> bool {
        !self.unrecorded.is_empty() || !self.recorded.is_empty()
    }

    /// Gives each freed block its events. A stream that is being captured is left for later.
    pub fn record(&mut self, device: &mut impl Device) -> Result<(), DriverError> {
        for index in (0..self.unrecorded.len()).rev() {
            let (block, stream) = self.unrecorded[index];
            if !device.is_capturing(stream)? {
                let event = device.record(stream)?;
                self.recorded.entry(stream).or_default().push_back((block, event));
                self.unrecorded.swap_remove(index);
            }
        }
        Ok(())
    }

    /// Appends the blocks that every borrower has finished with. They stand even after an error.
    pub fn poll(
        &mut self,
        device: &mut impl Device,
        returned: &mut Vec<Id>,
    ) -> Result<(), DriverError> {
        self.record(device)?;
        let result = self.recorded.iter_mut().try_for_each(|(stream, queue)| {
            while let Some((_, event)) = queue.front()
                && device.is_done(event)?
                && let Some((block, event)) = queue.pop_front()
            {
                device.recycle(event);
                let streams = self.borrowers.entry(block).or_default();
                streams.retain(|other| other != stream);
                if streams.is_empty() {
                    self.borrowers.remove(&block);
                    returned.push(block);
                }
            }
            Ok(())
        });
        self.recorded.retain(|_, queue| !queue.is_empty());
        result
    }

    /// Waits for every borrower, so that the next `poll` returns all freed blocks.
    pub fn wait(&mut self, device: &mut impl Device) -> Result<(), DriverError> {
        self.record(device)?;
        let mut gpus: Vec<_> = self.recorded.keys().map(|stream| stream.gpu).collect();
        gpus.dedup();
        gpus.into_iter().try_for_each(|gpu| device.synchronize(gpu))
    }
}
