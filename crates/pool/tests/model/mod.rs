//! A program that obeys PyTorch's stream rules, and an independent record of who owns each byte.
//!
//! The simulated device catches races and illegal calls. This model catches the rest, knowing
//! only the addresses that the pool returned and the pages that the device finds behind them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use vramp_pool::sim::SimDevice;
use vramp_pool::{ALIGNMENT, AllocError, Device, DriverError, Handle, Measure, PAGE, Pool, Stream};

use crate::mirror::Mirror;

pub const CAPACITY: u64 = 96 * PAGE;
pub const STREAMS: u64 = 4;
/// No block is allocated on this stream, and only captures use it.
const CAPTURED: Stream = Stream { gpu: 0, id: 99 };

/// How a program keeps a block safe that it used on a second stream.
#[derive(Clone, Copy, Debug)]
pub enum Ordering {
    RecordStream,
    /// The same, on a stream of its own that is destroyed after the free.
    RecordAndDestroy,
    WaitBeforeFree,
    WaitAfterFree,
}

#[derive(Clone, Debug)]
pub enum Op {
    Allocate {
        bytes: u64,
        stream: u64,
    },
    Free {
        pick: usize,
    },
    UseElsewhereAndFree {
        pick: usize,
        side: u64,
        on_peer: bool,
        ordering: Ordering,
    },
    /// Allocates, uses and frees a block on a new stream, and destroys that.
    OnPassingStream {
        bytes: u64,
    },
    Finish {
        stream: u64,
    },
    FinishAll,
    Trim {
        keep: u64,
    },
    SetCap {
        bytes: u64,
    },
    Neighbours {
        bytes: u64,
    },
    AddPeer,
    Capture(bool),
    Fail {
        after: u64,
        count: u64,
        out_of_memory: bool,
    },
}

struct Owned {
    addresses: Range<u64>,
    requested: u64,
    stream: Stream,
    pages: Vec<Handle>,
}

pub struct Model {
    pub pool: Pool<SimDevice>,
    live: Vec<Owned>,
    mirror: Mirror,
    cap: u64,
    has_peer: bool,
    /// The id of the last stream that was made to be destroyed.
    last_stream: u64,
    capturing: bool,
    /// The device's call count below which a call may fail.
    failing_until: u64,
}

pub fn injected(out_of_memory: bool) -> DriverError {
    match out_of_memory {
        true => DriverError::OutOfMemory,
        false => DriverError::Failed { call: "a test", message: "injected".into() },
    }
}

impl Model {
    pub fn new(device: SimDevice) -> Self {
        let mut pool = Pool::new(device).unwrap();
        pool.set_journal(true);
        Model {
            pool,
            live: Vec::new(),
            mirror: Mirror::default(),
            cap: CAPACITY,
            has_peer: false,
            last_stream: CAPTURED.id,
            capturing: false,
            failing_until: 0,
        }
    }

    fn device(&mut self) -> &mut SimDevice {
        self.pool.device_mut()
    }

    pub fn apply(&mut self, op: &Op) {
        let healthy = self.pool.device().call_count() >= self.failing_until;
        let held_before = self.pool.device().held_bytes();
        match *op {
            Op::Allocate { bytes, stream } => self.allocate(bytes, stream, healthy),
            Op::Free { pick } => {
                if let Some(block) = self.pick(pick) {
                    self.device().launch(block.stream, block.addresses.clone());
                    self.free(&block);
                }
            }
            Op::UseElsewhereAndFree { pick, side, on_peer, ordering } => {
                if let Some(block) = self.pick(pick) {
                    let gpu = u16::from(on_peer && self.has_peer);
                    self.use_elsewhere_and_free(&block, Stream { gpu, id: side }, ordering);
                }
            }
            Op::OnPassingStream { bytes } => {
                let (stream, count) = (self.new_stream(0), self.live.len());
                self.allocate(bytes, stream.id, healthy);
                if let Some(block) = self.live.split_off(count).pop() {
                    self.free(&block);
                }
                self.device().destroy_stream(stream);
            }
            Op::Finish { stream } => self.device().finish(Stream { gpu: 0, id: stream }),
            Op::FinishAll => self.device().finish_all(),
            Op::Trim { keep } => {
                let result = self.pool.trim(keep);
                assert!(result.is_ok() || !healthy);
                if result.is_ok() && keep == 0 && !self.capturing {
                    assert_eq!(self.pool.device().held_bytes(), self.occupied_bytes());
                }
            }
            Op::SetCap { bytes } => {
                self.cap = bytes;
                self.pool.set_cap(bytes);
            }
            Op::Neighbours { bytes } => self.device().set_neighbours(bytes),
            Op::AddPeer => {
                self.has_peer |= self.pool.add_peer(1).is_ok();
                assert!(self.has_peer || !healthy);
            }
            Op::Capture(on) => {
                self.capturing = on;
                self.pool.set_capturing(on);
                self.device().set_capturing(on.then_some(CAPTURED));
            }
            Op::Fail { after, count, out_of_memory } => {
                self.failing_until = self.pool.device().call_count() + after + count;
                self.device().fail(after, count, injected(out_of_memory));
            }
        }
        self.check(held_before);
    }

    fn new_stream(&mut self, gpu: u16) -> Stream {
        self.last_stream += 1;
        Stream { gpu, id: self.last_stream }
    }

    fn pick(&mut self, pick: usize) -> Option<Owned> {
        (!self.live.is_empty()).then(|| self.live.swap_remove(pick % self.live.len()))
    }

