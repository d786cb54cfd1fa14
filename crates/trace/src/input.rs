//! From a file's bytes to its contents.

use std::io::{self, BufRead, BufReader, Read};

use crate::encoding::decode;
use crate::error::ReadError;
use crate::model::{History, Profile};
use crate::{csv, recording, snapshot};

/// Formats are told apart by this much of their start.
const HEAD: u64 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Recording,
    Snapshot,
    Table,
    /// Anything else that is text, such as a log.
    Text,
}

/// Returns a reader of the whole input, and its first bytes.
fn peek<'a>(mut input: impl Read + 'a) -> io::Result<(Box<dyn BufRead + 'a>, Vec<u8>)> {
    let mut head = Vec::new();
    let failure = input.by_ref().take(HEAD).read_to_end(&mut head).err();
    // A cut-off gzip file fails again where its reader gets to the cut, and can say more there.
    if let Some(error) = failure.filter(|_| head.is_empty()) {
        return Err(error);
    }
    let whole = io::Cursor::new(head.clone()).chain(input);
    Ok((Box::new(BufReader::with_capacity(1 << 18, whole)), head))
}

/// Unpacks gzip, whatever the file is called, and passes anything else through.
pub fn decompress<'a>(input: impl Read + 'a) -> io::Result<Box<dyn BufRead + 'a>> {
    let (input, head) = peek(input)?;
    Ok(if head.starts_with(&[0x1f, 0x8b]) {
        Box::new(BufReader::new(flate2::bufread::MultiGzDecoder::new(input)))
    } else {
        input
    })
}

/// Unpacks a file, and tells its format from its contents.
pub fn sniff<'a>(input: impl Read + 'a) -> Result<(Format, Box<dyn BufRead + 'a>), ReadError> {
    let (input, head) = peek(decompress(input)?)?;
    let format = match head.as_slice() {
        head if head.starts_with(&recording::MAGIC) => Format::Recording,
        head @ [_, ..] if recording::MAGIC.starts_with(head) => return Err(ReadError::CutOff),
        // Protocols 2 to 5 say so. Protocols 1 and 0 start with an empty dict or list.
        [0x80, 2..=5, ..] | [b'}' | b']', b'q', 0, ..] => Format::Snapshot,
        [b'(', b'd' | b'l', b'p', b'0', b'\n', ..] => Format::Snapshot,
        [b'P', b'K', 3, 4, ..] => return Err(ReadError::Foreign("a zip file or a checkpoint")),
        head => text_format(head)?,
    };
    Ok((format, input))
}

fn text_format(head: &[u8]) -> Result<Format, ReadError> {
    let mut text = Vec::new();
    decode(head).read_to_end(&mut text)?;
    // Real logs have the odd control byte, and terminals' escapes and backspaces by the hundred.
    let is_odd = |byte: &&u8| byte.is_ascii_control() && !(7..=13).contains(*byte) && **byte != 27;
    let first_line = text.trim_ascii().split(|byte| b"\r\n".contains(byte)).next();
    let words = first_line.unwrap_or_default().split(|byte| !byte.is_ascii_alphabetic());
    let is_column =
        |word: &&[u8]| csv::COLUMNS.iter().any(|c| word.eq_ignore_ascii_case(c.as_bytes()));
    if text.trim_ascii().is_empty() && (head.len() as u64) < HEAD {
        Err(ReadError::Empty)
    } else if text.iter().filter(is_odd).count() > 4 + text.len() / 20 {
        Err(ReadError::Foreign("a binary file"))
    } else if words.filter(is_column).count() == csv::COLUMNS.len() {
        Ok(Format::Table)
    } else {
        Ok(Format::Text)
    }
}

/// Reads a file of allocations. Plain text is taken for a table, whose reader says what is wrong.
pub fn read(format: Format, input: impl BufRead) -> Result<Profile, ReadError> {
    match format {
        Format::Recording => recording::read(input),
        Format::Snapshot => snapshot::read(input),
        Format::Table | Format::Text => {
            let history = History { trace: csv::read_table(input)?, ..History::default() };
            Ok(Profile { histories: vec![history], ..Profile::default() })
        }
    }
}
