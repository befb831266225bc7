//! The command line: one file for each command. This file only dispatches and reports errors.

mod completions;
mod crds;
#[cfg(feature = "sandbox")]
mod sandbox;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Batch queueing and gang scheduling for Kubernetes.
#[derive(Parser)]
#[command(name = "muster", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a throwaway cluster with virtual GPU nodes on this machine
    #[cfg(feature = "sandbox")]
    Sandbox(sandbox::Args),
    #[cfg(feature = "sandbox")]
    #[command(hide = true, subcommand)]
    SandboxHelper(crate::sandbox::Helper),
    /// Print the CustomResourceDefinitions
    Crds(crds::Args),
    /// Print a completion script for a shell
    Completions(completions::Args),
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    // The sandbox's downloader brings a second provider, and rustls will not choose between them.
    #[expect(deprecated, reason = "ring has no post-quantum key exchange, but is what kube builds with")]
    let _ = tokio_rustls::rustls::crypto::ring::default_provider().install_default();
    let outcome = match Cli::parse().command {
        #[cfg(feature = "sandbox")]
        Command::Sandbox(args) => sandbox::run(args),
        #[cfg(feature = "sandbox")]
        Command::SandboxHelper(helper) => helper.run(),
        Command::Crds(args) => crds::run(args),
        Command::Completions(args) => completions::run(args),
    };
    outcome.unwrap_or_else(|error| report(&error))
}

fn report(error: &anyhow::Error) -> ExitCode {
    // The reader has left, as `head` does. Commands write with `writeln!(stdout, ..)?` to end up here,
    // because `println!` would panic.
    if error.downcast_ref::<io::Error>().is_some_and(|e| e.kind() == io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    let _ = writeln!(io::stderr(), "error: {}", describe_error(error));
    ExitCode::FAILURE
}

/// The chain of causes on one line. Many libraries repeat their cause in their own message.
fn describe_error(error: &anyhow::Error) -> String {
    let mut text = error.to_string();
    for cause in error.chain().skip(1).map(ToString::to_string) {
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}
