//! The command line: one file for each command. This file only dispatches and reports errors.

mod check;
mod check_jobs;
mod completions;
mod connection;
mod crds;
mod creation;
mod dashboard;
#[cfg(feature = "sandbox")]
mod demo;
mod describe;
mod drain;
mod elsewhere;
mod exec;
mod files;
mod fleet;
mod help;
mod history;
mod history_server;
mod inside;
mod job_flags;
mod list;
mod logs;
mod nodes;
mod port_forward;
mod queues;
mod render;
mod resubmit;
mod roles;
mod run;
#[cfg(feature = "sandbox")]
mod sandbox;
mod selection;
mod session;
mod sheet;
mod shell;
mod shipping;
mod simulate;
mod steer;
mod submit;
mod target;
mod terminal;
mod typed;
mod usage;
mod wait;
mod why;

use std::io::{self, Write};
use std::path::Path;
use std::process::{ExitCode, Termination};
use std::sync::Arc;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

const FIELD_MANAGER: &str = "muster-cli";

/// Batch queueing and gang scheduling for Kubernetes.
#[derive(Parser)]
#[command(name = "muster", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Queue a training job, from a settings file, an FfDL manifest or flags
    Submit(Box<submit::Args>),
    /// Print the AppWrapper that `submit` would create; needs no cluster
    Render(Box<render::Args>),
    /// List jobs, with their place in the queue
    #[command(visible_alias = "ls")]
    List(list::Args),
    /// Say why a job waits, and what would help
    Why(why::Args),
    /// Show a job's timeline, attempts and pods
    Describe(why::Args),
    /// Print the logs of all ranks, and the kept tails of earlier attempts
    Logs(logs::Args),
    /// Queue for GPUs and open a terminal on them; leaving frees them
    Shell(Box<shell::Args>),
    /// Run a command, or a shell, in a pod of a running job
    Exec(exec::Args),
    /// Reach a port of a running job, such as TensorBoard's, from this machine
    PortForward(port_forward::Args),
    /// Wait until jobs have ended, and exit as they did
    Wait(wait::Args),
    /// Run a job again, or the members of an array that did not succeed
    Resubmit(resubmit::Args),
    /// Stop jobs and delete them
    Cancel(steer::Args),
    /// Stop jobs and keep them out of their queue
    Hold(steer::Args),
    /// Put held jobs back in their queue
    Release(steer::Args),
    /// List jobs that have run or ended, even deleted ones
    History(history::Args),
    /// Add up GPU time by user, queue or flavor
    Usage(usage::Args),
    /// Show quota, use and borrowing along the cohort tree
    Queues(queues::Args),
    /// Show which nodes are free, used, out of use or due for maintenance, by rack
    Nodes(nodes::Args),
    /// Announce maintenance: keep jobs off nodes, and move those that run there in time
    Drain(drain::Args),
    /// Let a manager into a worker cluster, or declare a worker lost
    #[command(subcommand)]
    Fleet(fleet::Command),
    /// Find mistakes in a cluster's queues and jobs, or in files
    Check(check::Args),
    /// Serve a live, read-only web page of queues, jobs and GPUs
    Dashboard(dashboard::Args),
    /// Watch two teams' jobs queue, run, fail and recover in a sandbox
    #[cfg(feature = "sandbox")]
    Demo(demo::Args),
    /// Replay a job log, to see what another quota or strategy would do
    Simulate(Box<simulate::Args>),
    /// Run a throwaway cluster with virtual GPU nodes on this machine
    #[cfg(feature = "sandbox")]
    Sandbox(crate::sandbox::Options),
    #[cfg(feature = "sandbox")]
    #[command(hide = true, subcommand)]
    SandboxHelper(crate::sandbox::Helper),
    /// Run the controller
    Run(Box<run::Args>),
    /// Serve the history's SQLite file to the replicas in a cluster
    #[command(hide = true)]
    HistoryServer(history_server::Args),
    #[command(hide = true)]
    WithdrawVisibility,
    /// Print the CustomResourceDefinitions
    Crds(crds::Args),
    /// Print the ClusterRoles for the kinds of job that muster queues
    Roles,
    /// Print a completion script for a shell
    Completions(completions::Args),
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    // The sandbox's downloader brings a second provider, and rustls will not choose between them.
    let _ = Arc::unwrap_or_clone(crate::cluster::client::crypto()).install_default();
    let outcome = match parse().command {
        Command::Submit(args) => submit::run(*args),
        Command::Render(args) => render::run(*args),
        Command::List(args) => list::run(args),
        Command::Why(args) => why::run(args),
        Command::Describe(args) => describe::run(args),
        Command::Logs(args) => logs::run(args),
        Command::Shell(args) => shell::run(*args),
        Command::Exec(args) => exec::run(args),
        Command::PortForward(args) => port_forward::run(args),
        Command::Wait(args) => wait::run(args),
        Command::Resubmit(args) => resubmit::run(args),
        Command::Cancel(args) => steer::run(args, steer::Action::Cancel),
        Command::Hold(args) => steer::run(args, steer::Action::Hold),
        Command::Release(args) => steer::run(args, steer::Action::Release),
        Command::History(args) => history::run(args).map(Termination::report),
        Command::Usage(args) => usage::run(args).map(Termination::report),
        Command::HistoryServer(args) => history_server::run(args).map(Termination::report),
        Command::Queues(args) => queues::run(args).map(Termination::report),
        Command::Nodes(args) => nodes::run(args).map(Termination::report),
        Command::Drain(args) => drain::run(args),
        Command::Fleet(command) => fleet::run(command).map(Termination::report),
        Command::Check(args) => check::run(args),
        Command::Dashboard(args) => dashboard::run(args).map(Termination::report),
        #[cfg(feature = "sandbox")]
        Command::Demo(args) => demo::run(args).map(Termination::report),
        #[cfg(feature = "sandbox")]
        Command::Sandbox(args) => sandbox::run(args).map(Termination::report),
        #[cfg(feature = "sandbox")]
        Command::SandboxHelper(helper) => helper.run(),
        Command::Run(args) => run::run(*args),
        Command::WithdrawVisibility => run::withdraw_visibility(),
        Command::Simulate(args) => simulate::run(*args).map(Termination::report),
        Command::Crds(args) => crds::run(args).map(Termination::report),
        Command::Roles => roles::run(),
        Command::Completions(args) => completions::run(args).map(Termination::report),
    };
    outcome.unwrap_or_else(|error| report(&error))
}

