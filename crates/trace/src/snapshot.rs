//! PyTorch's memory snapshots, from 2.0 on: a dict of `segments` and `device_traces`, or only the
//! list of segments. Each dict is recognised by its keys as soon as the pickle completes it.

use std::collections::BTreeMap;
use std::io::BufRead;

use crate::builder::{Allocation, Builder};
use crate::error::ReadError;
use crate::model::{History, Profile};
use crate::pickle::{self, Token, Value, Visitor};
use crate::stacks::{NO_STACK, Stacks};
use crate::steps;

/// The strings that matter. They are stored first, so that each one's id is its place here.
macro_rules! words {
    ($($name:ident)*) => {
        #[allow(non_camel_case_types)]
        #[derive(Clone, Copy, PartialEq)]
        enum Word { $($name),* }
        const WORDS: &[(Word, &str)] = &[$((Word::$name, stringify!($name))),*];
    };
}
words! {
    action addr address allocated_size blocks device device_traces filename frames history line name
    real_size requested_size segments size state stream total_size
    inactive alloc free free_requested free_completed segment_alloc segment_free segment_map
    segment_unmap
}
/// The words up to here are keys.
const KEYS: usize = Word::total_size as usize + 1;

const NOT_A_SNAPSHOT: ReadError = ReadError::Foreign("a pickle of something else");
const MOST_BLOCKS: usize = 10_000_000;

/// A token is a kind, in its top bits, and an index into that kind's table.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    String = 1,
    Frame,
    Stack,
    /// In `Digest::entries`, until its list takes it.
    Entry,
    Timeline,
    List,
    Dict,
}

const INDEX_BITS: u32 = 29;

fn token(kind: Kind, index: usize) -> Result<Token, ReadError> {
    match index < (1 << INDEX_BITS) - 1 {
        true => Ok(Token((kind as u32) << INDEX_BITS | index as u32)),
        false => Err(ReadError::Limit("500 million objects of one kind")),
    }
}

#[inline]
fn index(value: Value, kind: Kind) -> Option<usize> {
    let Value::Token(Token(bits)) = value else { return None };
    (bits >> INDEX_BITS == kind as u32).then_some((bits & ((1 << INDEX_BITS) - 1)) as usize)
}

/// A dict's values, by key.
struct Fields([Value; KEYS]);

impl Fields {
    fn new(items: &[Value]) -> Self {
        let mut fields = [Value::Token(Token::OTHER); KEYS];
        for pair in items.chunks_exact(2) {
            if let Some(field) = index(pair[0], Kind::String).and_then(|key| fields.get_mut(key)) {
                *field = pair[1];
            }
        }
        Fields(fields)
    }

    fn index(&self, key: Word, kind: Kind) -> Option<usize> {
        index(self.0[key as usize], kind)
    }

    fn number(&self, key: Word) -> Option<u64> {
        let Value::Int(number) = self.0[key as usize] else { return None };
        Some(number as u64)
    }

    fn word(&self, key: Word) -> Option<Word> {
        WORDS.get(self.index(key, Kind::String)?).map(|&(word, _)| word)
    }

    fn stack(&self) -> Option<u32> {
        self.index(Word::frames, Kind::Stack).map(|stack| stack as u32)
    }
}

struct Entry {
    action: Option<Word>,
    address: u64,
    block: Allocation,
}

#[derive(Default)]
struct Timeline {
    builder: Builder,
    /// Reserved bytes, relative to the start, now and at their highest.
    reserved: i128,
    most_reserved: i128,
}

#[derive(Default)]
struct Digest {
    stacks: Stacks,
    entries: Vec<Entry>,
    /// How many came before those in `entries`.
    entries_taken: usize,
    timelines: Vec<Timeline>,
    /// The items of every other list and dict, each as a range of `values`.
    containers: Vec<std::ops::Range<usize>>,
    values: Vec<Value>,
    frames: Vec<u32>,
}

impl Visitor for Digest {
    fn string(&mut self, text: &str) -> Result<Token, ReadError> {
        token(Kind::String, self.stacks.add_string(text) as usize)
    }

