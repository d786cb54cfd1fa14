#![cfg(windows)]

use std::process::{Command, Output};

fn vramp(arguments: &[&str]) -> Output {
    let fixtures = concat!(env!("CARGO_MANIFEST_DIR"), "/../trace/tests/fixtures");
    let mut command = Command::new(env!("CARGO_BIN_EXE_vramp"));
    command.args(arguments).current_dir(fixtures).output().unwrap()
}

#[test]
fn a_wildcard_names_the_files_that_it_matches() {
    let named = vramp(&["explain", "protocol-0.pickle", "protocol-2.pickle", "protocol-4.pickle"]);
    assert!(named.status.success(), "{named:?}");
    assert_eq!(vramp(&["explain", "*.pickle"]), named);
}

#[test]
fn the_other_commands_say_that_they_need_linux() {
    for (command, status) in [("run", 125), ("status", 2), ("doctor", 2)] {
        let output = vramp(&[command, "--help"]);
        assert_eq!(output.status.code(), Some(status));
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(message.contains(&format!("`{command}` needs Linux")), "{message}");
    }
}
