//! The controller's processes, as Linux's /proc shows them.

use std::fs;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use tokio::process::Command;

/// `USER_HZ`, which is fixed by Linux's ABI.
const TICKS_PER_SECOND: f64 = 100.0;

pub struct Controller {
    pids: Vec<u32>,
}

/// Summed over the processes.
#[derive(Default)]
pub struct Usage {
    pub cpu_seconds: f64,
    pub memory_mib: f64,
    /// Since each process started.
    pub peak_memory_mib: f64,
}

impl Controller {
    pub fn new(pids: Vec<u32>) -> Result<Self> {
        if pids.is_empty() {
            eprintln!("No process ids were given, so CPU and memory are not measured.");
        }
        let controller = Self { pids };
        controller.usage()?;
        Ok(controller)
    }

    /// Runs a command that prints the ids of the processes that it leaves behind.
    pub async fn start(command: &str) -> Result<Self> {
        let printed = shell(command).await?;
        let pids: Result<_, _> = printed.split_whitespace().map(str::parse).collect();
        Self::new(pids.with_context(|| format!("{printed:?} is not a list of process ids"))?)
    }

    pub fn usage(&self) -> Result<Option<Usage>> {
        let mut usage = Usage::default();
        for pid in &self.pids {
            let read = |file| fs::read_to_string(format!("/proc/{pid}/{file}"));
            let gone = || format!("process {pid} is not running");
            let (stat, status) = (read("stat").with_context(gone)?, read("status").with_context(gone)?);
            // utime and stime are the 12th and 13th fields after the command's name.
            for ticks in stat.rsplit(')').next().unwrap_or_default().split_whitespace().skip(11).take(2) {
                usage.cpu_seconds += ticks.parse::<f64>()? / TICKS_PER_SECOND;
            }
            usage.memory_mib += mebibytes(&status, "VmRSS:").with_context(gone)?;
            usage.peak_memory_mib += mebibytes(&status, "VmHWM:").with_context(gone)?;
        }
        Ok((!self.pids.is_empty()).then_some(usage))
    }
}

fn mebibytes(status: &str, field: &str) -> Option<f64> {
    let kibibytes = status.lines().find_map(|line| line.strip_prefix(field))?.split_whitespace().next()?;
    Some(kibibytes.parse::<f64>().ok()? / 1024.0)
}

pub async fn shell(command: &str) -> Result<String> {
    let child = Command::new("sh").args(["-c", command]).stdout(Stdio::piped()).spawn()?;
    let output = child.wait_with_output().await?;
    ensure!(output.status.success(), "`{command}` ended with {}", output.status);
    Ok(String::from_utf8(output.stdout)?)
}
