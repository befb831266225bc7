//! `muster completions`: a completion script for a shell.

use std::io::{self, Write};

use clap::CommandFactory;

#[derive(clap::Args)]
pub struct Args {
    shell: clap_complete::Shell,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    // The generator panics if its writer fails, so it writes to memory.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut super::Cli::command(), "muster", &mut script);
    Ok(io::stdout().write_all(&script)?)
}
