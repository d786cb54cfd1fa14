//! Reading the files that commands name, and printing their results.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufRead, Write};
use std::path::Path;

use crate::BAD_INPUT;

/// Opens a file, or standard input for `-`, and unpacks it if it is gzipped.
pub(crate) fn open(path: &Path) -> io::Result<Box<dyn BufRead>> {
    if path == Path::new("-") {
        vramp_trace::decompress(io::stdin().lock())
    } else {
        vramp_trace::decompress(File::open(path)?)
    }
}

/// Prints a result and returns `status`. A reader that has left, like `head`, is no failure.
pub(crate) fn finish(result: impl Display, status: u8) -> u8 {
    let mut out = io::stdout().lock();
    match writeln!(out, "{result}").and_then(|()| out.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            fail(format_args!("can't write the result: {error}"), BAD_INPUT)
        }
        _ => status,
    }
}

pub(crate) fn fail(message: impl Display, status: u8) -> u8 {
    let _ = writeln!(io::stderr(), "vramp: {message}");
    status
}