    fn dict(&mut self, items: &[Value]) -> Result<Token, ReadError> {
        let fields = Fields::new(items);
        let string = |key| fields.index(key, Kind::String).map(|id| id as u32);
        if string(Word::action).is_some() {
            let number = |key| fields.number(key).unwrap_or(0);
            let (bytes, stream) = (number(Word::size), number(Word::stream));
            let block = Allocation { bytes, stream, stack: fields.stack().unwrap_or(NO_STACK) };
            self.entries.push(Entry {
                action: fields.word(Word::action),
                address: number(Word::addr),
                block,
            });
            token(Kind::Entry, self.entries_taken + self.entries.len() - 1)
        } else if let (Some(file), Some(function)) = (string(Word::filename), string(Word::name)) {
            let line = fields.number(Word::line).and_then(|line| line.try_into().ok()).unwrap_or(0);
            token(Kind::Frame, self.stacks.add_frame(file, line, function) as usize)
        } else if [Word::size, Word::total_size, Word::real_size]
            .iter()
            .any(|&key| fields.number(key).is_some())
            || fields.index(Word::segments, Kind::List).is_some()
        {
            self.keep(Kind::Dict, items)
        } else {
            Ok(Token::OTHER)
        }
    }

    /// A list of entries shrinks to one item: the timeline that has taken them.
    fn list_grew(&mut self, items: &mut Vec<Value>) -> Result<(), ReadError> {
        let Some(&first) = items.first() else { return Ok(()) };
        let timeline = match (index(first, Kind::Timeline), index(first, Kind::Entry)) {
            // A list of timelines starts with one too.
            (Some(timeline), _)
                if items.last().is_some_and(|&last| index(last, Kind::Entry).is_some()) =>
            {
                timeline
            }
            (_, Some(_)) => {
                self.timelines.push(Timeline::default());
                self.timelines.len() - 1
            }
            _ => return Ok(()),
        };
        for entry in items.iter().filter_map(|&item| index(item, Kind::Entry)) {
            let entry = entry.checked_sub(self.entries_taken).and_then(|at| self.entries.get(at));
            let entry = entry.ok_or(ReadError::Damaged("one event is in its traces twice"))?;
            self.timelines[timeline].add(entry)?;
        }
        self.entries_taken += self.entries.len();
        self.entries.clear();
        *items = vec![Value::Token(token(Kind::Timeline, timeline)?), GROWING];
        Ok(())
    }

    fn list(&mut self, items: &[Value]) -> Result<Token, ReadError> {
        match *items {
            [Value::Token(timeline), GROWING] => Ok(timeline),
            [first, ..] if index(first, Kind::Frame).is_some() => {
                self.frames.clear();
                self.frames.extend(
                    items.iter().filter_map(|&item| Some(index(item, Kind::Frame)? as u32)),
                );
                token(Kind::Stack, self.stacks.add_stack(&self.frames) as usize)
            }
            [] => token(Kind::List, 0),
            _ => self.keep(Kind::List, items),
        }
    }
}

/// Follows the timeline in a list of entries, to tell that from a list that holds one timeline.
const GROWING: Value = Value::Token(Token(1));

impl Timeline {
    fn add(&mut self, entry: &Entry) -> Result<(), ReadError> {
        let Entry { action, address, block } = *entry;
        match action {
            Some(Word::alloc) => self.builder.alloc(address, block)?,
            Some(Word::free_requested) => self.builder.request_free(address, block)?,
            Some(Word::free_completed | Word::free) => {
                self.builder.complete_free(address, block)?
            }
            Some(Word::segment_alloc | Word::segment_map) => {
                self.reserved += i128::from(block.bytes)
            }
            Some(Word::segment_free | Word::segment_unmap) => {
                self.reserved -= i128::from(block.bytes)
            }
            _ => {}
        }
        self.most_reserved = self.most_reserved.max(self.reserved);
        Ok(())
    }
}

impl Digest {
    fn keep(&mut self, kind: Kind, items: &[Value]) -> Result<Token, ReadError> {
        if self.containers.len() > MOST_BLOCKS || self.values.len() > 10 * MOST_BLOCKS {
            return Err(ReadError::Limit("10 million blocks"));
        }
        self.containers.push(self.values.len()..self.values.len() + items.len());
        self.values.extend_from_slice(items);
        token(kind, self.containers.len() - 1)
    }

    fn items(&self, value: Value, kind: Kind) -> Option<&[Value]> {
        Some(&self.values[self.containers[index(value, kind)?].clone()])
    }

