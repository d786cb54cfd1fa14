//! Text in the encodings that Windows writes.

use std::io::Read;

/// Turns text with a byte-order mark into UTF-8 without one.
pub fn decode(input: impl Read) -> impl Read {
    encoding_rs_io::DecodeReaderBytesBuilder::new().strip_bom(true).utf8_passthru(true).build(input)
}
