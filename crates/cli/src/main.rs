use std::process::ExitCode;

fn main() -> ExitCode {
    // On Windows, shells leave `*.log` for the program to expand.
    vramp_cli::main(wild::args_os().collect()).into()
}
