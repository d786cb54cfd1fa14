//! Messages in the forms in which people paste them. All of these were made up for the tests.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use vramp_explain::{Cause, Figures, Kind, Report};

const GIB: u64 = 1 << 30;

fn modern(requested: &str, free: &str, others: &str, allocated: &str, idle: &str) -> String {
    format!(
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {requested} GiB. GPU 0 has \
         a total capacity of 40.00 GiB of which {free} GiB is free. {others}Of the allocated \
         memory {allocated} GiB is allocated by PyTorch, and {idle} GiB is reserved by PyTorch \
         but unallocated."
    )
}

fn fragmented() -> String {
    modern("4.00", "1.00", "", "26.00", "12.00")
}

fn explain(text: impl AsRef<[u8]>) -> Report {
    let mut report = Report::default();
    report.add("log", text.as_ref()).unwrap();
    report
}

fn figures(text: impl AsRef<[u8]>) -> Vec<Figures> {
    explain(text).failures().iter().map(|failure| failure.bytes.clone()).collect()
}

#[test]
fn the_arithmetic_finds_each_cause() {
    let this =
        |size| format!("Including non-PyTorch memory, this process has {size} GiB memory in use. ");
    let neighbour = format!("Process 7 has 25.00 GiB memory in use. {}", this("14.00"));
    for (text, cause) in [
        (modern("2.00", "1.00", "", "37.50", "0.50"), Cause::LiveTensors),
        (modern("22.00", "9.00", "", "19.00", "11.00"), Cause::LiveTensors),
        (fragmented(), Cause::Fragmentation),
        (modern("2.00", "1.00", &neighbour, "13.00", "0.25"), Cause::OutsideProcess),
        (modern("2.00", "1.00", &this("39.00"), "25.00", "0.25"), Cause::NonTorchMemory),
        (
            modern("2.00", "1.00", "Process 9 has 39.00 GiB memory in use. ", "25.00", "0.25"),
            Cause::NonTorchMemory,
        ),
        (modern("2.00", "29.00", "10.00 GiB allowed; ", "9.00", "0.25"), Cause::MemoryCap),
        (modern("64.00", "30.00", "", "9.00", "0.25"), Cause::TooBigForDevice),
        (modern("2.00", "29.00", "", "9.00", "0.25"), Cause::Unknown),
    ] {
        let report = explain(&text);
        let [failure] = report.failures() else { panic!("{text}") };
        assert_eq!(failure.cause, cause, "{text}");
        let ledger = failure.ledger.as_ref().unwrap();
        assert_eq!(ledger.entries.iter().map(|entry| entry.bytes).sum::<u64>(), 40 * GIB);
        let recommends_vramp = failure.advice.iter().any(|line| line.contains("vramp run"));
        assert_eq!(recommends_vramp, cause == Cause::Fragmentation);
    }
}

#[test]
fn vramp_is_not_recommended_where_it_does_not_run() {
    let report = explain(fragmented().replace("CUDA", "HIP"));
    assert_eq!(
        (report.failures()[0].kind, report.failures()[0].cause),
        (Kind::HipOom, Cause::Fragmentation)
    );
    assert!(!report.to_string().contains("vramp"));
}

#[test]
fn a_message_reads_the_same_however_it_was_mangled() {
    let clean = fragmented();
    let expected = figures(&clean);
    assert_eq!((expected[0].requested, expected[0].outside_allocator), (Some(4 * GIB), Some(GIB)));
    let wrapped = |width: usize, glue: &str| {
        let lines = clean.as_bytes().chunks(width).map(|line| str::from_utf8(line).unwrap());
        lines.collect::<Vec<_>>().join(glue)
    };
    for width in 7..90 {
        for glue in ["\r\n", " │\n│ ", "\x1b[0m\n\x1b[1;31m", "\\n\\u001b[0;31m", "\n[rank3]: "]
        {
            assert_eq!(figures(wrapped(width, glue)), expected, "{width} {glue:?}");
        }
    }
    let utf16: Vec<u8> =
        format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(figures(utf16), expected);
    assert_eq!(figures([b"caf\xe9 ", clean.as_bytes()].concat()), expected);
}

#[test]
fn a_message_is_found_on_its_line_wherever_the_reads_fall() {
    let coloured = fragmented().replace(' ', " \x1b[1m");
    for padding in (262_144 - 600..262_144).step_by(13) {
        let filler = "step ok\n".repeat(padding / 8) + &" ".repeat(padding % 8);
        let report = explain(format!("{filler}{coloured}\n{}", "done\n".repeat(9000)));
        let [failure] = report.failures() else { panic!("{padding}") };
        assert_eq!((&failure.bytes, failure.count), (&figures(fragmented())[0], 1));
        assert_eq!(failure.line, padding as u64 / 8 + 1);
    }
}

