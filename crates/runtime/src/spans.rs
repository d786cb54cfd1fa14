//! Blocks that fit neither the card nor the host's share, but do fit both together.
//!
//! transformers asks for a whole model's size at once, and frees it unused. Such a block is two
//! ordinary ones, whose pages are mapped a second time, in a row.

use std::collections::BTreeMap;

use vramp_cuda::MappedRange;
use vramp_pool::{AllocError, Block, DriverError, Gpu, PAGE};

use crate::memory::Pager;

/// Blocks share the pages at their ends, so each part is this much larger than the pages it gives.
const PADDING: u64 = 2 * PAGE;

struct Span {
    range: MappedRange,
    parts: Vec<Block>,
}

#[derive(Default)]
pub(crate) struct Spans {
    /// By base address.
    open: BTreeMap<u64, Span>,
    closed: Vec<Span>,
}

impl Spans {
    pub fn create(
        &mut self,
        pager: &mut Pager,
        bytes: u64,
        stream: u64,
    ) -> Result<u64, AllocError> {
        let pages = bytes.div_ceil(PAGE);
        let usable = |room: u64| room.saturating_sub(room / 64 + 2 * PADDING) / PAGE;
        let on_card = usable(pager.unallocated()).min(pages);
        if on_card == 0 || pages - on_card > usable(pager.host_room()) {
            return Err(AllocError::OutOfMemory);
        }
        let range = MappedRange::new(pager.card().device().cuda.driver(), pages)?;
        let mut span = Span { range, parts: Vec::new() };
        let mut fill = || {
            span.parts.push(pager.allocate(on_card * PAGE + PADDING, stream)?);
            span.parts.push(pager.allocate_on_host((pages - on_card) * PAGE + PADDING, stream)?);
            let [card, host] = [
                pager.card().pages_of(span.parts[0].address),
                pager.host().pages_of(span.parts[1].address),
            ];
            for (part, handles) in span.parts.iter().zip([card, host]) {
                let count = ((part.requested - PADDING) / PAGE) as usize;
                let handles = handles.expect("the part is allocated");
                handles[1..=count].iter().try_for_each(|&page| span.range.push(page))?;
            }
            Ok(pager.card().gpus().iter().try_for_each(|&gpu| span.range.grant(gpu))?)
        };
        let (filled, base): (Result<(), AllocError>, _) = (fill(), span.range.base());
        self.open.insert(base, span);
        if filled.is_err() {
            self.close(base);
            self.free_closed(pager)?;
        }
        filled.map(|()| base)
    }

    /// Its memory goes at the next `free_closed`.
    pub fn close(&mut self, base: u64) {
        self.closed.extend(self.open.remove(&base));
    }

    /// This waits for the GPU.
    pub fn free_closed(&mut self, pager: &mut Pager) -> Result<(), DriverError> {
        while let Some(Span { range, parts }) = self.closed.pop() {
            range.close()?;
            parts.iter().for_each(|part| _ = pager.free(part.address));
        }
        Ok(())
    }

    pub fn add_peer(&mut self, peer: Gpu) -> Result<(), DriverError> {
        self.open.values_mut().try_for_each(|span| span.range.grant(peer))
    }
}
