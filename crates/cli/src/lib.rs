//! The `vramp` command: arguments, printing and exit statuses.
#![forbid(unsafe_code)]

mod explain;
mod output;
mod replay;
#[cfg(target_os = "linux")]
mod run;
#[cfg(target_os = "linux")]
mod status;

use std::ffi::OsString;

use clap::Parser;

const DOES_NOT_FIT: u8 = 1;
const BAD_INPUT: u8 = 2;
/// `run` passes its command's status on, so its own failures keep clear of the common ones.
const RUN_FAILED: u8 = 125;

/// A GPU memory manager for PyTorch
#[derive(Parser)]
#[command(name = "vramp", bin_name = "vramp", version)]
enum Command {
    #[cfg(target_os = "linux")]
    Run(run::Run),
    Explain(explain::Explain),
    Replay(replay::Replay),
    #[cfg(target_os = "linux")]
    Status(status::Status),
    #[cfg(target_os = "linux")]
    Hold(run::Hold),
}

/// Runs a command line, whose first word is the program's name, and returns the exit status.
pub fn main(arguments: Vec<OsString>) -> u8 {
    match Command::try_parse_from(&arguments) {
        #[cfg(target_os = "linux")]
        Ok(Command::Run(run)) => run.main(),
        #[cfg(target_os = "linux")]
        Ok(Command::Hold(hold)) => hold.main(),
        #[cfg(target_os = "linux")]
        Ok(Command::Status(status)) => status.main(),
        Ok(Command::Explain(explain)) => explain.main(),
        Ok(Command::Replay(replay)) => replay.main(),
        Err(error) => {
            let _ = error.print();
            match arguments.get(1) {
                _ if !error.use_stderr() => 0,
                Some(command) if command == "run" => RUN_FAILED,
                _ => BAD_INPUT,
            }
        }
    }
}