#[test]
fn ranks_are_folded_and_other_causes_are_not() {
    let rank = |rank| {
        format!("[rank{rank}]: {}\n", modern(&format!("4.0{rank}"), "1.00", "", "26.00", "12.00"))
    };
    let log: String =
        (0..8).map(rank).chain([modern("2.00", "1.00", "", "37.50", "0.50")]).collect();
    let report = explain(log);
    let summary: Vec<_> =
        report.failures().iter().map(|f| (f.cause, f.count, f.ranks.len(), f.line)).collect();
    assert_eq!(summary, [(Cause::Fragmentation, 8, 8, 1), (Cause::LiveTensors, 1, 0, 9)]);
    assert_eq!(report.failures()[0].bytes.requested, Some(4 * GIB));
}

#[test]
fn failures_that_only_look_like_gpu_memory() {
    for (text, kind, cause) in [
        (
            "DataLoader worker (pid 3) is killed by signal: Bus error.",
            Kind::ShmExhausted,
            Cause::HostMemory,
        ),
        (
            "unable to write to file </torch_12_34>: No space left",
            Kind::ShmExhausted,
            Cause::HostMemory,
        ),
        (
            "slurmstepd: error: Detected 1 oom_kill event in StepId=5",
            Kind::HostOom,
            Cause::HostMemory,
        ),
        ("    Reason:       OOMKilled", Kind::HostOom, Cause::HostMemory),
        ("  exitcode  : -9 (pid: 4)", Kind::HostOom, Cause::HostMemory),
        (
            "DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes.",
            Kind::HostOom,
            Cause::HostMemory,
        ),
        (
            "return data.pin_memory(device)\nCUDA error: out of memory",
            Kind::CudaRuntimeOom,
            Cause::HostMemory,
        ),
        ("epoch 3\nKilled\n", Kind::HostOom, Cause::HostMemory),
        ("run.sh: line 5:  4242 Killed    python train.py", Kind::HostOom, Cause::HostMemory),
        ("['python', 'train.py'] exits with return code = -9", Kind::HostOom, Cause::HostMemory),
        ("CUDA out of memory.", Kind::CudaOom, Cause::Unknown),
        ("- **Exception Message:** Allocation on device", Kind::CudaOom, Cause::Unknown),
        ("Triton Error [CUDA]: out of memory", Kind::CudaRuntimeOom, Cause::Unknown),
        ("cuDNN error: CUDNN_STATUS_ALLOC_FAILED", Kind::LibraryAllocFailed, Cause::Unknown),
        ("RuntimeError: Invalid buffer size: 48.00 GB", Kind::MpsOom, Cause::TooBigForDevice),
    ] {
        let found: Vec<_> = explain(text).failures().iter().map(|f| (f.kind, f.cause)).collect();
        assert_eq!(found, [(kind, cause)], "{text}");
    }
}

#[test]
fn talk_of_memory_is_no_failure() {
    let log = "Lower the batch size if you get CUDA out of memory errors.\nRuntimeError: CUDA \
               error: invalid argument\nexitcode: -11\nOOMKilled: false\nkilled 3 idle \
               workers\nAllocation on device 0 done, 3.00 GiB free";
    assert_eq!(explain(log).to_string(), "There is no memory failure in this text.");
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_figures_give_a_ledger_that_sums_and_printable_text(
        sizes in prop::array::uniform6(prop_oneof!["[0-9]{1,2}\\.[0-9]{2}", "[0-9]{1,25}"]),
        edits in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 0..4),
    ) {
        let [requested, free, other, this, allocated, idle] = &sizes;
        let others = format!("Process 1 has {other} GiB memory in use. this process has {this} GiB memory in use. ");
        let mut text = modern(requested, free, &others, allocated, idle).into_bytes();
        edits.iter().for_each(|(at, byte)| *at.get_mut(&mut text) = *byte);
        let report = explain(text);
        for ledger in report.failures().iter().filter_map(|failure| failure.ledger.as_ref()) {
            let sum: u64 = ledger.entries.iter().map(|entry| entry.bytes).sum();
            prop_assert_eq!(sum, ledger.capacity_bytes);
        }
        prop_assert!(!report.to_string().contains(|c: char| c.is_control() && c != '\n'));
    }
}
