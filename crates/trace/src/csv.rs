//! Traces as CSV, with the columns `op,id,bytes,stream`.

use std::collections::hash_map::Entry;
use std::io::{self, BufRead, BufReader, Read};

use csv::ByteRecord;
use rustc_hash::FxHashMap;

use crate::model::{Event, MOST_EVENTS, MOST_LIVE_BYTES, MOST_STREAMS, Trace};
use crate::stacks::NO_STACK;

pub(crate) const COLUMNS: [&str; 4] = ["op", "id", "bytes", "stream"];
const LONGEST_ROW: u64 = 1 << 16;

#[derive(Debug, thiserror::Error)]
pub enum TableError {
    #[error("the file is empty")]
    Empty,
    #[error("the trace has no allocations")]
    NoAllocations,
    #[error("line {line}: {problem}")]
    Line { line: u64, problem: Problem },
}

#[derive(Debug, thiserror::Error)]
pub enum Problem {
    #[error("expected the header `op,id,bytes,stream`, but found {0:?}")]
    Header(String),
    #[error("unknown op {0:?}; expected alloc, free or step")]
    UnknownOp(String),
    #[error("`{0}` is missing")]
    Missing(&'static str),
    #[error("`{0}` must be a whole number in plain digits, but is {1:?}")]
    NotANumber(&'static str, String),
    #[error("the row has more fields than the header")]
    TooManyFields,
    #[error("block {0} is allocated again before it is freed")]
    StillLive(u64),
    #[error("block {0} is freed, but is not allocated")]
    NotLive(u64),
    #[error("the row is longer than {LONGEST_ROW} bytes, or a quote is never closed")]
    TooLong,
    #[error("more than {} TiB is live at once, which is the limit", MOST_LIVE_BYTES >> 40)]
    TooLarge,
    #[error("the trace has more than {0} {1}, which is the limit")]
    TooMany(usize, &'static str),
    #[error("the file is cut off or damaged here ({0})")]
    Unreadable(io::Error),
}

/// Reads a trace from text that may have a byte-order mark.
pub fn read_table(input: impl Read) -> Result<Trace, TableError> {
    let mut input = BufReader::new(crate::encoding::decode(input));
    let mut header = Vec::new();
    let mut skipped = 0;
    while header.trim_ascii().is_empty() {
        header.clear();
        skipped += 1;
        let read = input.by_ref().take(LONGEST_ROW).read_until(b'\n', &mut header);
        let unreadable =
            |error| TableError::Line { line: skipped, problem: Problem::Unreadable(error) };
        if read.map_err(unreadable)? == 0 {
            return Err(TableError::Empty);
        }
    }
    // Spreadsheets in many countries save with semicolons. The header shows which was used.
    let delimiter = header.iter().copied().find(|byte| b",;\t".contains(byte)).unwrap_or(b',');
    let mut reader = csv::ReaderBuilder::new()
        .delimiter(delimiter)
        .has_headers(false)
        .flexible(true)
        .from_reader(LineCounter::new(header.chain(input), skipped));
    let mut row = ByteRecord::new();
    let mut builder: Option<Builder> = None;
    loop {
        reader.get_mut().row_bytes = 0;
        let result = match reader.read_byte_record(&mut row) {
            Ok(false) => break,
            Ok(true) => match &mut builder {
                Some(builder) => builder.add(&row),
                None => Builder::new(&row).map(|new| builder = Some(new)),
            },
            Err(_) if reader.get_ref().row_bytes > LONGEST_ROW => Err(Problem::TooLong),
            Err(error) => Err(Problem::Unreadable(error.into())),
        };
        result.map_err(|problem| TableError::Line { line: reader.get_ref().line, problem })?;
    }
    let builder = builder.filter(|builder| builder.blocks > 0);
    builder.map(|builder| builder.trace).ok_or(TableError::NoAllocations)
}

/// Feeds the CSV reader a line at a time. Its own line numbers are off after blank lines and with
/// CRLF, and it would buffer a row of any length.
struct LineCounter<R> {
    input: R,
    /// The line of the last byte passed on.
    line: u64,
    line_ended: bool,
    row_bytes: u64,
}

impl<R> LineCounter<R> {
    fn new(input: R, line: u64) -> Self {
        LineCounter { input, line, line_ended: false, row_bytes: 0 }
    }
}

impl<R: BufRead> Read for LineCounter<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.row_bytes > LONGEST_ROW {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let available = self.input.fill_buf()?;
        let line = available.split_inclusive(|&byte| byte == b'\n').next().unwrap_or_default();
        let count = line.len().min(out.len());
        out[..count].copy_from_slice(&line[..count]);
        self.input.consume(count);
        if count > 0 {
            self.line += u64::from(self.line_ended);
            self.line_ended = out[count - 1] == b'\n';
            self.row_bytes += count as u64;
        }
        Ok(count)
    }
}

struct Builder {
    trace: Trace,
    /// Where each of [`COLUMNS`] is in a row.
    positions: [usize; 4],
    width: usize,
    /// The number and size of each live block, by its id in the file.
    live: FxHashMap<u64, (u32, u64)>,
    live_bytes: u64,
    blocks: u32,
    streams: FxHashMap<u64, u16>,
}

impl Builder {
    fn new(header: &ByteRecord) -> Result<Self, Problem> {
        let mut positions = [0; 4];
        for (position, name) in positions.iter_mut().zip(COLUMNS) {
            let is_it = |field: &[u8]| field.trim_ascii().eq_ignore_ascii_case(name.as_bytes());
            let found = || excerpt(&header.iter().collect::<Vec<_>>().join(&b','));
            *position = header.iter().position(is_it).ok_or_else(|| Problem::Header(found()))?;
        }
        Ok(Builder {
            trace: Trace::default(),
            positions,
            width: header.len(),
            live: FxHashMap::default(),
            live_bytes: 0,
            blocks: 0,
            streams: FxHashMap::default(),
        })
    }

    fn add(&mut self, row: &ByteRecord) -> Result<(), Problem> {
        let is_blank = |field: &[u8]| field.trim_ascii().is_empty();
        if row.iter().all(is_blank) {
            return Ok(());
        }
        if !row.iter().skip(self.width).all(is_blank) {
            return Err(Problem::TooManyFields);
        }
        if self.trace.events.len() == MOST_EVENTS {
            return Err(Problem::TooMany(MOST_EVENTS, "events"));
        }
        let fields = self.positions.map(|at| row.get(at).unwrap_or_default().trim_ascii());
        let number = |column: usize| match fields[column] {
            [] => Err(Problem::Missing(COLUMNS[column])),
            field => (str::from_utf8(field).ok())
                .and_then(|text| text.parse::<u64>().ok())
                .ok_or_else(|| Problem::NotANumber(COLUMNS[column], excerpt(field))),
        };
        let event = match fields[0] {
            op if op.eq_ignore_ascii_case(b"alloc") => {
                self.alloc(number(1)?, number(2)?, number(3)?)?
            }
            op if op.eq_ignore_ascii_case(b"free") => self.free(number(1)?)?,
            op if op.eq_ignore_ascii_case(b"step") => Event::Step,
            op => return Err(Problem::UnknownOp(excerpt(op))),
        };
        self.trace.events.push(event);
        Ok(())
    }

    fn alloc(&mut self, id: u64, bytes: u64, stream: u64) -> Result<Event, Problem> {
        let Entry::Vacant(entry) = self.live.entry(id) else { return Err(Problem::StillLive(id)) };
        entry.insert((self.blocks, bytes));
        self.blocks += 1;
        self.live_bytes = self.live_bytes.saturating_add(bytes);
        self.trace.peak_live_bytes = self.trace.peak_live_bytes.max(self.live_bytes);
        let next = self.streams.len() as u16;
        let stream = *self.streams.entry(stream).or_insert(next);
        if self.live_bytes > MOST_LIVE_BYTES {
            Err(Problem::TooLarge)
        } else if self.streams.len() > MOST_STREAMS {
            Err(Problem::TooMany(MOST_STREAMS, "streams"))
        } else {
            Ok(Event::Alloc { bytes, stream, stack: NO_STACK })
        }
    }

    fn free(&mut self, id: u64) -> Result<Event, Problem> {
        let (block, bytes) = self.live.remove(&id).ok_or(Problem::NotLive(id))?;
        self.live_bytes -= bytes;
        Ok(Event::Free { block })
    }
}

/// Enough of a field to recognise it. Messages print it with `{:?}`, which escapes control codes.
fn excerpt(field: &[u8]) -> String {
    String::from_utf8_lossy(field).chars().take(40).collect()
}
