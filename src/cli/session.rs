//! Runs a command in a pod with this process's input and output, and with its terminal if it has one.

use std::io::{self, IsTerminal, Read, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures::SinkExt;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Status;
use kube::api::{AttachParams, AttachedProcess, TerminalSize};
use kube::{Api, Client};
use rustix::termios::{self, OptionalActions, Termios};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, timeout};

use super::connection::answered;
use super::target::Target;
use super::{inside, logs, terminal};
use crate::view::{State, report, stamp};

const BUFFER: usize = 32 << 10;
/// A connection that carries nothing gives no error, and Ctrl-C only goes down it.
const LONGEST_OUTAGE: Duration = Duration::from_secs(60);
/// For the job's status to show why its pod has stopped.
const NEWS_DELAY: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Streams {
    /// Give the command no terminal, even if this is one
    #[arg(short = 'T', long)]
    no_tty: bool,
    // kubectl's `-it`, which is how it is anyway.
    #[arg(short = 'i', long, hide = true)]
    stdin: bool,
    #[arg(short, long, hide = true, conflicts_with = "no_tty")]
    tty: bool,
}

pub struct Entry<'a> {
    pub rank: Option<u32>,
    pub container: Option<String>,
    pub command: Vec<String>,
    pub streams: &'a Streams,
}

/// Returns the command's exit code.
pub async fn enter(client: &Client, target: &mut Target, entry: Entry<'_>) -> Result<ExitCode> {
    let pod = inside::pod(target, entry.rank)?;
    let (name, container) = (pod.name.clone(), entry.container.or_else(|| logs::main_container(pod)));
    let tty = !entry.streams.no_tty && io::stdin().is_terminal() && io::stdout().is_terminal();
    let params = AttachParams {
        container,
        stdin: true,
        stderr: !tty,
        tty,
        max_stdout_buf_size: Some(BUFFER),
        ..AttachParams::default()
    };
    let pods = Api::<Pod>::default_namespaced(client.clone());
    let process = answered(pods.exec(&name, entry.command, &params)).await;
    let process = process.map_err(|error| inside::explain(error, &name))?;
    let raw = tty.then(RawMode::enter).transpose()?;
    let status = tokio::select! {
        status = converse(process) => status?,
        error = attend(target, tty) => return Err(error),
    };
    drop(raw);
    let code = status.as_ref().map(exit_code);
    if !matches!(code, Some(Some(..128))) {
        let stop = async {
            while target.job.state == State::Running && !target.is_gone && target.changed().await.is_ok() {}
        };
        if timeout(NEWS_DELAY, stop).await.is_ok() {
            terminal::remark(&if target.is_gone {
                format!("{} was deleted.", target.job.name)
            } else {
                let detail = target.job.why.as_ref().map(|why| format!(" {}", why.message));
                report::headline(&target.job) + &detail.unwrap_or_default()
            });
        }
    }
    match (code.flatten(), status) {
        (Some(code), _) => Ok(code.into()),
        (None, Some(status)) => {
            bail!("cannot run the command in {name}: {}", status.message.unwrap_or_default())
        }
        (None, None) => bail!("the connection to {name} was lost"),
    }
}

/// Resolves, with the exit code that a shell would give, when this process is told to stop.
pub fn interruption() -> Result<impl Future<Output = ExitCode>> {
    let mut hangup = signal(SignalKind::hangup())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move {
        ExitCode::from(tokio::select! {
            _ = hangup.recv() => 129,
            _ = interrupt.recv() => 130,
            _ = terminate.recv() => 143,
        })
    })
}

/// `None` if the command could not be run.
fn exit_code(status: &Status) -> Option<u8> {
    let mut causes = status.details.iter().flat_map(|details| &details.causes).flatten();
    match causes.find(|cause| cause.reason.as_deref() == Some("ExitCode")) {
        Some(cause) => Some(cause.message.as_ref()?.parse().unwrap_or(u8::MAX)),
        None => (status.status.as_deref() == Some("Success")).then_some(0),
    }
}

