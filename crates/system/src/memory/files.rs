//! Reading the kernel's files about memory.

use std::fs::File;
use std::io::Read;
use std::path::Path;

/// One ceiling on memory, in bytes. Cache that the kernel can drop does not count as used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bound {
    pub size: u64,
    pub used: u64,
    pub is_cgroup: bool,
}

impl Bound {
    pub fn room(&self) -> u64 {
        self.size.saturating_sub(self.used)
    }
}

/// A program's name, which some of these files hold, need not be UTF-8.
pub fn read(path: impl AsRef<Path>) -> Option<String> {
    // These files state no length, and each short read costs a system call.
    let mut bytes = Vec::with_capacity(8192);
    File::open(path).ok()?.take(u64::MAX).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

/// The number on the line that starts with the word `key`, in bytes if it is given in kB. Unlike a
/// parser of the whole file, this works whichever other lines a kernel leaves out.
pub fn field(text: &str, key: &str) -> Option<u64> {
    let rest = text
        .lines()
        .find_map(|line| line.strip_prefix(key).filter(|rest| rest.starts_with([' ', '\t'])))?;
    let mut words = rest.split_ascii_whitespace();
    let number: u64 = words.next()?.parse().ok()?;
    number.checked_mul(if words.next() == Some("kB") { 1024 } else { 1 })
}