    fn fields(&self, value: Value) -> Result<Fields, ReadError> {
        self.items(value, Kind::Dict).map(Fields::new).ok_or(NOT_A_SNAPSHOT)
    }

    fn list_in(&self, fields: &Fields, key: Word) -> &[Value] {
        self.items(fields.0[key as usize], Kind::List).unwrap_or_default()
    }

    /// Counts a segment into its GPU's history, and returns how many blocks it has.
    fn add_segment(
        &self,
        segment: &Fields,
        gpu: &mut (History, Timeline),
    ) -> Result<usize, ReadError> {
        let (history, timeline) = gpu;
        let total = segment.number(Word::total_size).ok_or(NOT_A_SNAPSHOT)?;
        let allocated = segment.number(Word::allocated_size).unwrap_or(0);
        history.reserved_bytes = history.reserved_bytes.saturating_add(total);
        history.allocated_bytes = history.allocated_bytes.saturating_add(allocated);
        // Old blocks have no address, and have their stack and request in a `history`.
        let mut address = segment.number(Word::address).unwrap_or(0);
        let blocks = self.list_in(segment, Word::blocks);
        for &block in blocks {
            let block = self.fields(block)?;
            let size = block.number(Word::size).ok_or(NOT_A_SNAPSHOT)?;
            if block.word(Word::state) != Some(Word::inactive) {
                let old = self
                    .list_in(&block, Word::history)
                    .first()
                    .and_then(|&old| self.fields(old).ok());
                let old = old.as_ref().unwrap_or(&block);
                let bytes = block.number(Word::requested_size).or(old.number(Word::real_size));
                let stream = segment.number(Word::stream).unwrap_or(0);
                let stack = old.stack().unwrap_or(NO_STACK);
                timeline.builder.survivor(
                    address,
                    Allocation { bytes: bytes.unwrap_or(size), stream, stack },
                )?;
            }
            address = address.wrapping_add(size);
        }
        Ok(blocks.len())
    }
}

pub(crate) fn read(input: impl BufRead) -> Result<Profile, ReadError> {
    // Every empty list is the first container.
    let mut digest = Digest::default();
    digest.keep(Kind::List, &[])?;
    for (_, word) in WORDS {
        digest.stacks.add_string(word);
    }
    let root = pickle::read(input, &mut digest)?;
    let mut timelines = std::mem::take(&mut digest.timelines);
    let (segments, traces) = match digest.items(root, Kind::List) {
        Some(segments) => (segments, &[][..]),
        None => {
            let root = digest.fields(root)?;
            root.index(Word::segments, Kind::List).ok_or(NOT_A_SNAPSHOT)?;
            (digest.list_in(&root, Word::segments), digest.list_in(&root, Word::device_traces))
        }
    };

    let mut gpus = BTreeMap::<u16, (History, Timeline)>::new();
    for (gpu, &trace) in (0..=u16::MAX).zip(traces) {
        if let Some(timeline) = index(trace, Kind::Timeline) {
            gpus.entry(gpu).or_default().1 = std::mem::take(&mut timelines[timeline]);
        }
    }
    // A pickle can name one long list many times over, so the limit is on what is visited.
    let mut blocks = 0;
    for &segment in segments {
        let segment = digest.fields(segment)?;
        let gpu =
            segment.number(Word::device).unwrap_or(0).try_into().map_err(|_| NOT_A_SNAPSHOT)?;
        blocks += digest.add_segment(&segment, gpus.entry(gpu).or_default())?;
        if blocks > MOST_BLOCKS {
            return Err(ReadError::Limit("10 million blocks"));
        }
    }

    let mut profile = Profile { stacks: digest.stacks, ..Profile::default() };
    for (gpu, (mut history, timeline)) in gpus {
        let above_the_end =
            u64::try_from(timeline.most_reserved - timeline.reserved).unwrap_or(u64::MAX);
        history.peak_reserved_bytes = Some(history.reserved_bytes.saturating_add(above_the_end));
        history.gpu = gpu;
        history.trace = timeline.builder.finish(&[])?;
        history.inferred_steps = steps::infer(&mut history.trace, profile.stacks.count());
        if history.reserved_bytes > 0 || !history.trace.events.is_empty() {
            profile.histories.push(history);
        }
    }
    Ok(profile)
}
