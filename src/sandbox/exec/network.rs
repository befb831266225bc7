//! A job's own network: a namespace in which every pod has a loopback address and a name.
//!
//! Distinct addresses on a shared network would not do. Masters listen on all addresses, so a
//! worker could join the master of another job that uses the same port.

use std::io::{self, Read, Write};
use std::net::Ipv4Addr;
use std::path::Path;
use std::process::{ExitCode, Stdio};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, bail, ensure};
use socket2::{Domain, Socket, Type};
use tempfile::NamedTempFile;
use tokio::io::AsyncReadExt;
use tokio::process::{Child, Command};

pub struct Network {
    /// Keeps the namespace alive until its standard input closes.
    holder: Child,
    hosts: NamedTempFile,
    /// A name's address follows from its place here.
    names: Mutex<Vec<String>>,
}

impl Network {
    pub async fn start(muster: &Path, state: &Path) -> Result<Self> {
        let mut holder = Command::new("unshare")
            .args(["--user", "--map-root-user", "--net"])
            .arg(muster)
            .args(["sandbox-helper", "network"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .process_group(0)
            .spawn()
            .context("cannot run unshare")?;
        if holder.stdout.as_mut().context("no pipe")?.read_u8().await.is_err() {
            bail!("{}", String::from_utf8_lossy(&holder.wait_with_output().await?.stderr).trim());
        }
        let mut hosts = NamedTempFile::with_prefix_in("hosts-", state)?;
        writeln!(hosts, "127.0.0.1 localhost")?;
        Ok(Self { holder, hosts, names: Default::default() })
    }

    /// The start of a command line that runs a program in this network.
    pub fn enter(&self) -> Command {
        let mut command = Command::new("nsenter");
        command.arg(format!("--target={}", self.holder.id().unwrap_or_default()));
        command.args(["--user", "--net", "--preserve-credentials"]).process_group(0);
        command
    }

    pub fn hosts(&self) -> &Path {
        self.hosts.path()
    }

    /// Gives `name` an address, the same each time, under every form that cluster DNS would answer.
    pub fn register(&self, namespace: &str, name: &str, alias: Option<&str>) -> Result<Ipv4Addr> {
        let mut names = self.names.lock().unwrap_or_else(PoisonError::into_inner);
        let known = names.iter().position(|known| known == name);
        let place = u32::try_from(known.unwrap_or(names.len()))?;
        let address = Ipv4Addr::from_bits(Ipv4Addr::new(127, 1, 0, 1).to_bits() + place);
        if known.is_none() {
            names.push(name.to_owned());
        }
        for name in known.is_none().then_some(name).into_iter().chain(alias) {
            let full = format!("{name}.{namespace}");
            let line = format!("{address} {name} {full} {full}.svc {full}.svc.cluster.local\n");
            self.hosts.as_file().write_all(line.as_bytes())?;
        }
        Ok(address)
    }

    /// Registers a pod that has yet to start, if `name` could be a pod's.
    pub fn expect(&self, namespace: &str, name: &str) -> Result<()> {
        if name.contains('-') && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
            self.register(namespace, name, None)?;
        }
        Ok(())
    }
}

/// The holder's side: brings loopback up, says so, and waits for the sandbox to let go.
pub fn hold() -> Result<ExitCode> {
    bring_loopback_up().context("cannot bring loopback up")?;
    writeln!(io::stdout())?;
    io::copy(&mut io::stdin(), &mut io::sink())?;
    Ok(ExitCode::SUCCESS)
}

/// `ip link set lo up` as one netlink request, because small systems have no `ip`.
fn bring_loopback_up() -> Result<()> {
    const AF_NETLINK: i32 = 16;
    const RTM_NEWLINK: u16 = 16;
    const REQUEST_AND_ACKNOWLEDGE: u16 = 1 | 4;
    const LOOPBACK_INDEX: u32 = 1;
    const IFF_UP: u32 = 1;
    // A `nlmsghdr` (length, type, flags, sequence, port), then an `ifinfomsg` (family, index, flags, mask).
    let request = [
        &32_u32.to_ne_bytes()[..],
        &RTM_NEWLINK.to_ne_bytes(),
        &REQUEST_AND_ACKNOWLEDGE.to_ne_bytes(),
        &[0; 8],
        [0, LOOPBACK_INDEX, IFF_UP, IFF_UP].map(u32::to_ne_bytes).as_flattened(),
    ]
    .concat();
    let mut socket = Socket::new(Domain::from(AF_NETLINK), Type::DGRAM, None)?;
    socket.write_all(&request)?;
    let mut reply = [0; 20];
    socket.read_exact(&mut reply)?;
    let [.., a, b, c, d] = reply;
    let error = -i32::from_ne_bytes([a, b, c, d]);
    ensure!(error == 0, io::Error::from_raw_os_error(error));
    Ok(())
}
