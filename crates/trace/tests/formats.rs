//! Recordings and snapshots: what they mean, and that no damage makes a reader misbehave.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use vramp_trace::{Event, Frame, Profile, ReadError};

/// Every later release must read this file as it is. Never regenerate it.
const VERSION_1: &[u8] = include_bytes!("fixtures/version-1.vramp");
/// One made-up snapshot, as Python pickles it in three protocols.
const SNAPSHOTS: [&[u8]; 3] = [
    include_bytes!("fixtures/protocol-0.pickle"),
    include_bytes!("fixtures/protocol-2.pickle"),
    include_bytes!("fixtures/protocol-4.pickle"),
];

fn read(bytes: &[u8]) -> Result<Profile, ReadError> {
    let (format, input) = vramp_trace::sniff(bytes)?;
    vramp_trace::read(format, input)
}

/// Each event in a few characters: `+bytes@line` of the innermost frame, `-block`, or `|`.
fn sketch(profile: &Profile, history: usize) -> String {
    let events = profile.histories[history].trace.events.iter().map(|event| match *event {
        Event::Alloc { bytes, stack, .. } => {
            let frame = profile.stacks.stack(stack).first();
            format!("+{bytes}@{}", frame.map_or(0, |&id| profile.stacks.frame(id).line))
        }
        Event::Free { block } => format!("-{block}"),
        Event::Step => "|".into(),
    });
    events.collect::<Vec<_>>().join(" ")
}

#[test]
fn a_recording_of_version_1_reads_whole() {
    let profile = read(VERSION_1).unwrap();
    assert_eq!(
        sketch(&profile, 0),
        "+4096@5 -0 +1000@6 | +4096@5 -2 +1000@6 | +4096@5 -4 +1000@6 |"
    );
    assert_eq!(sketch(&profile, 1), "+1048576@2 | | |");
    let totals: Vec<_> =
        profile.histories.iter().map(|h| (h.gpu, h.reserved_bytes, h.allocated_bytes)).collect();
    assert_eq!(totals, [(0, 2 << 20, 3072), (1, 2 << 20, 1 << 20)]);
    assert_eq!(profile.stacks.frame(0), Frame { file: "<stdin>", line: 2, function: "<module>" });
    assert_eq!((profile.rank, profile.cut_off, profile.errors.len()), (Some(2), false, 1));
    assert!(profile.errors[0].starts_with("CUDA out of memory. Tried to allocate 1024.00 GiB."));
}

#[test]
fn a_recording_reads_up_to_any_cut() {
    let whole = sketch(&read(VERSION_1).unwrap(), 0);
    for cut in 9..VERSION_1.len() {
        let profile = read(&VERSION_1[..cut]).unwrap();
        assert!(profile.cut_off);
        if profile.histories.first().is_some_and(|history| history.gpu == 0) {
            assert!(whole.starts_with(&sketch(&profile, 0)), "cut at {cut}");
        }
    }
}

#[test]
fn a_snapshot_that_starts_in_mid_run_gets_its_earlier_blocks_and_its_steps() {
    for bytes in SNAPSHOTS {
        let profile = read(bytes).unwrap();
        let steps =
            (0..4).map(|step| format!("+100@3 +1000@9 -{} -{} |", 2 * step + 3, 2 * step + 2));
        assert_eq!(
            sketch(&profile, 0),
            format!("+700@0 +300@3 -0 {}", steps.collect::<Vec<_>>().join(" "))
        );
        let [history] = &profile.histories[..] else { panic!("there is one GPU in use") };
        assert_eq!((history.gpu, history.reserved_bytes, history.allocated_bytes), (1, 8192, 512));
        assert_eq!(history.trace.peak_live_bytes, 1400);
        assert_eq!(profile.stacks.frame(0).file, "tråin.py");
        for cut in 8..bytes.len() {
            assert!(matches!(read(&bytes[..cut]), Err(ReadError::CutOff)), "cut at {cut}");
        }
    }
}

