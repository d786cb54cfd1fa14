//! Note [Stream order]
//!
//! PyTorch promises only that a freed block is reused on the stream that allocated it. Programs
//! lean on this: one may use a block on a side stream, free it, and only then order the two
//! streams. So before freed memory goes to another stream, or an address is unmapped, all work
//! submitted before the free must have finished on *every* stream, of this GPU and of its peers.
//!
//! A fence is an event over all those streams. Each free is stamped with the number of the next
//! fence, and has *settled* once that fence is done. Fences are polled and never queued on a
//! stream: a wait queued behind a collective could deadlock.

use std::collections::VecDeque;

use crate::device::{Device, DriverError, Event, Gpu};

pub(crate) type Epoch = u64;

/// Beyond this, the GPU is so far behind that finer fences would tell nothing new.
const MOST_IN_FLIGHT: usize = 256;

pub(crate) struct Fences {
    /// The GPUs whose work may use the pool's memory.
    gpus: Vec<Gpu>,
    /// The fence that will cover work submitted up to now.
    next: Epoch,
    /// Every epoch up to this one has settled.
    settled: Epoch,
    /// Bytes stamped with `next`.
    unfenced: u64,
    /// In order. A fence has an event for each GPU, and only its last carries the epoch.
    in_flight: VecDeque<(Event, Option<Epoch>)>,
}

impl Fences {
    pub fn new(gpu: Gpu) -> Self {
        Fences { gpus: vec![gpu], next: 1, settled: 0, unfenced: 0, in_flight: VecDeque::new() }
    }

    /// Makes later fences wait for `gpu` too.
    pub fn cover(&mut self, gpu: Gpu) {
        if !self.gpus.contains(&gpu) {
            self.gpus.push(gpu);
        }
    }

    /// The stamp for `bytes` that are being freed now.
    pub fn stamp(&mut self, bytes: u64) -> Epoch {
        self.unfenced = self.unfenced.saturating_add(bytes);
        self.next
    }

    pub fn unfenced_bytes(&self) -> u64 {
        self.unfenced
    }

    pub fn settled(&self) -> Epoch {
        self.settled
    }

    pub fn any_in_flight(&self) -> bool {
        !self.in_flight.is_empty()
    }

    /// Starts a fence over the frees that have none yet.
    pub fn record(&mut self, device: &mut impl Device) -> Result<(), DriverError> {
        if self.unfenced == 0 || self.in_flight.len() >= MOST_IN_FLIGHT {
            return Ok(());
        }
        for (index, &gpu) in self.gpus.iter().enumerate() {
            let Some(event) = device.record_all(gpu)? else { return Ok(()) };
            self.in_flight.push_back((event, (index + 1 == self.gpus.len()).then_some(self.next)));
        }
        self.next += 1;
        self.unfenced = 0;
        Ok(())
    }

    pub fn poll(&mut self, device: &mut impl Device) -> Result<(), DriverError> {
        while let Some((event, epoch)) = self.in_flight.front()
            && device.is_done(event)?
        {
            self.settled = epoch.unwrap_or(self.settled);
            self.recycle_front(device);
        }
        Ok(())
    }

    /// Waits until every free so far has settled.
    pub fn wait(&mut self, device: &mut impl Device) -> Result<(), DriverError> {
        self.gpus.iter().try_for_each(|&gpu| device.synchronize(gpu))?;
        while self.any_in_flight() {
            self.recycle_front(device);
        }
        self.settled = self.next;
        self.next += 1;
        self.unfenced = 0;
        Ok(())
    }

    fn recycle_front(&mut self, device: &mut impl Device) {
        if let Some((event, _)) = self.in_flight.pop_front() {
            device.recycle(event);
        }
    }
}