    fn allocate(&mut self, bytes: u64, stream: u64, healthy: bool) {
        let held_before = self.pool.device().held_bytes();
        match self.pool.allocate(bytes, stream) {
            Ok(block) => {
                assert!(block.address.is_multiple_of(ALIGNMENT));
                assert_eq!(block.size, bytes.next_multiple_of(ALIGNMENT));
                let addresses = block.address..block.address + block.size;
                let stream = Stream { gpu: 0, id: stream };
                self.device().launch(stream, addresses.clone());
                let pages = self.pages_under(&addresses);
                assert_eq!(self.pool.pages_of(block.address).unwrap(), pages);
                self.live.push(Owned { addresses, requested: bytes, stream, pages });
            }
            Err(AllocError::OutOfMemory) if healthy && !self.capturing => {
                let device = self.pool.device();
                let (held, free) = (device.held_bytes(), device.free_bytes());
                let room = free.min(self.cap.saturating_sub(held)) / PAGE * PAGE;
                let obtainable = held - self.occupied_bytes() + room;
                assert!(obtainable < bytes, "refused {bytes} with {obtainable} to be had");
                assert!(held <= held_before, "a refusal kept memory");
            }
            Err(AllocError::OutOfMemory) => {}
            Err(AllocError::OutOfAddresses) => panic!("no addresses for {bytes} bytes"),
            Err(error) => assert!(!healthy, "{error}"),
        }
        assert!(self.pool.device().held_bytes() <= held_before.max(self.cap), "passed the cap");
    }

    fn free(&mut self, block: &Owned) {
        let freed = self.pool.free(block.addresses.start).unwrap();
        assert_eq!((freed.requested, freed.stream), (block.requested, block.stream.id));
        assert!(self.pool.free(block.addresses.start).is_err(), "a second free was accepted");
    }

    fn use_elsewhere_and_free(&mut self, block: &Owned, side: Stream, ordering: Ordering) {
        let is_passing = matches!(ordering, Ordering::RecordAndDestroy);
        let side = if is_passing { self.new_stream(side.gpu) } else { side };
        self.device().wait_stream(side, block.stream);
        self.device().launch(side, block.addresses.clone());
        match ordering {
            Ordering::RecordStream | Ordering::RecordAndDestroy => {
                self.pool.record_stream(block.addresses.start, side).unwrap();
                self.free(block);
                if is_passing {
                    self.device().destroy_stream(side);
                }
            }
            Ordering::WaitBeforeFree => {
                self.device().wait_stream(block.stream, side);
                self.free(block);
            }
            Ordering::WaitAfterFree => {
                self.free(block);
                // Other streams may allocate in the gap. Only the block's own stream must not.
                let other = (block.stream.id + 1) % STREAMS;
                let healthy = self.pool.device().call_count() >= self.failing_until;
                self.allocate(block.requested, other, healthy);
                self.device().wait_stream(block.stream, side);
            }
        }
    }

    fn pages_under(&self, addresses: &Range<u64>) -> Vec<Handle> {
        let device = self.pool.device();
        let resolve = |address| {
            let page = device.resolve(address, device.gpu()).expect("an unbacked byte");
            assert!(!self.has_peer || device.resolve(address, 1) == Some(page));
            page
        };
        (addresses.start / PAGE * PAGE..addresses.end).step_by(PAGE as usize).map(resolve).collect()
    }

    /// Bytes of the pages on which a live block lies.
    fn occupied_bytes(&self) -> u64 {
        let pages = self.live.iter().flat_map(|block| &block.pages);
        pages.map(|page| page.0).collect::<BTreeSet<_>>().len() as u64 * PAGE
    }

    fn check(&mut self, held_before: u64) {
        self.pool.validate();
        let mut physical = BTreeMap::new();
        for block in &self.live {
            assert_eq!(self.pages_under(&block.addresses), block.pages, "live memory moved");
            let first = block.addresses.start / PAGE * PAGE;
            for (address, page) in (first..).step_by(PAGE as usize).zip(&block.pages) {
                let start = page.0 * PAGE + block.addresses.start.saturating_sub(address);
                let end = page.0 * PAGE + PAGE.min(block.addresses.end - address);
                assert!(physical.insert(start, end).is_none(), "two blocks share a byte");
            }
        }
        let mut starts = physical.keys().skip(1);
        assert!(physical.values().all(|end| starts.next().is_none_or(|start| end <= start)));

        let stats = self.pool.stats();
        let bytes: u64 = self.live.iter().map(|b| b.addresses.end - b.addresses.start).sum();
        assert_eq!(stats.own(Measure::AllocatedBytes), bytes);
        assert_eq!(stats.own(Measure::AllocatedBlocks), self.live.len() as u64);
        assert_eq!(stats.own(Measure::HeldBytes), self.pool.device().held_bytes(), "a lost page");
        let held = held_before.max(self.pool.device().held_bytes());
        assert!(self.mirror.catch_up(&mut self.pool) <= held, "the notes show too high a peak");
    }

    /// Frees everything on a healthy driver, and checks that nothing is left.
    pub fn wind_up(mut self) {
        self.device().stop_failing();
        self.failing_until = 0;
        self.apply(&Op::Capture(false));
        while !self.live.is_empty() {
            self.apply(&Op::Free { pick: 0 });
        }
        self.apply(&Op::Trim { keep: 0 });
        let device = self.pool.device();
        assert_eq!((device.held_bytes(), device.mapping_count(), device.event_count()), (0, 0, 0));
        assert_eq!(self.pool.stats().own(Measure::ActiveBlocks), 0);
    }
}
