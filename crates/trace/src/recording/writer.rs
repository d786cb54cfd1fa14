use std::io::{self, Write};

use super::format::{MAGIC, Record, StepSource, VERSION};
use crate::host::{Finding, Sample};
use crate::stacks::{Frame, Stacks};

const BUFFERED: usize = 1 << 16;
const LONGEST_STRING: usize = 1 << 14;
const DEEPEST_STACK: usize = 4096;
/// With these, a process takes under 700 bytes, and a sample fits in a record.
const MOST_PROCESSES: usize = 320;
const MOST_CONTEXTS: usize = 16;
const LONGEST_PROGRAM: usize = 64;

/// After an error the file ends within some record, which readers take for a cut. Write no more.
pub struct Writer<W> {
    output: W,
    buffer: Vec<u8>,
    stacks: Stacks,
    address: u64,
    stream: (u16, u64),
}

impl<W: Write> Writer<W> {
    pub fn new(output: W, process: u32, rank: Option<u32>) -> io::Result<Self> {
        let buffer = [&MAGIC[..], &[VERSION]].concat();
        let mut writer =
            Writer { output, buffer, stacks: Stacks::default(), address: 0, stream: (0, 0) };
        writer.add(&Record::Process { id: process, rank })?;
        writer.flush()?;
        Ok(writer)
    }

    /// Returns the id of a stack, given from the innermost frame outwards.
    pub fn stack<'a>(&mut self, frames: impl IntoIterator<Item = Frame<'a>>) -> io::Result<u32> {
        let mut ids = Vec::new();
        for Frame { file, line, function } in frames.into_iter().take(DEEPEST_STACK) {
            let (file, function) = (shorten(file), shorten(function));
            let known = self.stacks.frame_count();
            let strings = [file, function].map(|text| self.stacks.add_string(text));
            ids.push(self.stacks.add_frame(strings[0], line, strings[1]));
            if self.stacks.frame_count() > known {
                self.add(&Record::Frame { file, line, function })?;
            }
        }
        let known = self.stacks.count();
        let id = self.stacks.add_stack(&ids);
        if self.stacks.count() > known {
            self.add(&Record::Stack { frames: ids })?;
        }
        Ok(id)
    }

    pub fn alloc(
        &mut self,
        gpu: u16,
        stream: u64,
        address: u64,
        bytes: u64,
        stack: u32,
    ) -> io::Result<()> {
        if std::mem::replace(&mut self.stream, (gpu, stream)) != (gpu, stream) {
            self.add(&Record::Stream { gpu, stream })?;
        }
        let moved = self.move_to(address);
        self.add(&Record::Alloc { moved, bytes, stack })
    }

    pub fn free(&mut self, address: u64) -> io::Result<()> {
        let moved = self.move_to(address);
        self.add(&Record::Free { moved })
    }

    pub fn usage(
        &mut self,
        gpu: u16,
        reserved: u64,
        allocated: u64,
        peak_reserved: u64,
    ) -> io::Result<()> {
        self.add(&Record::Usage { gpu, reserved, allocated, peak_reserved })
    }

    // These all flush, so that a killed job loses at most part of one step.

    pub fn step(&mut self, source: StepSource) -> io::Result<()> {
        self.add(&Record::Step(source)).and_then(|()| self.flush())
    }

    pub fn out_of_memory(&mut self, message: &str) -> io::Result<()> {
        self.add(&Record::OutOfMemory { message: shorten(message) }).and_then(|()| self.flush())
    }

    pub fn host(&mut self, sample: &Sample) -> io::Result<()> {
        self.add(&Record::Host(abridge(sample))).and_then(|()| self.flush())
    }

    pub fn finding(&mut self, finding: &Finding) -> io::Result<()> {
        let finding = Finding { sample: abridge(&finding.sample), ..*finding };
        self.add(&Record::Finding(finding)).and_then(|()| self.flush())
    }

    pub fn end(&mut self) -> io::Result<()> {
        self.add(&Record::End).and_then(|()| self.flush())
    }

    fn move_to(&mut self, address: u64) -> i64 {
        address.wrapping_sub(std::mem::replace(&mut self.address, address)) as i64
    }

    fn add(&mut self, record: &Record) -> io::Result<()> {
        let buffer = postcard::to_extend(record, std::mem::take(&mut self.buffer));
        self.buffer = buffer.map_err(io::Error::other)?;
        if self.buffer.len() >= BUFFERED { self.flush() } else { Ok(()) }
    }

    pub fn has_unwritten(&self) -> bool {
        !self.buffer.is_empty()
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.output.write_all(&self.buffer)?;
        self.buffer.clear();
        Ok(())
    }
}

/// Keeps the largest processes.
fn abridge(sample: &Sample) -> Sample {
    let mut sample = sample.clone();
    sample.processes.sort_by_key(|process| std::cmp::Reverse(process.pss_bytes));
    sample.processes.truncate(MOST_PROCESSES);
    for process in &mut sample.processes {
        process.program = process.program.chars().take(LONGEST_PROGRAM).collect();
        process.contexts.truncate(MOST_CONTEXTS);
    }
    sample
}

fn shorten(text: &str) -> &str {
    let end = (0..=LONGEST_STRING.min(text.len())).rfind(|&end| text.is_char_boundary(end));
    &text[..end.unwrap_or(0)]
}
