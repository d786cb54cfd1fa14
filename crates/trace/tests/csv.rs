use std::io::Write;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use vramp_trace::{Event, TableError, Trace, decompress, read_table};

const CLEAN: &str =
    "op,id,bytes,stream\nalloc,7,100,0\nalloc,9,50,41\nfree,7,,\nstep,,,\nalloc,7,20,0\n";

fn read(bytes: impl AsRef<[u8]>) -> Result<Trace, TableError> {
    read_table(decompress(bytes.as_ref()).unwrap())
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn blocks_and_streams_are_renumbered() {
    let events = vec![
        Event::Alloc { bytes: 100, stream: 0, stack: 0 },
        Event::Alloc { bytes: 50, stream: 1, stack: 0 },
        Event::Free { block: 0 },
        Event::Step,
        Event::Alloc { bytes: 20, stream: 0, stack: 0 },
    ];
    assert_eq!(read(CLEAN).unwrap(), Trace { events, peak_live_bytes: 150, earlier_blocks: 0 });
}

#[test]
fn files_as_people_save_them_read_like_the_clean_one() {
    let utf16 = format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let reordered =
        CLEAN.lines().map(|line| line.rsplit(',').collect::<Vec<_>>().join(",") + ",x\n");
    let variants: [Vec<u8>; 10] = [
        gzip(CLEAN),
        utf16,
        format!("\u{feff}{CLEAN}").into(),
        CLEAN.replace('\n', "\r\n").into(),
        CLEAN.replace('\n', "\r").into(),
        CLEAN.replace(',', ";").into(),
        CLEAN.replace(',', " , ").to_uppercase().into(),
        format!("\n\n{CLEAN},,,\n\n").into(),
        CLEAN.replace(",,,", "").replace(",,", "").trim_end().into(),
        reordered.collect::<String>().into(),
    ];
    for (index, variant) in variants.iter().enumerate() {
        assert_eq!(read(variant).unwrap(), read(CLEAN).unwrap(), "variant {index}");
    }
}

#[test]
fn a_bad_row_is_named_by_its_line() {
    let long = format!("alloc,\"{}", "1\n".repeat(40_000));
    for (row, expected) in [
        ("resize,1,,", "unknown op \"resize\""),
        ("alloc,1,,0", "`bytes` is missing"),
        ("alloc,1,1.2E+09,0", "plain digits, but is \"1.2E+09\""),
        ("alloc,1,-5,0", "plain digits"),
        ("alloc,1,1,024,0", "more fields"),
        ("alloc,9,5,0", "block 9 is allocated again"),
        ("free,8,,", "block 8 is freed, but"),
        ("alloc,1,18446744073709551615,0", "2 TiB"),
        ("\x1b[2J,,,", "\"\\u{1b}[2J\""),
    ] {
        for newline in ["\n", "\r\n"] {
            let text = format!("\n{CLEAN}\n{row}\nstep,,,\n").replace('\n', newline);
            let message = read(text).unwrap_err().to_string();
            assert!(message.starts_with("line 9: ") && message.contains(expected), "{message}");
        }
    }
    assert!(read(format!("{CLEAN}{long}")).unwrap_err().to_string().contains("never closed"));
}

#[test]
fn files_that_are_no_trace_are_refused() {
    let message = |bytes: &[u8]| read(bytes).unwrap_err().to_string();
    assert_eq!(message(b""), "the file is empty");
    assert_eq!(message(b"op,id,bytes,stream\n"), "the trace has no allocations");
    assert!(message(b"alloc,1,2,0\n").starts_with("line 1: expected the header"));
    let packed = gzip(CLEAN);
    assert!(message(&packed[..packed.len() - 6]).contains("cut off"));
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_damaged_file_never_yields_an_impossible_trace(
        edits in prop::collection::vec((0..CLEAN.len(), any::<u8>()), 1..4)
    ) {
        let mut bytes = CLEAN.as_bytes().to_vec();
        edits.iter().for_each(|&(at, byte)| bytes[at] = byte);
        let mut live = Vec::new();
        for event in read(bytes).map(|trace| trace.events).unwrap_or_default() {
            match event {
                Event::Alloc { .. } => live.push(true),
                Event::Free { block } => prop_assert!(std::mem::take(&mut live[block as usize])),
                Event::Step => {}
            }
        }
    }
}
