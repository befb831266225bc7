//! `muster run`: the controller, its webhooks, its probes and its metrics.

use std::io::{IsTerminal, Read};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use clap::{ArgAction, ValueEnum};
use k8s_openapi::ByteString;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, oneshot, watch};
use tracing_subscriber::EnvFilter;

use super::files;
use crate::api::config::Config;
use crate::cluster::client::{connect, connect_for_lookups};
use crate::cluster::lease::{Election, Leadership};
use crate::history::{Recorder, Store};
use crate::model::PlacementMode;
use crate::runtime::{self, Lines};
use crate::server::probes::Readiness;
use crate::server::visibility::registration::{self, Registration};
use crate::server::{self, Mode, probes, scrapers};

#[derive(clap::Args)]
pub struct Args {
    /// muster's settings or a Kueue Configuration; a later file overrides an earlier one
    #[arg(long, value_name = "FILE")]
    config: Vec<PathBuf>,
    /// Run outside the cluster: install the CRDs and register the webhooks by URL
    #[arg(long)]
    local: bool,
    /// With --local, replace CRDs that muster did not install
    #[arg(long, requires = "local")]
    take_over_crds: bool,
    /// With --local, where the API server reaches the webhooks [default: loopback]
    #[arg(long, value_name = "URL", requires = "local")]
    webhook_url: Option<String>,
    /// Lead only while holding the lease [default: true, but false with --local]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    leader_elect: Option<bool>,
    /// Where the lease and the webhooks' Service and Secret are [default: the pod's or the context's]
    #[arg(long, env = "KUBEFLOW_NAMESPACE")]
    namespace: Option<String>,
    /// Serves /metrics; 0 turns it off [default: :8443, but :8080 in plain HTTP]
    #[arg(long, value_name = "[HOST]:PORT")]
    metrics_bind_address: Option<String>,
    /// Serve /metrics over TLS, and only to authorised scrapers [default: true, but false with --local]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    metrics_secure: Option<bool>,
    /// Serves /healthz and /readyz; 0 turns it off [default: :8081]
    #[arg(long, value_name = "[HOST]:PORT")]
    health_probe_bind_address: Option<String>,
    /// Serves the webhooks and the visibility API [default: :9443]
    #[arg(long, value_name = "[HOST]:PORT")]
    webhook_bind_address: Option<String>,
    /// How gangs are placed in flavors that do not say [default: nodes]
    #[arg(long, value_name = "MODE")]
    default_placement: Option<Placement>,
    /// False leaves PyTorchJobs to an installed training operator
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, default_missing_value = "true")]
    pytorch_reconciler: Option<bool>,
    /// False leaves Kueue's visibility API out
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, default_value = "true")]
    visibility_api: bool,
    /// The image with which workers wait for the master's name; empty turns the wait off
    #[arg(long, value_name = "IMAGE")]
    pytorch_init_container_image: Option<String>,
    /// Where the history of jobs is kept: postgres://… or sqlite:FILE [default: the pod muster-history-0, but
    /// with --local a file under $XDG_DATA_HOME]
    #[arg(long, value_name = "URL", env = "MUSTER_HISTORY_URL", hide_env_values = true)]
    history_url: Option<String>,
    /// RUST_LOG sets the level
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    log_format: LogFormat,
}

#[derive(Clone, Copy, ValueEnum)]
enum Placement {
    Nodes,
    QuotaOnly,
}

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum LogFormat {
    Text,
    Json,
}

pub fn run(args: Args) -> Result<ExitCode> {
    start_logging(args.log_format);
    let config = args.settings()?;
    runtime()?.block_on(async {
        let (mut interrupt, mut terminate) =
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        let mut signalled = std::pin::pin!(async {
            tokio::select! {
                _ = interrupt.recv() => {}
                _ = terminate.recv() => {}
            }
            tracing::info!("shutting down");
        });
        let replica = tokio::select! {
            replica = Replica::start(&args, config) => replica?,
            () = &mut signalled => return Ok(ExitCode::SUCCESS),
        };
        replica.serve(signalled).await.map(|()| ExitCode::SUCCESS)
    })
}

