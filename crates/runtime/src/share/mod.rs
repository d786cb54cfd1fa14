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

pub(crate) use receiver::{add_peer, close, open};
pub(crate) use sender::{offer, withdraw};

use crate::types::VRAMP_HANDLE_BYTES;

pub(crate) type Token = u128;

/// PyTorch's allocator reads the first byte as a version, and so refuses our handles cleanly.
const MAGIC: [u8; 8] = *b"\x7fvramp\0\x01";

pub(crate) struct Ticket {
    socket: Token,
    secret: Token,
    pages: u64,
}

impl Ticket {
    fn to_bytes(&self) -> [u8; VRAMP_HANDLE_BYTES] {
        let parts: [&[u8]; 4] = [
            &MAGIC,
            &self.socket.to_le_bytes(),
            &self.secret.to_le_bytes(),
            &self.pages.to_le_bytes(),
        ];
        parts.concat().try_into().expect("the parts fill a handle")
    }

    pub fn parse(bytes: &[u8; VRAMP_HANDLE_BYTES]) -> Option<Ticket> {
        let (&socket, rest) = bytes.strip_prefix(&MAGIC)?.split_first_chunk()?;
        let (&secret, pages) = rest.split_first_chunk()?;
        let [socket, secret] = [socket, secret].map(Token::from_le_bytes);
        Some(Ticket { socket, secret, pages: u64::from_le_bytes(pages.try_into().ok()?) })
    }
}

fn socket_name(socket: Token) -> String {
    format!("vramp-share-{socket:032x}")
}
