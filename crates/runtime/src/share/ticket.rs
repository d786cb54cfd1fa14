//! The handle by which another process opens a block.

pub const VRAMP_HANDLE_BYTES: usize = 48;

pub(crate) type Token = u128;

/// PyTorch's allocator reads the first byte as a version, and so refuses our handles cleanly.
const MAGIC: [u8; 8] = *b"\x7fvramp\0\x01";

pub(crate) struct Ticket {
    pub socket: Token,
    pub secret: Token,
    pub pages: u64,
}

impl Ticket {
    pub fn to_bytes(&self) -> [u8; VRAMP_HANDLE_BYTES] {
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

pub(crate) fn socket_name(socket: Token) -> String {
    format!("vramp-share-{socket:032x}")
}