/// Waits for a local replica to end. Its certificate comes on standard input, which closes when it does.
pub fn withdraw_visibility() -> Result<ExitCode> {
    const PATIENCE: Duration = Duration::from_secs(20);
    let mut certificate = ByteString::default();
    std::io::stdin().read_to_end(&mut certificate.0)?;
    runtime()?.block_on(async {
        let client = connect(kube::Config::infer().await?)?;
        tokio::time::timeout(PATIENCE, registration::withdraw(&client, Some(&certificate))).await??;
        Ok(ExitCode::SUCCESS)
    })
}

pub(super) fn runtime() -> std::io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}

pub(super) fn start_logging(format: LogFormat) {
    let filter =
        EnvFilter::try_from_default_env().unwrap_or_else(|_| "warn,muster=info,kube_client=off".into());
    let logs =
        tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr).with_target(false);
    match format {
        LogFormat::Text => logs.with_ansi(std::io::stderr().is_terminal()).init(),
        LogFormat::Json => logs.json().flatten_event(true).init(),
    }
}

impl Args {
    async fn history(
        &self,
        config: &Config,
        client: kube::Client,
        namespace: &str,
    ) -> Result<Option<(Arc<Store>, Recorder)>> {
        if !config.history.is_kept {
            return Ok(None);
        }
        let url = self.history_url.as_deref().filter(|url| !url.trim().is_empty());
        let own = Some(namespace).filter(|_| !self.local);
        let store = Arc::new(Store::choose(url, own, &client).await?);
        // Under --local muster has no namespace of its own, and the context's may be a team's.
        let recorder =
            Recorder::start(store.clone(), &client, own.unwrap_or("kube-system"), config.history.retention);
        Ok(Some((store, recorder)))
    }

    fn settings(&self) -> Result<Config> {
        let mut config = Config::default();
        for path in &self.config {
            let warnings =
                config.read(&files::text(path, 1)?).map_err(|why| anyhow!("{}: {why}", path.display()))?;
            warnings.iter().for_each(|warning| tracing::warn!("{}: {warning}", path.display()));
        }
        crate::jobs::kinds::framework_warnings(&config)
            .iter()
            .for_each(|warning| tracing::warn!("{warning}"));
        match self.default_placement {
            Some(Placement::Nodes) => config.default_placement = PlacementMode::Nodes,
            Some(Placement::QuotaOnly) => config.default_placement = PlacementMode::QuotaOnly,
            None => {}
        }
        config.pytorch.reconciler = self.pytorch_reconciler.unwrap_or(config.pytorch.reconciler);
        if let Some(image) = &self.pytorch_init_container_image {
            config.pytorch.init_container_image = Some(image.clone()).filter(|image| !image.is_empty());
        }
        Ok(config)
    }
}

/// `None` for the address `0`. Without a host, `private` chooses loopback over every interface.
async fn listen(flag: &str, given: Option<&String>, port: u16, private: bool) -> Result<Option<TcpListener>> {
    let mut address = given.cloned().unwrap_or_else(|| format!(":{port}"));
    if address == "0" {
        return Ok(None);
    }
    if address.starts_with(':') {
        address.insert_str(0, if private { "127.0.0.1" } else { "0.0.0.0" });
    }
    let listener = TcpListener::bind(&address).await;
    listener.map(Some).with_context(|| format!("cannot listen on {address}; --{flag} sets another address"))
}

/// The webhooks and the lease have this thread, and the controller has another, so that neither
/// waits while the other works through a burst.
struct Replica {
    visibility: Option<Registration>,
    election: Option<Election>,
    elected: Option<oneshot::Sender<Leadership>>,
    stop: oneshot::Sender<()>,
    stopped: oneshot::Receiver<Result<()>>,
}

