//! Further processes in a running container: a command for `exec`, and a connection for `port-forward`.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{ExitCode, Stdio};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::fs::{Mode, OFlags};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{Winsize, tcsetwinsize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::unix::pipe;
use tokio::process::Command;
use tokio::sync::{mpsc, watch};

use super::init;
use super::network::Network;

pub const STDOUT: u8 = 1;
pub const STDERR: u8 = 2;
const BUFFER: usize = 32 << 10;
/// Once a command has ended, what it left running may keep its output open. This much silence ends that.
const LINGER: Duration = Duration::from_millis(300);

pub enum Input {
    Bytes(Vec<u8>),
    End,
    Resize { columns: u16, rows: u16 },
}

/// To and from a client. Output has the number of its channel.
pub struct Link {
    pub input: mpsc::Receiver<Input>,
    pub output: mpsc::Sender<(u8, Vec<u8>)>,
}

/// The way into one run of a container.
#[derive(Clone)]
pub struct Entrance {
    /// The parent of the container's first process. It shares all its namespaces but that of PIDs.
    pub(super) parent: u32,
    pub(super) root: PathBuf,
    pub(super) working_dir: Option<String>,
    pub(super) variables: BTreeMap<String, String>,
    pub(super) hostname: String,
    pub(super) network: Arc<Network>,
    pub(super) address: Ipv4Addr,
    pub(super) muster: PathBuf,
}

