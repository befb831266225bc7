//! `muster render`: the AppWrapper that `muster submit` would create.

use std::process::ExitCode;

use super::connection::Connection;
use super::job_flags::JobFlags;
use super::terminal::{self, Format};

#[derive(clap::Args)]
pub struct Args {
    /// json or yaml [default: yaml]
    #[arg(short, long, value_name = "FORMAT", hide_possible_values = true)]
    output: Option<Format>,
    #[command(flatten)]
    job: JobFlags,
    #[command(flatten)]
    connection: Connection,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let wrapper = args.job.render(args.connection.namespace.as_deref())?;
    let format = args.output.filter(|format| *format == Format::Json).unwrap_or(Format::Yaml);
    terminal::print_data(Some(format), &wrapper)?;
    Ok(ExitCode::SUCCESS)
}
