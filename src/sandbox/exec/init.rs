//! The first process of a container. When it ends, the kernel kills every other one.
//!
//! It takes messages on standard input and ends when that closes, so a container outlives neither
//! its pod nor a sandbox that was killed.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, kill_process_group, wait};
use serde::{Deserialize, Serialize};

use super::root::{self, Mount};

/// What container runtimes report for a command that could not be started.
const START_ERROR: u8 = 128;
/// A file in the container's root, once all else is there.
pub const READY: &str = ".muster-sandbox";
/// The variables that a container takes from the sandbox, in place of an image's.
pub const INHERITED: [&str; 2] = ["PATH", "HOME"];

#[derive(Serialize, Deserialize)]
pub enum Message {
    /// Always the first.
    Launch(Launch),
    Terminate,
    SignalAll(i32),
}

#[derive(Serialize, Deserialize)]
pub struct Launch {
    pub command: Vec<String>,
    pub variables: BTreeMap<String, String>,
    pub hostname: String,
    pub working_dir: Option<String>,
    pub mounts: Vec<Mount>,
    /// An empty folder for this run alone.
    pub folder: PathBuf,
}

pub fn exit_code(code: Option<i32>, signal: Option<i32>) -> u8 {
    code.or(signal.map(|signal| 128 + signal)).and_then(|code| code.try_into().ok()).unwrap_or(START_ERROR)
}

pub fn run() -> Result<ExitCode> {
    // Anywhere else, signalling "every process" would reach far beyond one container.
    anyhow::ensure!(std::process::id() == 1, "this must be the first process of a new PID namespace");
    let command = match launch() {
        Ok(command) => command,
        Err(error) => {
            eprintln!("sandbox: {error:#}");
            return Ok(START_ERROR.into());
        }
    };
    std::thread::spawn(move || {
        while let Some(message) = next_message() {
            // These fail only when there is nothing left to signal.
            let _ = match message {
                Message::Terminate => kill_process(command, Signal::TERM).ok(),
                Message::SignalAll(number) => Signal::from_named_raw(number)
                    .and_then(|signal| kill_process_group(Pid::INIT, signal).ok()),
                Message::Launch(_) => None,
            };
        }
        std::process::exit(exit_code(None, Some(Signal::KILL.as_raw())).into());
    });
    loop {
        if let Some((ended, status)) = wait(WaitOptions::empty())?
            && ended == command
        {
            return Ok(exit_code(status.exit_status(), status.terminating_signal()).into());
        }
    }
}

fn next_message() -> Option<Message> {
    serde_json::from_str(&io::stdin().lines().next()?.ok()?).ok()
}

fn launch() -> Result<Pid> {
    let Some(Message::Launch(launch)) = next_message() else { bail!("nothing to launch") };
    let (program, arguments) = launch.command.split_first().context("the container has no command")?;
    hostname::set(&launch.hostname).context("cannot set the host name")?;
    root::enter(&launch.folder, launch.mounts, launch.working_dir.as_deref())?;
    std::fs::File::create(PathBuf::from("/").join(READY))?;
    let inherited = INHERITED.into_iter().filter_map(|name| Some((name, std::env::var_os(name)?)));
    let child = Command::new(program)
        .args(arguments)
        .env_clear()
        .envs(inherited)
        .env("HOSTNAME", &launch.hostname)
        .envs(&launch.variables)
        .stdin(Stdio::null())
        .process_group(0)
        .spawn()
        .with_context(|| {
            format!("cannot run {program:?}, which must be on this machine as images are not used")
        })?;
    Ok(Pid::from_child(&child))
}