impl Entrance {
    /// Returns the command's exit code.
    pub async fn run(&self, words: &[String], tty: bool, link: Link) -> Result<u8> {
        // A container is reported as running before its files are in place.
        for _ in 0..600 {
            if self.root.join(init::READY).exists() {
                break;
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        ensure!(self.root.join(init::READY).exists(), "the container has not started");
        let (parent, mut command) = (self.parent, Command::new("nsenter"));
        let root = format!("/proc/{parent}/root{}", self.root.display());
        command
            .args(["--user", "--net", "--mount", "--uts", "--ipc", "--preserve-credentials"])
            .process_group(0);
        command.args([format!("--target={parent}"), format!("--pid=/proc/{parent}/ns/pid_for_children")]);
        command.args([format!("--root={root}"), format!("--wd={root}")]);
        command.args(if tty { &["setsid", "--ctty"][..] } else { &[] });
        command.args([
            "env",
            "--ignore-environment",
            "--chdir",
            self.working_dir.as_deref().unwrap_or("/"),
            "--",
        ]);
        let inherited =
            init::INHERITED.into_iter().filter_map(|name| Some((name.into(), std::env::var(name).ok()?)));
        let own = [("HOSTNAME".to_owned(), self.hostname.clone())]
            .into_iter()
            .chain(tty.then(|| ("TERM".into(), "xterm".into())));
        command.args(
            own.chain(inherited).chain(self.variables.clone()).map(|(name, value)| format!("{name}={value}")),
        );
        command.args(words);
        if tty { on_terminal(command, link).await } else { on_pipes(command, link, [STDOUT, STDERR]).await }
    }

    /// `channels` are for the data and for an error.
    pub async fn connect(&self, port: u16, link: Link, channels: [u8; 2]) -> Result<()> {
        let mut command = self.network.enter();
        command.arg(&self.muster).args([
            "sandbox-helper",
            "connect",
            &self.address.to_string(),
            &port.to_string(),
        ]);
        on_pipes(command, link, channels).await.map(drop)
    }
}

async fn on_pipes(mut command: Command, link: Link, [out, err]: [u8; 2]) -> Result<u8> {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.kill_on_drop(true).spawn().context("cannot run nsenter")?;
    let (input, output) = child.stdin.take().zip(child.stdout.take()).context("no pipe")?;
    let errors = child.stderr.take().context("no pipe")?;
    attend(child, link, input, vec![(out, Box::new(output) as Reader), (err, Box::new(errors))], None).await
}

/// If the client leaves, the terminal closes, which hangs up on the command.
async fn on_terminal(mut command: Command, link: Link) -> Result<u8> {
    let outer = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
    pty::grantpt(&outer).and_then(|()| pty::unlockpt(&outer))?;
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
    let inner = rustix::fs::open(pty::ptsname(&outer, Vec::new())?, flags, Mode::empty())?;
    command.stdin(inner.try_clone()?).stdout(inner.try_clone()?).stderr(inner);
    let child = command.spawn().context("cannot run nsenter")?;
    drop(command);
    rustix::fs::fcntl_setfl(&outer, OFlags::NONBLOCK)?;
    let input = pipe::Sender::from_owned_fd_unchecked(outer.try_clone()?)?;
    let output = pipe::Receiver::from_owned_fd_unchecked(outer.try_clone()?)?;
    attend(child, link, input, vec![(STDOUT, Box::new(output) as Reader)], Some(outer)).await
}

type Reader = Box<dyn AsyncRead + Send + Unpin>;

async fn attend(
    mut child: tokio::process::Child,
    Link { mut input, output }: Link,
    to_child: impl AsyncWrite + Unpin,
    readers: Vec<(u8, Reader)>,
    terminal: Option<OwnedFd>,
) -> Result<u8> {
    let feeding = async {
        let mut to_child = Some(to_child);
        while let Some(message) = input.recv().await {
            // Either fails only for a command that has closed its input or its terminal.
            match (message, &mut to_child, &terminal) {
                (Input::Bytes(bytes), Some(to_child), _) => drop(to_child.write_all(&bytes).await),
                (Input::Resize { columns, rows }, _, Some(terminal)) => {
                    _ = tcsetwinsize(
                        terminal,
                        Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 },
                    );
                }
                (Input::End, ..) => to_child = None,
                _ => {}
            }
        }
        drop(to_child);
        std::future::pending().await
    };
    let (ended, has_ended) = watch::channel(false);
    let mut pumps = Vec::new();
    for (channel, reader) in readers {
        pumps.push(pump(reader, channel, output.clone(), has_ended.clone()));
    }
    let waiting = async {
        let status = child.wait().await;
        ended.send_replace(true);
        status
    };
    let (status, _) = tokio::select! {
        done = futures::future::join(waiting, futures::future::join_all(pumps)) => done,
        never = feeding => never,
    };
    let status = status?;
    Ok(init::exit_code(status.code(), status.signal()))
}

async fn pump(
    mut from: Reader,
    channel: u8,
    to: mpsc::Sender<(u8, Vec<u8>)>,
    mut has_ended: watch::Receiver<bool>,
) {
    let mut buffer = vec![0; BUFFER];
    loop {
        let silence = async {
            drop(has_ended.wait_for(|has_ended| *has_ended).await);
            tokio::time::sleep(LINGER).await;
        };
        let count = tokio::select! {
            biased;
            read = from.read(&mut buffer) => read.unwrap_or(0),
            () = silence => 0,
        };
        if count == 0 || to.send((channel, buffer[..count].to_vec())).await.is_err() {
            return;
        }
    }
}

/// The helper's side of `connect`. A job's pods share their loopback, so the pod's own address comes first.
pub fn relay(address: Ipv4Addr, port: u16) -> Result<ExitCode> {
    let places: [SocketAddr; 3] =
        [(address, port).into(), (Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()];
    let Ok(mut server) = TcpStream::connect(&places[..]) else {
        io::stderr().write_all(b"nothing listens there")?;
        return Ok(ExitCode::FAILURE);
    };
    let mut to_server = server.try_clone()?;
    std::thread::spawn(move || io::copy(&mut io::stdin(), &mut to_server));
    let mut buffer = vec![0; BUFFER];
    while let Ok(count @ 1..) = server.read(&mut buffer) {
        io::stdout().write_all(&buffer[..count]).and_then(|()| io::stdout().flush())?;
    }
    Ok(ExitCode::SUCCESS)
}
