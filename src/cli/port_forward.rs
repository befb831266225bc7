//! `muster port-forward`: local ports that lead to a pod of a running job, through its restarts.

use std::io::{self, Write};
use std::net::Ipv4Addr;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use futures::future::select_all;
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use tokio::net::{TcpListener, TcpStream};

use super::connection::{Blindness, Connection, answered};
use super::target::{JobName, Target};
use super::{inside, terminal};
use crate::api::syntax::quoted;
use crate::view::report;

#[derive(clap::Args)]
pub struct Args {
    /// NAME or KIND/NAME
    job: JobName,
    /// 6006 for the same port here and in the pod, 8000:6006 for another here, or :6006 for any free one
    #[arg(required = true, value_name = "[LOCAL:]PORT", value_parser = ports)]
    ports: Vec<(u16, u16)>,
    /// The pod: 0 is the master, 1 the first worker [default: the first that runs]
    #[arg(long, value_name = "N")]
    rank: Option<u32>,
    #[command(flatten)]
    connection: Connection,
}

pub fn run(args: Args) -> Result<ExitCode> {
    args.connection.run(async |client| {
        let target = Target::find(&client, &args.job).await?.with_pods().await?;
        let (client, mut target) =
            super::elsewhere::reach(&args.connection, &client, target, "port-forward").await?;
        let first = inside::pod(&target, args.rank)?.name.clone();
        let mut listeners = Vec::new();
        for &(local, remote) in &args.ports {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, local)).await;
            let listener = listener
                .with_context(|| format!("cannot listen on port {local}; `:{remote}` takes any free one"))?;
            writeln!(io::stdout(), "Forwarding {} to port {remote} of {first}", listener.local_addr()?)?;
            listeners.push((listener, remote));
        }
        let (pods, mut blindness) = (Api::<Pod>::default_namespaced(client), Blindness::default());
        while !target.is_gone && !target.job.state.is_over() {
            let calls = select_all(listeners.iter().map(|(listener, _)| Box::pin(listener.accept())));
            tokio::select! {
                (call, at, _) = calls => {
                    let (caller, port) = (call?.0, listeners[at].1);
                    let pod = inside::pod(&target, args.rank).map(|pod| pod.name.to_string());
                    let pods = pods.clone();
                    tokio::spawn(async move {
                        if let Err(error) = async { forward(&pods, &pod?, port, caller).await }.await {
                            terminal::warn(&super::describe_error(&error));
                        }
                    });
                }
                changed = target.changed() => {
                    changed?;
                    blindness.report(&target.watches);
                }
            }
        }
        terminal::remark(&if target.is_gone {
            format!("{} was deleted.", target.job.name)
        } else {
            report::headline(&target.job)
        });
        Ok(ExitCode::SUCCESS)
    })
}

async fn forward(pods: &Api<Pod>, pod: &str, port: u16, mut caller: TcpStream) -> Result<()> {
    let mut tunnel =
        answered(pods.portforward(pod, &[port])).await.map_err(|error| inside::explain(error, pod))?;
    let (mut stream, refusal) =
        tunnel.take_stream(port).zip(tunnel.take_error(port)).context("the tunnel lacks the port")?;
    tokio::select! {
        biased;
        Some(why) = refusal => bail!("port {port} of {pod}: {why}"),
        // A caller that hangs up, as browsers do, is no news.
        _ = tokio::io::copy_bidirectional(&mut caller, &mut stream) => Ok(()),
    }
}

/// The local port, which is 0 for any, and the pod's.
fn ports(text: &str) -> Result<(u16, u16), String> {
    let (local, remote) = text.split_once(':').unwrap_or((text, text));
    let local = if local.is_empty() { Some(0) } else { local.parse().ok() };
    let pair = local.zip(remote.parse().ok().filter(|port| *port > 0));
    pair.ok_or_else(|| {
        format!("{} is not PORT, LOCAL:PORT or :PORT, with ports from 1 to 65535", quoted(text))
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn ports_are_written_as_for_kubectl() {
        let read =
            ["6006", "80:6006", ":6006", "0", "6006:", "70000", "web"].map(|text| super::ports(text).ok());
        assert_eq!(read, [Some((6006, 6006)), Some((80, 6006)), Some((0, 6006)), None, None, None, None]);
    }
}
