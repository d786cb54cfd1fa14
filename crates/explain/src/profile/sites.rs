//! Blaming each stack on one line of source: the innermost that the user wrote.

use rustc_hash::FxHashMap;
use serde::Serialize;
use std::cmp::Reverse;
use vramp_trace::{Frame, Stacks};

/// A line that allocates. `file` is empty where no Python frame was recorded.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Site {
    pub file: String,
    pub line: u32,
    pub function: String,
}

pub(crate) struct Sites {
    pub all: Vec<Site>,
    /// For each stack, its place in `all`.
    pub of_stack: Vec<u32>,
}

/// PyTorch's stacks mix in C++ frames, with a line of 0 where it has no debug information.
pub(super) fn is_python(frame: Frame) -> bool {
    let native = [".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".S", "??"];
    frame.line > 0 && !frame.file.is_empty() && !native.iter().any(|end| frame.file.ends_with(end))
}

fn is_library(frame: Frame) -> bool {
    let marks =
        ["site-packages", "dist-packages", "/torch/", "/lib/python3", "torchinductor_", "<frozen"];
    marks.iter().any(|mark| frame.file.contains(mark))
}

fn is_torch(frame: Frame) -> bool {
    ["/torch/", "\\torch\\"].iter().any(|mark| frame.file.contains(mark))
}

impl Sites {
    pub fn new(stacks: &Stacks) -> Self {
        // The user's code is best, then a library's that calls torch, then torch's own.
        let merits: Vec<u8> = (0..stacks.frame_count() as u32)
            .map(|id| match stacks.frame(id) {
                frame if !is_python(frame) => 0,
                frame if is_torch(frame) => 1,
                frame if is_library(frame) => 2,
                _ => 3,
            })
            .collect();
        let mut sites = Sites { all: Vec::new(), of_stack: Vec::new() };
        let mut known = FxHashMap::default();
        for stack in 0..stacks.count() as u32 {
            // Of equals `max_by_key` takes the last, which in reverse is the innermost.
            let frames = stacks.stack(stack).iter().rev().filter(|&&id| merits[id as usize] > 0);
            let frame = frames.max_by_key(|&&id| merits[id as usize]).copied();
            let site = *known.entry(frame).or_insert_with(|| {
                let none = Frame { file: "", line: 0, function: "" };
                let Frame { file, line, function } = frame.map_or(none, |id| stacks.frame(id));
                sites.all.push(Site { file: file.into(), line, function: function.into() });
                sites.all.len() as u32 - 1
            });
            sites.of_stack.push(site);
        }
        sites
    }
}

impl std::fmt::Display for Site {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.file.as_str() {
            "" => write!(f, "no Python stack: a backward pass, or from before the history began"),
            file => write!(f, "{file}:{} in {}", self.line, self.function),
        }
    }
}

const LISTED_SITES: usize = 10;

/// One line's part of some total.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Share {
    #[serde(flatten)]
    pub site: Site,
    pub bytes: u64,
    pub blocks: u64,
    #[serde(skip)]
    pub(super) place: usize,
}

/// Takes the bytes and blocks of each site, in order.
pub(super) fn largest(sites: &Sites, totals: impl IntoIterator<Item = (u64, u64)>) -> Vec<Share> {
    let mut totals: Vec<_> =
        totals.into_iter().enumerate().filter(|(_, total)| total.0 > 0).collect();
    totals.sort_by_key(|&(_, (bytes, _))| Reverse(bytes));
    let share = |(place, (bytes, blocks)): (usize, _)| Share {
        site: sites.all[place].clone(),
        bytes,
        blocks,
        place,
    };
    totals.into_iter().take(LISTED_SITES).map(share).collect()
}
