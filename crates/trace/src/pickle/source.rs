//! The operands of pickle's opcodes.

use std::io::{BufRead, Read};

use crate::error::ReadError;

pub(super) const MALFORMED: ReadError = ReadError::Damaged("it is not a valid pickle");

const LONGEST_STRING: usize = 16 << 20;
const CHUNK: u64 = 1 << 20;

/// A buffer of its own, since a snapshot has an opcode every few bytes.
pub(super) struct Source<R> {
    input: R,
    buffer: Vec<u8>,
    at: usize,
}

impl<R: BufRead> Source<R> {
    pub fn new(input: R) -> Self {
        Source { input, buffer: Vec::new(), at: 0 }
    }

    #[inline(always)]
    fn bytes(&mut self, count: usize) -> Result<&[u8], ReadError> {
        if self.buffer.len() - self.at < count {
            self.refill(count)?;
        }
        self.at += count;
        Ok(&self.buffer[self.at - count..self.at])
    }

    #[cold]
    fn refill(&mut self, count: usize) -> Result<(), ReadError> {
        if count > LONGEST_STRING {
            return Err(ReadError::Limit("16 MiB in one string"));
        }
        self.buffer.drain(..self.at);
        self.at = 0;
        while self.buffer.len() < count {
            if self.input.by_ref().take(CHUNK).read_to_end(&mut self.buffer)? == 0 {
                return Err(ReadError::CutOff);
            }
        }
        Ok(())
    }

    #[inline(always)]
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], ReadError> {
        Ok(self.bytes(N)?.try_into().expect("`bytes` returns as many as it is asked for"))
    }

    /// An unsigned little-endian number of `N` bytes.
    #[inline(always)]
    pub fn length<const N: usize>(&mut self) -> Result<usize, ReadError> {
        let mut whole = [0; 8];
        whole[..N].copy_from_slice(self.bytes(N)?);
        Ok(usize::try_from(u64::from_le_bytes(whole)).unwrap_or(usize::MAX))
    }

    /// Bytes that follow their length.
    #[inline(always)]
    pub fn counted<const N: usize>(&mut self) -> Result<&[u8], ReadError> {
        let count = self.length::<N>()?;
        self.bytes(count)
    }

    pub fn line(&mut self) -> Result<&[u8], ReadError> {
        let mut searched = 0;
        loop {
            let rest = &self.buffer[self.at + searched..];
            if let Some(found) = rest.iter().position(|&byte| byte == b'\n') {
                return Ok(&self.bytes(searched + found + 1)?[..searched + found]);
            }
            searched += rest.len();
            self.refill(searched + 1)?;
        }
    }

    /// Only the low 64 bits are kept, as for binary numbers.
    pub fn decimal(&mut self) -> Result<i64, ReadError> {
        let text = str::from_utf8(self.line()?).map_err(|_| MALFORMED)?;
        Ok(text.trim_end_matches('L').parse::<i128>().map_err(|_| MALFORMED)? as i64)
    }
}

/// Protocol 0's strings are Latin-1, with `\uXXXX` and `\UXXXXXXXX` for the rest.
pub(super) fn unescape(mut bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    while let [first, rest @ ..] = bytes {
        let digits = match bytes {
            [b'\\', b'u', ..] => 4,
            [b'\\', b'U', ..] => 8,
            _ => 0,
        };
        let hex = rest.get(1..1 + digits).and_then(|hex| str::from_utf8(hex).ok());
        let escaped = hex.and_then(|hex| char::from_u32(u32::from_str_radix(hex, 16).ok()?));
        text.push(escaped.unwrap_or(char::from(*first)));
        bytes = if escaped.is_some() { &rest[1 + digits..] } else { rest };
    }
    text
}
