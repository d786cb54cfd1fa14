//! Reading the files that commands name, and printing their results.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use anstyle::{AnsiColor, Style};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use vramp_base::printable;

pub(crate) const DOES_NOT_FIT: u8 = 1;
pub(crate) const BAD_INPUT: u8 = 2;
/// `run` passes its command's status on, so its own failures keep clear of the common ones.
pub(crate) const RUN_FAILED: u8 = 125;

/// `anstream` drops these unless it writes to a terminal, and `NO_COLOR` is unset.
const GOOD: Style = AnsiColor::Green.on_default().bold();
const BAD: Style = AnsiColor::Red.on_default().bold();

/// A smaller file is read before anyone could read a progress bar.
const LONG_READ: u64 = 16 << 20;

/// Opens a file, or standard input for `-`. A long read shows its progress, on a terminal.
pub(crate) fn open(path: &Path, quiet: bool) -> io::Result<Box<dyn Read>> {
    if path == Path::new("-") {
        return Ok(Box::new(io::stdin().lock()));
    }
    let file = File::open(path)?;
    let bytes = file.metadata()?.len();
    if quiet || bytes < LONG_READ {
        return Ok(Box::new(file));
    }
    let style = ProgressStyle::with_template("Reading {wide_bar} {bytes} of {total_bytes}");
    let bar = ProgressBar::new(bytes).with_style(style.map_err(io::Error::other)?);
    Ok(Box::new(bar.with_finish(ProgressFinish::AndClear).wrap_read(file)))
}

/// One line of `vramp doctor`.
pub fn print_check(passed: bool, name: &str, outcome: &str) {
    let (style, verdict) = if passed { (GOOD, "ok") } else { (BAD, "FAILED") };
    let outcome = printable(outcome);
    let _ = writeln!(anstream::stdout(), "{style}{verdict:>6}{style:#}  {name:<10}  {outcome}");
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
    let _ = writeln!(anstream::stderr(), "{BAD}vramp:{BAD:#} {message}");
    status
}

/// Reports a file that can't be used.
pub(crate) fn fail_on(path: &Path, error: impl Display) -> u8 {
    fail(format_args!("{}: {error}", printable(&path.to_string_lossy())), BAD_INPUT)
}
