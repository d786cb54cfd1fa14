//! Reducing a log to the characters that survive any terminal, notebook or web page.
//!
//! What is left is lower-case ASCII without spaces, quotes, colours, JSON's escapes or ranks'
//! prefixes. So a message reads the same however it was wrapped, boxed or escaped.

/// A stretch of the reduced text that came from one line.
#[derive(Clone, Copy)]
pub(super) struct Line {
    pub start: usize,
    pub number: u64,
    pub rank: Option<u32>,
}

/// No escape sequence or prefix that is removed is longer.
pub(super) const LONGEST_ESCAPE: usize = 48;

/// What each byte becomes, or zero if it is dropped.
const KEPT: [u8; 256] = {
    let mut table = [0; 256];
    let mut byte = b'!';
    while byte <= b'~' {
        if !matches!(byte, b'\'' | b'"' | b'`' | b'|' | b'*') {
            table[byte as usize] = byte.to_ascii_lowercase();
        }
        byte += 1;
    }
    table
};

pub(super) struct Reduced {
    pub text: Vec<u8>,
    /// Ascending, never empty, and without lines that left no text.
    lines: Vec<Line>,
    at_line_start: bool,
}

impl Reduced {
    pub fn new() -> Self {
        let lines = vec![Line { start: 0, number: 1, rank: None }];
        Reduced { text: Vec::new(), lines, at_line_start: true }
    }

    /// Adds at least the first `count` bytes of `raw`, and returns how many it took. The rest may
    /// complete an escape sequence.
    pub fn add(&mut self, raw: &[u8], count: usize) -> usize {
        let mut at = 0;
        while at < count {
            if std::mem::take(&mut self.at_line_start)
                && let Some((rank, length)) = rank_prefix(&raw[at..])
            {
                self.last_line().rank = Some(rank);
                at += length;
                continue;
            }
            let plain = memchr::memchr3(b'\n', b'\\', 0x1b, &raw[at..count]).unwrap_or(count - at);
            self.add_plain(&raw[at..at + plain]);
            at += plain;
            if at == count {
                break;
            } else if raw[at] == b'\n' {
                self.end_line();
            }
            at += escape_length(&raw[at..]);
        }
        at
    }

    fn add_plain(&mut self, raw: &[u8]) {
        // Without a branch for each byte, since spaces come unpredictably.
        let mut end = self.text.len();
        self.text.resize(end + raw.len(), 0);
        let text = self.text.as_mut_slice();
        for &byte in raw {
            text[end] = KEPT[usize::from(byte)];
            end += usize::from(KEPT[usize::from(byte)] != 0);
        }
        self.text.truncate(end);
    }

    fn last_line(&mut self) -> &mut Line {
        self.lines.last_mut().expect("there is always a line")
    }

    fn end_line(&mut self) {
        let (start, last) = (self.text.len(), *self.last_line());
        if last.start == start {
            self.lines.pop();
        }
        self.lines.push(Line { start, number: last.number + 1, rank: None });
        self.at_line_start = true;
    }

    /// The line in which this offset lies, and where that ends.
    pub fn line_at(&self, offset: usize) -> (Line, usize) {
        let next = self.lines.partition_point(|line| line.start <= offset);
        (self.lines[next - 1], self.lines.get(next).map_or(self.text.len(), |line| line.start))
    }

    /// Forgets the first `count` bytes of the text.
    pub fn forget(&mut self, count: usize) {
        self.text.drain(..count);
        self.lines.drain(..self.lines.partition_point(|line| line.start <= count) - 1);
        self.lines.iter_mut().for_each(|line| line.start = line.start.saturating_sub(count));
    }
}

/// Reads `[rank3]:`, and gives its length.
fn rank_prefix(raw: &[u8]) -> Option<(u32, usize)> {
    let rest = raw.strip_prefix(b"[rank")?;
    let digits = rest.iter().take(9).take_while(|byte| byte.is_ascii_digit()).count();
    let rank = str::from_utf8(&rest[..digits]).ok()?.parse().ok()?;
    rest[digits..].starts_with(b"]:").then_some((rank, "[rank]:".len() + digits))
}

/// The length of the line break, colour code or backslash escape at the start of `raw`.
fn escape_length(raw: &[u8]) -> usize {
    let colour = |introducer: usize| {
        let Some([b'[', code @ ..]) = raw.get(introducer..raw.len().min(LONGEST_ESCAPE)) else {
            return introducer;
        };
        let parameters = code.iter().take_while(|byte| (b'0'..=b'?').contains(byte)).count();
        introducer + 1 + (parameters + 1).min(code.len())
    };
    let is_hex = |digits: &[&u8]| digits.iter().all(|digit| digit.is_ascii_hexdigit());
    match raw {
        [0x1b, ..] => colour(1),
        [b'\\', b'u', b'0', b'0', b'1', b'b' | b'B', ..] => colour(6),
        [b'\\', b'x', b'1', b'b' | b'B', ..] | [b'\\', b'0', b'3', b'3', ..] => colour(4),
        [b'\\', b'u', a, b, c, d, ..] if is_hex(&[a, b, c, d]) => 6,
        [b'\\', b'x', a, b, ..] if is_hex(&[a, b]) => 4,
        [b'\\', b'n' | b'r' | b't', ..] => 2,
        _ => 1,
    }
}
