use std::process::ExitCode;

fn main() -> ExitCode {
    vramp_cli::main(std::env::args_os().collect()).into()
}
