//! `muster sandbox-helper`: the steps that must happen inside a new process.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use rustix::process::{Signal, set_parent_process_death_signal};

use super::exec;

#[derive(clap::Subcommand)]
pub enum Helper {
    /// Become a program that is killed when its parent dies
    Tether {
        /// Send SIGTERM instead of SIGKILL
        #[arg(long)]
        gently: bool,
        parent: u32,
        program: OsString,
        arguments: Vec<OsString>,
    },
    /// Hold a network namespace until standard input closes
    Network,
    /// Be the first process of a container
    Container,
    /// Join standard input and output to a port of a pod
    Connect { address: std::net::Ipv4Addr, port: u16 },
}

impl Helper {
    pub fn run(self) -> Result<ExitCode> {
        match self {
            Self::Tether { gently, parent, program, arguments } => {
                set_parent_process_death_signal(Some(if gently { Signal::TERM } else { Signal::KILL }))?;
                ensure!(std::os::unix::process::parent_id() == parent, "the parent has died already");
                Err(Command::new(&program).args(arguments).exec())
                    .with_context(|| format!("cannot run {}", program.display()))
            }
            Self::Network => exec::network::hold(),
            Self::Container => exec::init::run(),
            Self::Connect { address, port } => exec::session::relay(address, port),
        }
    }
}
