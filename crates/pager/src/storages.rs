//! The program's side of paging: its storages, and the operators that use them.

use std::hash::Hash;

/// Where a storage points, and whether it has its guard. See Note [Paging].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pointer {
    pub address: u64,
    pub is_guarded: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rebound {
    Done,
    /// It can't be changed just now, as when it is being destroyed.
    Busy,
    /// It has lost its guard, or points elsewhere.
    Escaped,
}

/// No method may take the GIL, or allocate or free on a GPU.
pub trait Storages {
    /// Names what a tensor's data belongs to.
    type Handle: Copy + Eq + Hash;

    /// An operator and its arguments, but for its large tensors, kept for calling it again.
    type Replay: Clone;

    /// The block that a storage owns, if it has no guard and shares the block with no other. The
    /// storage is one of the operator in hand.
    fn block_of(&self, storage: Self::Handle) -> Option<u64>;

    /// Keeps the handle valid and unique, without keeping the data alive, until `unwatch`.
    fn watch(&mut self, storage: Self::Handle);

    fn unwatch(&mut self, storage: Self::Handle);

    /// Changes a watched storage, if it is as `from` says. That frees no block.
    fn rebind(&mut self, storage: Self::Handle, from: Pointer, to: Pointer) -> Rebound;

    /// Whether the calling thread is inside code that may have read addresses unseen, and may still
    /// use them.
    fn is_in_foreign_code(&mut self) -> bool;

    /// Whether the process has any such code.
    fn has_foreign_code(&mut self) -> bool;
}

/// One tensor of an operator.
#[derive(Clone, Copy, Debug)]
pub struct Access<H> {
    pub storage: H,
    pub writes: bool,
    /// Which of the operator's tensors it is, counting its results after its arguments.
    pub position: u16,
}

/// What an operator may do with the addresses of its tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Conduct {
    /// It queues kernels on the current stream, and forgets the addresses.
    Launches,
    /// It may keep them.
    Keeps,
    /// It may keep them, and its work may wait for another process.
    Communicates,
}

#[derive(Clone, Copy, Debug)]
pub struct Call {
    /// The same for every call of one operator.
    pub key: u64,
    pub stream: u64,
    pub conduct: Conduct,
    /// Whether the stream is being captured into a graph.
    pub is_captured: bool,
    /// Whether it is of a kind that can be called again, to the same effect.
    pub is_replayable: bool,
}

/// A call that has been kept. See [`Storages::Replay`].
pub struct Recorded<R> {
    pub call: R,
    /// Equal for calls that are sure to be as repeatable as each other.
    pub signature: u64,
    /// Whether it writes all of its first argument's storage, and reads none of it.
    pub overwrites: bool,
}
