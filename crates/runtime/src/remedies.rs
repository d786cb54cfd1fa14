//! What to try, in order, when a request finds no memory.

/// Each is followed by another attempt at the request, if it has freed anything.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VrampRemedy {
    GiveUp,
    /// Free the sent tensors that their receivers have finished with.
    RunFreeCallbacks,
    EmptyNativeCache,
    /// Take the block from a private pool that was made with `use_on_oom`.
    UseNative,
    UseHost,
    /// Take part of the block from the card and the rest from the host.
    UseBoth,
    EmptyPool,
    /// Page storages out, and give their pages to the driver.
    Vacate,
}

/// What the shim knows about a request that has failed.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct VrampShortage {
    /// It is for a private pool, which PyTorch's allocator serves.
    pub is_private: bool,
    /// It is for a storage, which can have a deleter of its own.
    pub is_storage: bool,
    /// Some request may be routed to a private pool. PyTorch's allocator can't be emptied then.
    pub has_routes: bool,
    pub has_fallback_pool: bool,
}

pub(crate) fn nth(
    shortage: VrampShortage,
    spills: bool,
    is_trial: bool,
    index: usize,
) -> VrampRemedy {
    use VrampRemedy::*;
    // Timed on host pages, the wrong algorithm would win, and be used for the whole job.
    let may_use_host = spills && !is_trial;
    let remedies: &[(VrampRemedy, bool)] = if shortage.is_private {
        &[(EmptyPool, true), (Vacate, spills)]
    } else {
        &[
            (RunFreeCallbacks, true),
            (EmptyNativeCache, !shortage.has_routes),
            (UseNative, shortage.has_fallback_pool),
            (UseHost, may_use_host),
            (UseBoth, may_use_host && shortage.is_storage),
        ]
    };
    remedies.iter().filter(|(_, applies)| *applies).nth(index).map_or(GiveUp, |&(remedy, _)| remedy)
}
