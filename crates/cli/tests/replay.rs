use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};

use serde_json::Value;

fn traces() -> Vec<PathBuf> {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../bench/traces");
    std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

fn replay(arguments: &[&str], input: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_vramp"));
    command.arg("replay").args(arguments).stdin(Stdio::piped());
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    // It may refuse its arguments before it reads.
    let _ = child.stdin.take().unwrap().write_all(input.as_bytes());
    child.wait_with_output().unwrap()
}

fn json(arguments: &[&str], input: &str) -> (Value, Option<i32>) {
    let output = replay(&[arguments, &["--json"]].concat(), input);
    (serde_json::from_slice(&output.stdout).unwrap(), output.status.code())
}

#[test]
fn every_workload_is_held_within_a_hundredth_of_live() {
    assert_eq!(traces().len(), 9);
    for trace in traces() {
        let trace = trace.to_str().unwrap();
        let (report, _) = json(&[trace], "");
        let [live, held, least] = ["peak_live_bytes", "peak_held_bytes", "least_capacity_bytes"]
            .map(|key| report[key].as_u64().unwrap());
        assert!(live <= least && least <= held && held <= live + live / 100, "{trace}: {report}");
        for (capacity, status) in [(least, 0), (least - 1, 1)] {
            let (report, code) = json(&[trace, "--capacity", &format!("{capacity}B")], "");
            assert_eq!(
                (&report["fits"], code),
                (&Value::Bool(status == 0), Some(status)),
                "{trace}"
            );
        }
    }
}

/// A temporary that grows, and a result that is kept from each step.
#[test]
fn kept_results_cost_no_more_than_the_pages_that_they_lie_on() {
    let mut trace = String::from("op,id,bytes,stream\n");
    for step in 1..=60 {
        let bytes = (100 << 20) + step * 2_400_000;
        trace += &format!("alloc,0,{bytes},0\nalloc,{step},2097152,0\nfree,0,,\nstep,,,\n");
    }
    // The last temporary takes 119 pages, and each result lies on at most two.
    let (report, status) = json(&["-", "--capacity", "478M"], &trace);
    assert_eq!((&report["fits"], status), (&Value::Bool(true), Some(0)));
}

/// Stream 1 can have stream 0's memory only by waiting, which the pool does only when it must.
const TWO_STREAMS: &str = "op,id,bytes,stream\nalloc,1,8388608,0\nfree,1,,\nalloc,2,6291456,1\n";

#[test]
fn figures_for_a_trace_worked_out_by_hand() {
    let (report, status) = json(&["-"], TWO_STREAMS);
    let expected = serde_json::json!({
        "fits": true,
        "capacity_bytes": null,
        "peak_live_bytes": 8 << 20,
        "peak_held_bytes": 14 << 20,
        "least_capacity_bytes": 8 << 20,
        "driver_calls": 7 * 3,
        "recorded_held_bytes": null,
    });
    assert_eq!((report, status), (expected, Some(0)));
}

#[test]
fn the_text_says_how_much_is_missing() {
    let output = replay(&["-", "--capacity", "5 mb"], TWO_STREAMS);
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(text.contains("does not fit in 5.00 MiB: it needs 3.00 MiB more"), "{text}");
    assert_eq!(output.status.code(), Some(1));
}

#[test]
fn bad_input_is_explained_with_status_2() {
    for (arguments, input, expected) in [
        (&["-"][..], "op,id,bytes,stream\nstep,,,\nfree,4,,\n", "line 3: block 4 is freed"),
        (&["no such file"], "", "no such file: "),
        (&["-", "--capacity", "24"], TWO_STREAMS, "such as 24G"),
    ] {
        let output = replay(arguments, input);
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(message.contains(expected), "{message}");
        assert_eq!((output.status.code(), output.stdout.len()), (Some(2), 0));
    }
}