/// Passes on a notice that the job is given. Returns only if the cluster has stopped answering.
async fn attend(target: &mut Target, is_raw: bool) -> anyhow::Error {
    let (mut answered_at, mut told) = (Instant::now(), None);
    loop {
        if let Ok(Err(_)) = timeout(Duration::from_secs(5), target.changed()).await {
            // The right to watch the job is not needed to stay in it.
            return std::future::pending().await;
        }
        if let Some(stop_at) = target.job.stop_at.filter(|at| told.replace(*at) != Some(*at)) {
            terminal::warn(&format!("{} will be stopped at {}", target.job.name, stamp(stop_at)));
            let _ = io::stderr().write_all(if is_raw { b"\r" } else { b"" });
        }
        match target.watches.outage() {
            None => answered_at = Instant::now(),
            Some(_) if answered_at.elapsed() > LONGEST_OUTAGE => {
                return anyhow::anyhow!("the connection to the cluster was lost");
            }
            Some(_) => {}
        }
    }
}

/// Returns once all output is written. There is no status if the connection ended first.
async fn converse(mut process: AttachedProcess) -> Result<Option<Status>> {
    let status = process.take_status().context("the command has no status")?;
    let (input, sizes) = (process.stdin(), process.terminal_size());
    let output =
        async { tokio::try_join!(print(process.stdout(), io::stdout), print(process.stderr(), io::stderr)) };
    let sending = async {
        // Either fails only if the connection has ended, which the output shows.
        let _ = tokio::join!(send_input(input), send_sizes(sizes));
        std::future::pending().await
    };
    tokio::select! {
        printed = output => printed?,
        never = sending => never,
    };
    Ok(status.await)
}

/// Writes on another thread, so that a reader that pauses does not stop a shell's heartbeat.
async fn print<W: Write + 'static>(from: Option<impl AsyncRead + Unpin>, to: fn() -> W) -> io::Result<()> {
    let Some(mut from) = from else { return Ok(()) };
    loop {
        let mut bytes = Vec::with_capacity(BUFFER);
        if from.read_buf(&mut bytes).await? == 0 {
            return Ok(());
        }
        tokio::task::spawn_blocking(move || to().write_all(&bytes).and_then(|()| to().flush())).await??;
    }
}

async fn send_input(to: Option<impl AsyncWrite + Unpin>) -> io::Result<()> {
    let Some(mut to) = to else { return Ok(()) };
    let (sender, mut typed) = tokio::sync::mpsc::channel(1);
    // A read of standard input cannot be cancelled, so it has a thread that nothing waits for.
    std::thread::spawn(move || {
        let mut buffer = vec![0; BUFFER];
        while let Ok(count @ 1..) = io::stdin().read(&mut buffer)
            && sender.blocking_send(buffer[..count].to_vec()).is_ok()
        {}
    });
    while let Some(bytes) = typed.recv().await {
        to.write_all(&bytes).await?;
    }
    to.shutdown().await
}

async fn send_sizes(to: Option<futures::channel::mpsc::Sender<TerminalSize>>) -> Result<()> {
    let Some(mut to) = to else { return Ok(()) };
    let mut changes = signal(SignalKind::window_change())?;
    loop {
        let size = termios::tcgetwinsize(io::stdout())?;
        to.send(TerminalSize { width: size.ws_col, height: size.ws_row }).await?;
        changes.recv().await;
    }
}

/// While it lasts, every key goes to the pod as it is pressed.
struct RawMode(Termios);

impl RawMode {
    fn enter() -> io::Result<Self> {
        let usual = termios::tcgetattr(io::stdin())?;
        let mut raw = usual.clone();
        raw.make_raw();
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(usual))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        // It fails if the terminal has hung up.
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }
}
