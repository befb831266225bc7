//! The command line: one file for each command.

use std::process::ExitCode;

use clap::Parser;

/// Batch queueing and gang scheduling for Kubernetes.
#[derive(Parser)]
#[command(name = "muster", version)]
struct Cli {}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    Cli::parse();
    ExitCode::SUCCESS
}
