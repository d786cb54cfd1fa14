//! Where a safetensors file keeps each tensor.

use std::fs::File;
use std::io::{self, Read};

use safetensors::tensor::Metadata;

/// The format's own limit.
const LARGEST_HEADER: u64 = 100_000_000;

#[derive(Debug, PartialEq, Eq)]
pub struct Entry {
    pub name: String,
    /// As the format spells it, such as `BF16`.
    pub dtype: String,
    pub shape: Vec<usize>,
    /// From the start of the file.
    pub offset: u64,
    pub bytes: usize,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("it has {actual} bytes, and its header calls for {expected}")]
    Length { actual: u64, expected: u64 },
    #[error("its header is larger than the format allows")]
    HeaderTooLarge,
    #[error("its header is invalid: {0}")]
    Invalid(#[from] serde_json::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// The entries in the file's order. They match their shapes, and fill the file exactly.
pub fn read(mut file: File) -> Result<Vec<Entry>, Error> {
    let actual = file.metadata()?.len();
    let mut length = [0; 8];
    file.read_exact(&mut length)?;
    let length = u64::from_le_bytes(length);
    if length > LARGEST_HEADER {
        return Err(Error::HeaderTooLarge);
    }
    let start = 8 + length;
    if start > actual {
        return Err(Error::Length { actual, expected: start });
    }
    let mut text = vec![0; length as usize];
    file.read_exact(&mut text)?;
    // Deserializing also checks offsets against shapes, and for gaps and overlaps.
    let metadata: Metadata = serde_json::from_slice(&text)?;
    let expected = start.saturating_add(metadata.data_len() as u64);
    if actual != expected {
        return Err(Error::Length { actual, expected });
    }
    let mut entries: Vec<_> = (metadata.tensors().into_iter())
        .map(|(name, info)| Entry {
            name,
            dtype: info.dtype.to_string(),
            shape: info.shape.clone(),
            offset: start + info.data_offsets.0 as u64,
            bytes: info.data_offsets.1 - info.data_offsets.0,
        })
        .collect();
    entries.sort_by_key(|entry| entry.offset);
    Ok(entries)
}
