use std::collections::BTreeMap;
use std::io::{self, BufRead, Read};

use super::format::{LONGEST_RECORD, MAGIC, Record, VERSION};
use crate::builder::{Allocation, Builder};
use crate::error::ReadError;
use crate::host::Sample;
use crate::model::{History, MOST_EVENTS, Profile};
use crate::stacks::NO_STACK;
use crate::steps;

const MOST_ERRORS: usize = 100;
const MOST_GPUS: usize = 64;
const DAMAGED: ReadError = ReadError::Damaged("it has a record that makes no sense");

#[derive(Default)]
struct Gpu {
    history: History,
    builder: Builder,
    /// For each source of steps, where they ended.
    steps: [Vec<usize>; 3],
}

#[derive(Default)]
struct Reader {
    profile: Profile,
    /// From the file's numbers to those of `profile.stacks`. Stack 0 is not listed.
    frames: Vec<u32>,
    stacks: Vec<u32>,
    gpus: BTreeMap<u16, Gpu>,
    stream: (u16, u64),
    address: u64,
    step_count: usize,
}

/// Reads as far as the file goes. It may stop anywhere after its header.
pub(crate) fn read(mut input: impl BufRead) -> Result<Profile, ReadError> {
    let mut header = [0; MAGIC.len() + 1];
    input.read_exact(&mut header)?;
    if let [.., version] = header
        && version != VERSION
    {
        return Err(ReadError::Version(version));
    }
    let mut reader = Reader::default();
    let mut buffer = Vec::new();
    reader.profile.cut_off = 'file: loop {
        let before = buffer.len();
        match input.by_ref().take(1 << 20).read_to_end(&mut buffer) {
            // A gzipped copy of a running job's file may be cut off too.
            Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => return Err(error.into()),
            _ if buffer.len() == before => break true,
            _ => {}
        }
        let mut rest = buffer.as_slice();
        loop {
            match postcard::take_from_bytes(rest) {
                Ok((Record::End, _)) => break 'file false,
                Ok((record, after)) => {
                    reader.add(record)?;
                    rest = after;
                }
                Err(postcard::Error::DeserializeUnexpectedEnd) if rest.len() < LONGEST_RECORD => {
                    break;
                }
                Err(_) => return Err(DAMAGED),
            }
        }
        buffer.drain(..buffer.len() - rest.len());
    };
    reader.finish()
}

impl Reader {
    fn gpu(&mut self, gpu: u16) -> Result<&mut Gpu, ReadError> {
        if self.gpus.len() > MOST_GPUS {
            return Err(ReadError::Limit("64 GPUs"));
        }
        Ok(self.gpus.entry(gpu).or_default())
    }

    fn add(&mut self, record: Record) -> Result<(), ReadError> {
        let stacks = &mut self.profile.stacks;
        match record {
            Record::Alloc { moved, bytes, stack } => {
                self.address = self.address.wrapping_add_signed(moved);
                let stack = match stack.checked_sub(1) {
                    Some(listed) => *self.stacks.get(listed as usize).ok_or(DAMAGED)?,
                    None => NO_STACK,
                };
                let ((gpu, stream), address) = (self.stream, self.address);
                self.gpu(gpu)?.builder.alloc(address, Allocation { bytes, stream, stack })?;
            }
            Record::Free { moved } => {
                self.address = self.address.wrapping_add_signed(moved);
                // A process's GPUs share one space of addresses.
                for gpu in self.gpus.values_mut() {
                    gpu.builder.free(self.address)?;
                }
            }
            Record::Stream { gpu, stream } => self.stream = (gpu, stream),
            Record::Frame { file, line, function } => {
                let [file, function] = [file, function].map(|text| stacks.add_string(text));
                self.frames.push(stacks.add_frame(file, line, function));
            }
            Record::Stack { frames } => {
                let frames = frames.iter().map(|&frame| self.frames.get(frame as usize).copied());
                self.stacks
                    .push(stacks.add_stack(&frames.collect::<Option<Vec<_>>>().ok_or(DAMAGED)?));
            }
            Record::Step(source) => {
                self.step_count += self.gpus.len();
                for gpu in self.gpus.values_mut() {
                    gpu.steps[source as usize].push(gpu.builder.position());
                }
            }
            Record::Usage { gpu, reserved, allocated, peak_reserved } => {
                let history = &mut self.gpu(gpu)?.history;
                (history.reserved_bytes, history.allocated_bytes) = (reserved, allocated);
                history.peak_reserved_bytes = Some(peak_reserved);
            }
            Record::OutOfMemory { message } => {
                // Batch-size finders fail often and early. The last failure is the one that counts.
                self.profile.errors.truncate(MOST_ERRORS - 1);
                self.profile.errors.push(message.to_owned());
            }
            Record::Process { rank, .. } => self.profile.rank = rank,
            Record::End => {}
            Record::Host(sample) => {
                let host = &mut self.profile.host;
                let is_above = |peak: &Sample| sample.job_bytes() >= peak.job_bytes();
                if sample.has_workers() && host.peak_with_workers.as_ref().is_none_or(is_above) {
                    host.peak_with_workers = Some(sample.clone());
                }
                if host.peak.as_ref().is_none_or(is_above) {
                    host.peak = Some(sample);
                }
            }
            Record::Finding(finding) => {
                self.profile.host.findings.truncate(MOST_ERRORS - 1);
                self.profile.host.findings.push(finding);
            }
        }
        if self.step_count.max(self.frames.len()).max(self.stacks.len()) > MOST_EVENTS {
            return Err(ReadError::Limit("100 million events"));
        }
        Ok(())
    }

    fn finish(mut self) -> Result<Profile, ReadError> {
        for (gpu, Gpu { mut history, builder, steps }) in self.gpus {
            let recorded = steps.iter().find(|ends| !ends.is_empty());
            history.gpu = gpu;
            history.trace = builder.finish(recorded.map_or(&[], Vec::as_slice))?;
            history.inferred_steps =
                recorded.is_none() && steps::infer(&mut history.trace, self.profile.stacks.count());
            self.profile.histories.push(history);
        }
        Ok(self.profile)
    }
}
