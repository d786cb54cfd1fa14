//! Finding memory failures in a log of any size, in one pass and in constant memory.

mod figures;
mod normal;
mod sighting;
mod signs;

use std::io::{self, Read};
use std::sync::LazyLock;

use aho_corasick::{AhoCorasick, Match, MatchKind};

use normal::{LONGEST_ESCAPE, Reduced};
pub use sighting::Failure;
use sighting::Sighting;

const CHUNK: u64 = 1 << 18;
/// How far a message may reach before and after its phrase, in reduced text. It ends sooner if
/// another begins.
const BEFORE: usize = 300;
const AFTER: usize = 8192;
/// A phrase this soon after another is part of the same message.
const SAME_MESSAGE: usize = 48;

static PHRASES: LazyLock<AhoCorasick> = LazyLock::new(|| {
    let mut builder = AhoCorasick::builder();
    let phrases = signs::PHRASES.iter().map(|&(phrase, _)| phrase);
    builder
        .match_kind(MatchKind::LeftmostFirst)
        .build(phrases)
        .expect("the phrases are few and short")
});

/// The failures of one or more logs, in the order of their first appearance.
#[derive(Debug, Default)]
pub(crate) struct Failures {
    pub listed: Vec<Failure>,
    /// How many messages did not fit in the list.
    pub unlisted: u64,
}

impl Failures {
    const MOST_LISTED: usize = 50;

    pub fn scan(&mut self, file: &str, input: impl Read, rank: Option<u32>) -> io::Result<()> {
        let mut input = vramp_trace::decode(input);
        let (mut raw, mut reduced) = (Vec::new(), Reduced::new());
        // The text before this has been searched.
        let mut searched = 0;
        loop {
            let ended = input.by_ref().take(CHUNK).read_to_end(&mut raw)? == 0;
            let whole = if ended { raw.len() } else { raw.len().saturating_sub(LONGEST_ESCAPE) };
            raw.drain(..reduced.add(&raw, whole));
            let complete = reduced.text.len().saturating_sub(if ended { 0 } else { AFTER });
            searched = self.search(&reduced, searched..complete, file, rank);
            if ended {
                return Ok(());
            }
            let forgotten = searched.saturating_sub(BEFORE);
            reduced.forget(forgotten);
            searched -= forgotten;
        }
    }

    /// Reads the messages that start in `range`, and returns where to go on from.
    fn search(
        &mut self,
        reduced: &Reduced,
        range: std::ops::Range<usize>,
        file: &str,
        rank: Option<u32>,
    ) -> usize {
        let text = reduced.text.as_slice();
        let find = |from: usize| PHRASES.find(aho_corasick::Input::new(text).range(from..));
        let sign_of = |found: Match| signs::PHRASES[found.pattern().as_usize()].1;
        let mut resume = range.end.max(range.start);
        let mut next = find(range.start);
        while let Some(found) = next.filter(|found| found.start() < range.end) {
            let (start, sign) = (found.start(), sign_of(found));
            resume = resume.max(found.end());
            next = find(found.end());
            // Such as "Allocation on device 0" and then "would exceed allowed memory".
            while let Some(part) = next.filter(|part| {
                part.start() < start + SAME_MESSAGE
                    && sign_of(*part) == sign
                    && part.pattern() != found.pattern()
            }) {
                resume = resume.max(part.end());
                next = find(part.end());
            }
            let end = next.map_or(text.len(), |next| next.start()).min(start + AFTER);
            let (earliest, (line, line_end)) =
                (start.saturating_sub(BEFORE), reduced.line_at(start));
            let (before, message) = (&text[earliest..start], &text[start..end]);
            let sides = (
                &text[line.start.max(earliest)..start],
                &text[found.end().min(line_end)..line_end],
            );
            let phrase = signs::PHRASES[found.pattern().as_usize()].0;
            if let Some((sign, kind)) =
                (signs::Context { phrase, before, message, line: sides }).confirm(sign)
            {
                let figures = figures::read(&message[..message.len().min(sign.reach())]);
                self.add(Sighting {
                    sign,
                    kind,
                    figures,
                    file,
                    line: line.number,
                    rank: line.rank.or(rank),
                });
            }
        }
        resume
    }

    fn add(&mut self, sighting: Sighting) {
        let cause = sighting.cause();
        let known = self.listed.iter().position(|failure| failure.is_repeated_by(&sighting, cause));
        match known {
            Some(known) => self.listed[known].repeat(sighting),
            None if self.listed.len() < Self::MOST_LISTED => {
                self.listed.push(Failure::new(sighting))
            }
            None => self.unlisted += 1,
        }
    }
}
