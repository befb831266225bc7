//! `muster sandbox`: runs a throwaway cluster until it is interrupted.

use std::io::{self, Write};
use std::net::Ipv4Addr;
use std::process::ExitCode;

use anyhow::Result;
use futures::TryFutureExt;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

use crate::sandbox::{Options, Sandbox};

#[derive(clap::Args)]
#[command(after_help = "\
Environment:
  KUBEBUILDER_ASSETS    A folder with etcd, kube-apiserver, kube-controller-manager, kube-scheduler
                        and kubectl. Whichever it lacks is fetched from conda-forge, once.
  MUSTER_CONDA_CHANNEL  The address of a conda-forge mirror.

SIGUSR1 restarts the API server.")]
pub struct Args {
    #[command(flatten)]
    options: Options,
}

pub fn run(Args { options }: Args) -> Result<ExitCode> {
    Sandbox::run(&options, async |sandbox| {
        if !options.no_controller {
            start_dashboard(sandbox).await?;
        }
        serve(sandbox, &options).await
    })?;
    Ok(ExitCode::SUCCESS)
}

pub(super) async fn start_dashboard(sandbox: &Sandbox) -> Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    writeln!(io::stdout(), "Dashboard: http://{}/", listener.local_addr()?)?;
    let dashboard = crate::dashboard::serve(sandbox.client(), listener);
    tokio::spawn(dashboard.inspect_err(|error| eprintln!("The dashboard has stopped: {error:#}")));
    Ok(())
}

/// Says how to use the sandbox, and keeps it going until one of its processes fails.
pub(super) async fn serve(sandbox: &mut Sandbox, options: &Options) -> Result<()> {
    let mut restart = signal(SignalKind::user_defined1())?;
    introduce(sandbox, options)?;
    loop {
        sandbox.tend(restart.recv()).await?;
        writeln!(io::stdout(), "The API server has restarted.")?;
    }
}

fn introduce(sandbox: &Sandbox, options: &Options) -> Result<()> {
    let mut out = io::stdout();
    if let Some(metrics) = &sandbox.metrics_address {
        writeln!(out, "Metrics:   {metrics}/metrics")?;
    }
    let pods = if options.exec { "run as local processes" } else { "are simulated" };
    writeln!(
        out,
        "Nodes:     {}, with {} GPUs each; pods {pods}.",
        options.nodes.count, options.nodes.gpus_per_node
    )?;
    writeln!(out, "Logs:      {}", sandbox.path("logs").display())?;
    let quoted = |name| shlex::try_quote(&sandbox.path(name).to_string_lossy()).map(String::from);
    writeln!(out, "\nIn another terminal:\n")?;
    writeln!(out, "  export KUBECONFIG={} PATH={}:\"$PATH\"\n", quoted("kubeconfig")?, quoted("bin")?)?;
    Ok(writeln!(out, "The sandbox is ready. Ctrl-C stops it.")?)
}
