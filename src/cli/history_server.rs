//! `muster history-server`: the SQLite file that the replicas in a cluster share.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

use super::run::{LogFormat, runtime, start_logging};
use crate::cluster::client::connect;
use crate::history::remote::Access;
use crate::history::{Call, Database};
use crate::model::{Span, Time};
use crate::server::certificates::Identity;
use crate::server::{https, webhooks};

/// It is trusted only for as long as the process that made it runs.
const CERTIFICATE_LASTS: Span = Span::days(36_500);

#[derive(clap::Args)]
pub struct Args {
    /// The SQLite file
    #[arg(long, value_name = "FILE")]
    database: PathBuf,
    #[arg(long, value_name = "HOST:PORT", default_value = "0.0.0.0:9443")]
    bind_address: String,
    /// Where the replicas reach it [default: the Service muster-history]
    #[arg(long)]
    url: Option<String>,
    /// RUST_LOG sets the level
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    log_format: LogFormat,
}

pub fn run(args: Args) -> Result<()> {
    start_logging(args.log_format);
    runtime()?.block_on(async {
        let mut terminate = signal(SignalKind::terminate())?;
        let cluster = kube::Config::infer().await.context("found no cluster")?;
        let namespace = cluster.default_namespace.clone();
        let database = Database::in_file(args.database);
        // A volume that cannot be written shows in the pod's status, and not only in the replicas' logs.
        database.call(Call::Prune { kept_since: Time::UNIX_EPOCH }).await?;

        let url = args.url.unwrap_or_else(|| format!("https://muster-history.{namespace}.svc:9443"));
        let identity =
            Identity::lasting(CERTIFICATE_LASTS, &[webhooks::host_and_port(&url)?.0], crate::view::now())?;
        let (access, server) =
            (Access::new(url, identity.certificate.clone())?, Arc::<https::Server>::default());
        let listener = TcpListener::bind(&args.bind_address).await;
        server.serve_as(&identity)?;
        server.listen(
            listener.with_context(|| format!("cannot listen on {}", args.bind_address))?,
            access.routes(database),
        )?;
        tokio::select! {
            () = access.publish(connect(cluster)?, &namespace) => {}
            _ = terminate.recv() => {}
        }
        Ok(())
    })
}
