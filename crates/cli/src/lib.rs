//! The `vramp` command: arguments, printing and exit statuses.
#![forbid(unsafe_code)]

#[cfg(target_os = "linux")]
mod doctor;
mod explain;
mod output;
mod replay;
#[cfg(target_os = "linux")]
mod run;
#[cfg(target_os = "linux")]
mod status;

use std::ffi::OsString;

use clap::{CommandFactory, Parser, Subcommand};
pub use output::print_check;
use output::{BAD_INPUT, RUN_FAILED};

/// A GPU memory manager for PyTorch
#[derive(Parser)]
#[command(name = "vramp", bin_name = "vramp", version)]
#[command(after_help = "Each command's --help has examples.")]
struct Arguments {
    /// Print only results, warnings and errors
    #[arg(short, long, global = true, display_order = 100)]
    quiet: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    #[cfg(target_os = "linux")]
    Run(run::Run),
    Explain(explain::Explain),
    Replay(replay::Replay),
    #[cfg(target_os = "linux")]
    Status(status::Status),
    #[cfg(target_os = "linux")]
    Doctor(doctor::Doctor),
    /// Print a script that completes vramp's commands in a shell
    #[command(after_help = "Examples:
  source <(vramp completions bash)
  vramp completions fish > ~/.config/fish/completions/vramp.fish")]
    Completions {
        shell: clap_complete::Shell,
    },
    #[cfg(target_os = "linux")]
    Hold(run::Hold),
}

/// Runs a command line, whose first word is the program's name, and returns the exit status.
pub fn main(arguments: Vec<OsString>) -> u8 {
    let Arguments { quiet, command } = match Arguments::try_parse_from(&arguments) {
        Ok(parsed) => parsed,
        Err(error) => return answer_unparsed(&arguments, &error),
    };
    match command {
        #[cfg(target_os = "linux")]
        Command::Run(run) => run.main(quiet),
        #[cfg(target_os = "linux")]
        Command::Hold(hold) => hold.main(),
        #[cfg(target_os = "linux")]
        Command::Status(status) => status.main(),
        #[cfg(target_os = "linux")]
        Command::Doctor(doctor) => doctor.main(),
        Command::Explain(explain) => explain.main(quiet),
        Command::Replay(replay) => replay.main(quiet),
        Command::Completions { shell } => {
            // The generator panics if its writer fails, as a closed pipe would.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "vramp", &mut script);
            output::finish(String::from_utf8_lossy(&script), 0)
        }
    }
}

/// Prints the help, the version or a mistake in the command line, and returns the exit status.
fn answer_unparsed(arguments: &[OsString], error: &clap::Error) -> u8 {
    let is_word = |word: &&OsString| !word.as_encoded_bytes().starts_with(b"-");
    let command = arguments.iter().skip(1).find(is_word).and_then(|word| word.to_str());
    let status = match command {
        _ if !error.use_stderr() => 0,
        Some("run") => RUN_FAILED,
        _ => BAD_INPUT,
    };
    match command {
        Some(name @ ("run" | "status" | "doctor")) if status != 0 && !cfg!(target_os = "linux") => {
            output::fail(
                format_args!("`{name}` needs Linux. Here, use `explain` or `replay`."),
                status,
            )
        }
        _ => {
            let _ = error.print();
            status
        }
    }
}
