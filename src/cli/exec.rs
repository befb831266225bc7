//! `muster exec`: a command or a shell in a pod of a running job.

use std::process::ExitCode;

use super::connection::Connection;
use super::session::{self, Entry, Streams};
use super::target::{JobName, Target};
use crate::generator::INTERACTIVE;

#[derive(clap::Args)]
pub struct Args {
    /// NAME or KIND/NAME
    job: JobName,
    /// The pod: 0 is the master, 1 the first worker [default: the first that runs]
    #[arg(long, value_name = "N")]
    rank: Option<u32>,
    /// The container [default: pytorch, or else the first]
    #[arg(short, long)]
    container: Option<String>,
    #[command(flatten)]
    streams: Streams,
    /// The command and its arguments [default: bash, or else sh]
    #[arg(last = true, value_name = "COMMAND")]
    command: Vec<String>,
    #[command(flatten)]
    connection: Connection,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let Args { job, rank, container, streams, command, connection } = args;
    let command =
        if command.is_empty() { ["sh", "-c", INTERACTIVE].map(String::from).into() } else { command };
    connection.run(async |client| {
        let target = Target::find(&client, &job).await?.with_pods().await?;
        let (client, mut target) = super::elsewhere::reach(&connection, &client, target, "exec").await?;
        let interruption = session::interruption()?;
        tokio::select! {
            outcome = session::enter(&client, &mut target, Entry { rank, container, command, streams: &streams }) => outcome,
            code = interruption => Ok(code),
        }
    })
}
