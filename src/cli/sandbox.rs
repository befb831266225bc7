//! `muster sandbox`: runs a throwaway cluster until it is interrupted.

use std::io::{self, Write};
use std::net::Ipv4Addr;

use anyhow::Result;
use futures::TryFutureExt;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

use crate::sandbox::{Options, Sandbox};
use crate::view::Scope;

pub fn run(options: Options) -> Result<()> {
    Sandbox::run(&options, async |sandbox| {
        if !options.no_controller {
            start_dashboard(sandbox).await?;
        }
        serve(sandbox, &options).await
    })?;
    Ok(())
}

pub(super) async fn start_dashboard(sandbox: &Sandbox) -> Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    writeln!(io::stdout(), "Dashboard: http://{}/", listener.local_addr()?)?;
    let dashboard = crate::dashboard::serve(Scope::Widest, sandbox.client(), String::new(), listener);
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
    if options.clusters > 1 {
        let workers = sandbox.worker_names().join(", ");
        writeln!(out, "Workers:   {workers}, each a context of the kubeconfig. Only they have nodes.")?;
    }
    let pods = if options.exec { "run as local processes" } else { "are simulated" };
    writeln!(
        out,
        "Nodes:     {}, with {} GPUs each; pods {pods}.",
        options.nodes.count, options.nodes.gpus_per_node
    )?;
    if options.autoscaled_nodes > 0 && options.clusters == 1 && !options.no_queue && !options.no_controller {
        writeln!(
            out,
            "           Up to {} more come for jobs in the queue `autoscaled`.",
            options.autoscaled_nodes
        )?;
    }
    if options.dra_nodes > 0 {
        writeln!(
            out,
            "           {} more, in the queue `dra`, have their GPUs as devices.",
            options.dra_nodes
        )?;
    }
    writeln!(out, "Logs:      {}", sandbox.path("logs").display())?;
    let quoted = |name| shlex::try_quote(&sandbox.path(name).to_string_lossy()).map(String::from);
    writeln!(out, "\nIn another terminal:\n")?;
    writeln!(out, "  export KUBECONFIG={} PATH={}:\"$PATH\"\n", quoted("kubeconfig")?, quoted("bin")?)?;
    Ok(writeln!(out, "The sandbox is ready. Ctrl-C stops it.")?)
}
