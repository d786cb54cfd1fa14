//! What vramp says to the user, on standard error.

use std::hash::BuildHasher;
use std::io::{self, Write};

use crate::config;
use crate::job::{self, JobDirectory, Milestone};

/// Replaces whatever could steer a terminal. Names in snapshots and logs come from anywhere.
pub fn printable(text: &str) -> String {
    let steers =
        |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.replace(steers, "\u{fffd}")
}

/// Prints a line, in one write so that ranks don't interleave.
pub fn print(line: &str) {
    // A closed standard error is no reason to fail the job.
    let _ = io::stderr().write_all(format!("vramp: {line}\n").as_bytes());
}

/// Prints a line that is no warning, unless the job is quiet.
pub fn note(line: &str) {
    if !config::current().quiet {
        print(line);
    }
}

/// Prints a line, unless another process of the job has printed the same.
pub fn print_once(line: &str) {
    let name = format!("said-{:x}", rustc_hash::FxBuildHasher.hash_one(line));
    if JobDirectory::current().is_none_or(|directory| directory.mark(&name)) {
        print(line);
    }
}

/// Says why the program runs without vramp.
pub fn decline(cause: &str) {
    job::reach(Milestone::Declined);
    print_once(&format!("using PyTorch's own allocator, because {cause}"));
}
