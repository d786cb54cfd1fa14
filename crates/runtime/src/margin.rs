//! Restoring the free memory that the driver needs for kernels and libraries, as it uses that up.

use rustc_hash::FxHashSet;
use vramp_pool::{DriverError, Measure};

use crate::memory::Pager;

/// What is free is read after each operator's first call, which is when most kernels are loaded,
/// and once in this many other calls.
const OPERATORS_PER_LOOK: u32 = 128;

/// Giving pages back stops the GPU, so less than this is left for later.
const LEAST_RESTORED: u64 = 16 << 20;

#[derive(Default)]
pub(crate) struct Margin {
    seen: FxHashSet<u64>,
    until_look: u32,
}

impl Margin {
    pub fn look_soon(&mut self) {
        self.until_look = 0;
    }

    /// Call before each operator. It also keeps to a cap that has been lowered.
    #[inline]
    pub fn keep(&mut self, pager: &mut Pager, key: u64, stream: u64) -> Result<(), DriverError> {
        let is_due = self.until_look == 0;
        self.until_look = if is_due { OPERATORS_PER_LOOK } else { self.until_look - 1 };
        if self.seen.insert(key) {
            self.look_soon();
        }
        let (held, cap) =
            (pager.card().stats()[Measure::HeldBytes].all.current, pager.card().cap());
        let over_cap = cap.map_or(0, |cap| held.saturating_sub(cap));
        if !is_due || !pager.is_learning() && over_cap == 0 {
            return Ok(());
        }
        // A reserved page goes back to the reservation, where the driver can't have it.
        let source = pager.card_mut().device_mut();
        let is_reserved = source.quota.as_ref().is_some_and(|quota| quota.borrowed_bytes() > 0);
        let excess = over_cap.max(if is_reserved { 0 } else { source.margin_used()? });
        if excess >= LEAST_RESTORED { pager.vacate(excess, stream) } else { Ok(()) }
    }
}
