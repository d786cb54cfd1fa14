//! Reading the files that commands name, and printing their results.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use crate::BAD_INPUT;

/// Opens a file, or standard input for `-`.
pub(crate) fn open(path: &Path) -> io::Result<Box<dyn Read>> {
    Ok(if path == Path::new("-") {
        Box::new(io::stdin().lock())
    } else {
        Box::new(File::open(path)?)
    })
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

/// Reports a file that can't be used.
pub(crate) fn fail_on(path: &Path, error: impl Display) -> u8 {
    fail(format_args!("{}: {error}", vramp_explain::printable(&path.to_string_lossy())), BAD_INPUT)
}
