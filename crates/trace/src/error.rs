//! Why a file can't be read.

use std::io;

use crate::csv::TableError;

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("the file is empty")]
    Empty,
    #[error("this is {0}, and not a log, a memory snapshot, a recording or a trace")]
    Foreign(&'static str),
    #[error("the file is cut off")]
    CutOff,
    #[error("the file is damaged: {0}")]
    Damaged(&'static str),
    #[error("the file has more than {0}, which is the limit")]
    Limit(&'static str),
    #[error("this recording has format version {0}, which needs a newer vramp")]
    Version(u8),
    #[error(transparent)]
    Table(#[from] TableError),
    #[error("{0}")]
    Io(io::Error),
}

impl From<io::Error> for ReadError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::UnexpectedEof => ReadError::CutOff,
            _ => ReadError::Io(error),
        }
    }
}
