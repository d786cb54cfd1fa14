//! Call stacks, each stored once.

use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;

/// The id of the empty stack.
pub const NO_STACK: u32 = 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame<'a> {
    pub file: &'a str,
    pub line: u32,
    pub function: &'a str,
}

#[derive(Debug)]
pub struct Stacks {
    strings: IndexSet<Box<str>, FxBuildHasher>,
    /// The file's string, the line, and the function's string.
    frames: IndexSet<[u32; 3], FxBuildHasher>,
    stacks: IndexSet<Box<[u32]>, FxBuildHasher>,
}

impl Default for Stacks {
    fn default() -> Self {
        let stacks = IndexSet::from_iter([Box::default()]);
        Stacks { strings: IndexSet::default(), frames: IndexSet::default(), stacks }
    }
}

impl Stacks {
    pub fn add_string(&mut self, text: &str) -> u32 {
        let known = self.strings.get_index_of(text);
        known.unwrap_or_else(|| self.strings.insert_full(text.into()).0) as u32
    }

    pub fn add_frame(&mut self, file: u32, line: u32, function: u32) -> u32 {
        self.frames.insert_full([file, line, function]).0 as u32
    }

    /// Takes frames from the innermost outwards.
    pub fn add_stack(&mut self, frames: &[u32]) -> u32 {
        let known = self.stacks.get_index_of(frames);
        known.unwrap_or_else(|| self.stacks.insert_full(frames.into()).0) as u32
    }

    /// Stacks have the ids below this.
    pub fn count(&self) -> usize {
        self.stacks.len()
    }

    pub fn frame_count(&self) -> usize {
        self.frames.len()
    }

    /// The ids of a stack's frames, from the innermost outwards.
    pub fn stack(&self, id: u32) -> &[u32] {
        &self.stacks[id as usize]
    }

    pub fn frame(&self, id: u32) -> Frame<'_> {
        let [file, line, function] = self.frames[id as usize];
        Frame {
            file: &self.strings[file as usize],
            line,
            function: &self.strings[function as usize],
        }
    }
}
