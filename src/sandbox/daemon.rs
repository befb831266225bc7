//! A long-running child process that cannot outlive the sandbox.
//!
//! Each one starts through `muster sandbox-helper tether`, which asks the kernel to kill it when
//! its parent dies. That holds after `kill -9` too, when no destructor runs.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, bail};

pub struct Daemon {
    name: &'static str,
    command: Command,
    child: Child,
    log: PathBuf,
}

impl Daemon {
    /// The start of the command line that [`Daemon::start`] takes.
    pub fn command(muster: &Path, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(muster);
        command.args(["sandbox-helper", "tether", &std::process::id().to_string(), "--"]).arg(program);
        command
    }

    /// Call this on a thread that lives as long as the sandbox: to the kernel, that is the parent.
    pub fn start(name: &'static str, mut command: Command, logs: &Path) -> Result<Self> {
        let log = logs.join(format!("{name}.log"));
        let file = File::options().create(true).append(true).open(&log)?;
        // In a group of its own, so that Ctrl-C reaches only the sandbox, which stops things in order.
        command.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file).process_group(0);
        let child = command.spawn().with_context(|| format!("cannot start {name}"))?;
        Ok(Self { name, command, child, log })
    }

    pub fn restart(&mut self) -> Result<()> {
        self.kill();
        self.child = self.command.spawn().with_context(|| format!("cannot restart {}", self.name))?;
        Ok(())
    }

    /// Fails, with the end of its log, if the process has ended.
    pub fn check(&mut self) -> Result<()> {
        let Some(status) = self.child.try_wait()? else { return Ok(()) };
        let log = fs::read(&self.log)?;
        let log = String::from_utf8_lossy(&log);
        let tail: Vec<_> = log.lines().skip(log.lines().count().saturating_sub(15)).collect();
        bail!("{} stopped ({status}). The end of {}:\n{}", self.name, self.log.display(), tail.join("\n"))
    }

    fn kill(&mut self) {
        // Both fail only if it is gone already.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Distinct free ports, below those that the kernel gives to outgoing connections: one of those
/// could take a port in the moment before its server starts, or while it restarts.
pub fn free_ports<const N: usize>() -> Result<[u16; N]> {
    let tries = (0..1000).map(|_| TcpListener::bind((Ipv4Addr::LOCALHOST, fastrand::u16(12_000..32_000))));
    let held: Vec<_> = tries.flatten().take(N).collect();
    let ports: Vec<_> = held.iter().flat_map(TcpListener::local_addr).map(|address| address.port()).collect();
    ports.try_into().ok().context("cannot listen on loopback")
}