impl Replica {
    async fn start(args: &Args, mut config: Config) -> Result<Self> {
        let cluster = kube::Config::infer()
            .await
            .context("found no cluster; set KUBECONFIG, or try `muster sandbox`")?;
        let namespace = args
            .namespace
            .clone()
            .filter(|name| !name.is_empty())
            .unwrap_or(cluster.default_namespace.clone());
        config.multi_kueue.namespace.clone_from(&namespace);
        let config = Arc::new(config);
        tracing::info!(
            version = env!("CARGO_PKG_VERSION"),
            "managing the cluster at {}",
            cluster.cluster_url
        );

        let addresses = &config.listen;
        let health = args.health_probe_bind_address.as_ref().or(addresses.health.as_ref());
        let metrics = args.metrics_bind_address.as_ref().or(addresses.metrics.as_ref());
        let webhook = args.webhook_bind_address.as_ref().or(addresses.webhook.as_ref());
        let health = listen("health-probe-bind-address", health, 8081, args.local).await?;
        let is_secure = args.metrics_secure.unwrap_or(!args.local);
        let port = if is_secure { 8443 } else { 8080 };
        let mut metrics = listen("metrics-bind-address", metrics, port, args.local).await?;
        let webhook =
            listen("webhook-bind-address", webhook, 9443, args.local && args.webhook_url.is_none()).await?;

        let (readiness, ready) = watch::channel(Readiness::Starting);
        let (scrape, scrapes) = mpsc::channel(4);
        health.into_iter().for_each(|listener| probes::serve_health(listener, ready.clone()));
        let routes = probes::metrics(scrape.clone());
        if let Some(listener) = metrics.take_if(|_| !is_secure) {
            tokio::spawn(axum::serve(listener, routes.clone()).into_future());
        }
        let client = connect_for_lookups(cluster.clone())?;
        let (history, recorder) = args.history(&config, connect(cluster.clone())?, &namespace).await?.unzip();
        let (questions, asked) = mpsc::channel(256);
        let mode = match args.local {
            true => Mode::Local { url: args.webhook_url.clone(), take_over: args.take_over_crds },
            false => Mode::InCluster { namespace: namespace.clone() },
        };
        let listener = webhook.context("the webhooks cannot be turned off")?;
        let visibility = server::start(server::Options {
            metrics: metrics.map(|listener| (listener, scrapers::guard(routes, client.clone()))),
            client,
            lists: args.visibility_api.then(|| connect(cluster.clone())).transpose()?,
            history,
            config: config.clone(),
            listener,
            mode,
            questions,
        })
        .await?;
        // Listing may need the conversion webhook, which the API server calls only on ready pods.
        if !args.local {
            readiness.send_replace(Readiness::Ready);
        }

        let elects = args.leader_elect.unwrap_or(!args.local);
        let election = elects
            .then(|| connect(cluster.clone()))
            .transpose()?
            .map(|client| Election::new(client, &namespace));
        let ((elected, leadership), (stop, stopping), (done, stopped)) =
            (oneshot::channel(), oneshot::channel(), oneshot::channel());
        let mut elected = Some(elected);
        if let Some(elected) = elected.take_if(|_| !elects) {
            let _ = elected.send(Leadership::unlimited());
        }
        let controller = async move {
            runtime::run(
                connect(cluster)?,
                config,
                Lines { questions: asked, scrapes, readiness, recorder },
                leadership,
                stopping,
            )
            .await;
            Ok(())
        };
        let runtime = runtime()?;
        std::thread::Builder::new()
            .name("controller".into())
            .spawn(move || done.send(runtime.block_on(controller)))?;
        Ok(Self { visibility, election, elected, stop, stopped })
    }

    async fn serve(mut self, signalled: impl Future<Output = ()>) -> Result<()> {
        let lead = async {
            let (Some(election), Some(elected)) = (&mut self.election, self.elected.take()) else {
                return std::future::pending().await;
            };
            let _ = elected.send(election.win().await);
            election.keep().await;
        };
        tokio::select! {
            () = signalled => {}
            () = lead => bail!("lost the lease, and exits so that another replica can lead"),
            ended = &mut self.stopped => return ended.context("the controller crashed")?,
        }
        drop(self.stop);
        self.stopped.await.context("the controller crashed")??;
        if let Some(election) = self.election {
            election.release().await;
        }
        if let Some(visibility) = self.visibility {
            visibility.end().await;
        }
        Ok(())
    }
}