fn parse() -> Cli {
    let words = connection::command_first(std::env::args_os().collect());
    let mut command = help::grouped(Cli::command());
    if words.first().and_then(|path| Path::new(path).file_stem()).is_some_and(|name| name == "kubectl-muster")
    {
        command = command.bin_name("kubectl muster");
    }
    let matches = command.try_get_matches_from_mut(&words);
    matches.and_then(|matches| Cli::from_arg_matches(&matches)).unwrap_or_else(|error| {
        match help::reword(&error, words.get(1).and_then(|name| command.find_subcommand(name))) {
            Some(text) => terminal::remark(&format!("error: {text}")),
            None => error.exit(),
        }
        std::process::exit(error.exit_code())
    })
}

fn report(error: &anyhow::Error) -> ExitCode {
    // The reader has left, as `head` does. Commands write with `writeln!(stdout, ..)?` to end up here,
    // because `println!` would panic.
    if error.downcast_ref::<io::Error>().is_some_and(|e| e.kind() == io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    let lines: Vec<_> = describe_error(error).lines().map(terminal::plain).collect();
    let _ = writeln!(io::stderr(), "error: {}", lines.join("\n"));
    ExitCode::FAILURE
}

/// The chain of causes on one line. Many libraries repeat their cause in their own message.
fn describe_error(error: &anyhow::Error) -> String {
    let mut parts: Vec<String> = Vec::new();
    for cause in error.chain() {
        if let Some(kube::Error::Api(status)) = cause.downcast_ref() {
            parts.push(status.message.clone());
            break;
        }
        let mut part = cause.to_string();
        part.truncate(part.find(" (os error ").unwrap_or(part.len()));
        if !parts.iter().any(|earlier| earlier.contains(&part)) {
            parts.push(part);
        }
    }
    parts.join(": ")
}
