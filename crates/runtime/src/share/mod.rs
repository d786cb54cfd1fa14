//! Tensors sent between processes.
//!
//! A page travels as a file descriptor. Taking one from another process needs ptrace rights, which
//! containers often deny, so the sender hands them out itself, over a Unix socket:
//!
//! 1. The handle that PyTorch sends names the sender's socket, and holds a secret for one block.
//! 2. The receiver connects and writes the secret.
//! 3. The sender answers with batches of the block's pages, or closes if the block has been freed.
//!
//! PyTorch keeps a sent block allocated until every receiver has let go, and an allocated block's
//! pages never move. A new block at the same address gets a new secret, which matters because
//! receivers cache storages by handle.

mod receiver;
mod sender;
mod ticket;

pub(crate) use receiver::Imports;
pub(crate) use sender::Offers;
pub(crate) use ticket::{Ticket, VRAMP_HANDLE_BYTES};