#[test]
fn other_files_are_refused_by_name() {
    let nested = [&b"\x80\x04"[..], &b"]".repeat(200_000)].concat();
    let newer = [&VERSION_1[..8], &[2]].concat();
    for (bytes, expected) in [
        (&b" \r\n"[..], "is empty"),
        (b"PK\x03\x04data", "a zip file or a checkpoint"),
        (b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0", "a binary file"),
        (b"\x80\x02cos\nsystem\nX\x04\0\0\0true\x85R.", "Python objects, which vramp never loads"),
        (b"\x80\x04}\x94\x8c\x01a\x94K\x01s.", "a pickle of something else"),
        (b"\x80\x04]\x94h\x00a.", "contains itself"),
        (b"\x80\x04\x8d\xff\xff\xff\xff\xff\0\0\0", "16 MiB in one string"),
        (b"\x80\x02]r\xff\xff\xff\x0f.", "not a valid pickle"),
        (&nested, "100,000 containers"),
        (&newer, "needs a newer vramp"),
    ] {
        let message = read(bytes).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        cases: ProptestConfig::default().cases * 40,
        ..ProptestConfig::default()
    })]

    #[test]
    fn damage_gives_an_error_or_a_possible_trace(
        original in prop::sample::select([&SNAPSHOTS[..], &[VERSION_1]].concat()),
        edits in prop::collection::vec(any::<(prop::sample::Index, prop::sample::Index, u8)>(), 1..5),
    ) {
        let mut bytes = original.to_vec();
        for (at, from, byte) in edits {
            let (at, from) = (at.index(bytes.len()), from.index(bytes.len()));
            let piece: Vec<u8> = bytes[from..].iter().copied().take(usize::from(byte) % 24).collect();
            match byte % 3 {
                0 => bytes[at] = byte,
                1 => drop(bytes.splice(at..at, piece)),
                _ => drop(bytes.remove(at)),
            }
        }
        let Ok(profile) = read(&bytes) else { return Ok(()) };
        for history in &profile.histories {
            let mut live = Vec::new();
            for event in &history.trace.events {
                match *event {
                    Event::Alloc { stack, .. } => live.push((stack as usize) < profile.stacks.count()),
                    Event::Free { block } => prop_assert!(std::mem::take(&mut live[block as usize])),
                    Event::Step => {}
                }
            }
        }
    }
}

#[test]
fn a_launchers_recording_keeps_its_findings_and_its_peak_however_large_the_job() {
    use vramp_trace::host::{Context, Finding, Kind, Process, Sample};

    let process = |pss_bytes| Process {
        pss_bytes,
        program: "\u{10ffff}".repeat(1000),
        contexts: vec![Context { gpu: Some(u32::MAX), bytes: Some(u64::MAX) }; 100],
        ..Process::default()
    };
    let sample = |milliseconds, count| Sample {
        milliseconds,
        processes: (0..count).map(process).collect(),
        ..Sample::default()
    };
    let finding =
        Finding { kind: Kind::RamKill, pid: Some(7), seconds_left: None, sample: sample(4, 0) };
    let mut bytes = Vec::new();
    let mut writer = vramp_trace::recording::Writer::new(&mut bytes, 1, None).unwrap();
    for (milliseconds, count) in [(1, 5), (2, 5000), (3, 5)] {
        writer.host(&sample(milliseconds, count)).unwrap();
    }
    writer.finding(&finding).unwrap();

    assert!(bytes.len() < 256 << 10);
    let host = read(&bytes).unwrap().host;
    let peak = host.peak.unwrap();
    assert_eq!((peak.milliseconds, peak.processes[0].pss_bytes), (2, 4999));
    assert_eq!(host.findings, [finding]);
    assert_eq!(read(&bytes[..bytes.len() - 1]).unwrap().host.findings, []);
}
