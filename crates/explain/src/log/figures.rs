//! Reading the figures out of one message, in reduced text. Each size is known by the words on
//! both sides of it, so that interleaved output gives a missing figure and not a wrong one.

use crate::failure::Figures;

/// PyTorch prints 2^64 bytes for "unknown". No real figure is anywhere near this.
const UNKNOWN: f64 = (1u64 << 62) as f64;

/// MPS writes GB for GiB.
const UNITS: [(&str, u32); 9] = [
    ("bytes", 0),
    ("kib", 10),
    ("kb", 10),
    ("mib", 20),
    ("mb", 20),
    ("gib", 30),
    ("gb", 30),
    ("tib", 40),
    ("tb", 40),
];

pub(super) fn read(message: &[u8]) -> Figures {
    let mut figures = Figures::default();
    let mut at = 0;
    while let Some(skipped) = message[at..].iter().position(u8::is_ascii_digit) {
        let start = at + skipped;
        at = number_end(message, start);
        let mut units = UNITS.iter();
        let Some(&(unit, shift)) =
            units.find(|(unit, _)| message[at..].starts_with(unit.as_bytes()))
        else {
            continue;
        };
        let number =
            str::from_utf8(&message[start..at]).ok().and_then(|text| text.parse::<f64>().ok());
        at += unit.len();
        if let Some(bytes) =
            number.map(|n| n * (1u64 << shift) as f64).filter(|&bytes| bytes < UNKNOWN)
        {
            label(&mut figures, &message[..start], bytes.round() as u64, &message[at..]);
        }
    }
    let has = |words: &str| memchr::memmem::find(message, words.as_bytes()).is_some();
    figures.beyond_any_device = figures.requested.is_none() && has("morethan1eb");
    figures.under_vramp = figures.allocated.is_some() && has("vrampsledger");
    figures
}

fn number_end(text: &[u8], start: usize) -> usize {
    let digits_from =
        |at: usize| at + text[at..].iter().take_while(|byte| byte.is_ascii_digit()).count();
    let end = digits_from(start);
    match text[end..] {
        [b'.', digit, ..] if digit.is_ascii_digit() => digits_from(end + 1),
        _ => end,
    }
}

fn label(figures: &mut Figures, before: &[u8], bytes: u64, after: &[u8]) {
    let follows = |words: &[&str]| words.iter().any(|words| before.ends_with(words.as_bytes()));
    let between = |left: &[&str], right: &str| after.starts_with(right.as_bytes()) && follows(left);
    let field = if follows(&[
        "triedtoallocate",
        "requested:",
        "cudacalloc",
        "callocasync",
        "unabletoallocate",
        "invalidbuffersize:",
    ]) {
        &mut figures.requested
    } else if between(&[";"], "totalcapacity")
        || follows(&["capacityof", "capactyof", "devicelimit:"])
    {
        &mut figures.capacity
    } else if between(&[";"], "free")
        || between(&["ofwhich"], "isfree")
        || follows(&["(accordingtocuda):"])
    {
        &mut figures.free
    } else if between(&[";"], "alreadyallocated")
        || follows(&["oftheallocatedmemory", "currentlyallocated:", "mpsallocated:"])
    {
        &mut figures.allocated
    } else if between(&[";"], "reservedintotal") {
        &mut figures.reserved
    } else if between(&[";"], "cached") || between(&["and"], "isreservedby") {
        &mut figures.reserved_unallocated
    } else if follows(&["thisprocesshas"]) {
        &mut figures.process_total
    } else if between(&["with"], "allocatedinprivatepools") {
        &mut figures.private_pools
    } else if between(&[";", "."], "allowed") || follows(&["maxallowed:", "memoryfraction):"]) {
        &mut figures.allowed
    } else if follows(&["otherallocations:"]) {
        &mut figures.other_allocations
    } else {
        if between(&["has"], "memoryinuse") {
            figures.processes.push(bytes);
        }
        return;
    };
    field.get_or_insert(bytes);
}
