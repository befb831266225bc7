//! A throwaway cluster on loopback: a real control plane, virtual GPU nodes and muster itself.
//!
//! Whatever the sandbox starts ends with it, however it ends.

mod autoscaler;
mod changes;
mod claims;
mod control_plane;
mod daemon;
mod devices;
mod exec;
mod fleet;
mod folder;
mod helper;
mod identity;
mod install;
mod kubelet;
pub mod objects;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use kube::Client;
use tokio::signal::unix::{SignalKind, signal};

use control_plane::ControlPlane;
use folder::Folder;
pub use helper::Helper;
pub use kubelet::script::{PREFIX, Script};

const FIELD_MANAGER: &str = "muster-sandbox";

#[derive(clap::Parser)]
#[command(after_help = "\
Environment:
  KUBEBUILDER_ASSETS    A folder with etcd, kube-apiserver, kube-controller-manager, kube-scheduler
                        and kubectl. Whichever it lacks is fetched from conda-forge, once.
  MUSTER_CONDA_CHANNEL  The address of a conda-forge mirror.

SIGUSR1 restarts the API server.")]
pub struct Options {
    #[command(flatten)]
    pub nodes: objects::Nodes,
    /// The release of Kubernetes
    #[arg(long, value_name = "VERSION", env = "MUSTER_KUBERNETES", default_value = "1.34")]
    pub kubernetes: install::Version,
    /// The most nodes of the autoscaled pool, which starts with none; 0 leaves it out
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = clap::value_parser!(u32).range(..=5000))]
    pub autoscaled_nodes: u32,
    /// More nodes, whose GPUs are devices of dynamic resource allocation
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = clap::value_parser!(u32).range(..=5000))]
    #[arg(conflicts_with_all = ["no_queue", "no_controller"])]
    pub dra_nodes: u32,
    /// More than 1 makes a manager without nodes, and the others its workers, each with these nodes
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=9))]
    #[arg(conflicts_with = "no_controller")]
    pub clusters: u32,
    /// Run each pod's command as a local process, with your rights; images are not used
    #[arg(long)]
    pub exec: bool,
    /// Folder for the kubeconfig, kubectl, logs and volume claims [default: in your cache]
    #[arg(long, value_name = "FOLDER")]
    pub dir: Option<PathBuf>,
    /// Create no flavor, queue or priority class
    #[arg(long)]
    pub no_queue: bool,
    /// Leave muster out, and with it the CRDs, the roles and the queue, to run your own `muster run --local`
    #[arg(long)]
    pub no_controller: bool,
    /// Run no pods, for a benchmark that plays the kubelets itself
    #[arg(long, conflicts_with = "exec")]
    pub no_kubelet: bool,
    /// Record every write that is not the administrator's in logs/audit.log
    #[arg(long)]
    pub audit: bool,
    /// One more flag for kube-scheduler; may be repeated
    #[arg(long, value_name = "FLAG", allow_hyphen_values = true)]
    pub scheduler_flag: Vec<String>,
    #[command(flatten)]
    pub script: Script,
    /// More flags for `muster run`
    #[arg(last = true, value_name = "CONTROLLER FLAGS", conflicts_with = "no_controller")]
    pub controller_flags: Vec<String>,
}

pub struct Sandbox {
    workers: Vec<(String, Sandbox)>,
    _kubelet: Option<kubelet::Running>,
    plane: ControlPlane,
    /// Where the controller serves `/metrics`, if the sandbox runs one.
    pub metrics_address: Option<String>,
}

impl Sandbox {
    /// Starts a sandbox and runs `work` in it. Returns `None` if a signal asked it to stop first.
    pub fn run<T>(options: &Options, work: impl AsyncFnOnce(&mut Self) -> Result<T>) -> Result<Option<T>> {
        let has_devices = options.kubernetes != install::Version::V1_30;
        anyhow::ensure!(has_devices || options.dra_nodes == 0, "--dra-nodes needs Kubernetes 1.34");
        let muster = std::env::current_exe()?;
        let folder = Folder::take(options.dir.as_deref())?;
        let programs = install::programs(options.kubernetes)?;
        tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?.block_on(async {
            let mut interrupt = signal(SignalKind::interrupt())?;
            let mut terminate = signal(SignalKind::terminate())?;
            let mut hangup = signal(SignalKind::hangup())?;
            let life = async { work(&mut Self::start_all(options, muster, programs, folder).await?).await };
            tokio::select! {
                outcome = life => outcome.map(Some),
                _ = interrupt.recv() => Ok(None),
                _ = terminate.recv() => Ok(None),
                _ = hangup.recv() => Ok(None),
            }
        })
    }

    async fn start_all(
        options: &Options,
        muster: PathBuf,
        programs: install::Programs,
        folder: Folder,
    ) -> Result<Self> {
        let is_manager = options.clusters > 1;
        let mut first = Self::start(options, muster.clone(), programs.clone(), folder, is_manager).await?;
        for name in (1..options.clusters).map(|number| format!("worker-{number}")) {
            let folder = Folder::take(Some(&first.path("workers").join(&name)))?;
            first
                .workers
                .push((name, Self::start(options, muster.clone(), programs.clone(), folder, false).await?));
        }
        if is_manager {
            first.manage(options, &muster).await?;
        }
        Ok(first)
    }

    async fn start(
        options: &Options,
        muster: PathBuf,
        programs: install::Programs,
        folder: Folder,
        is_manager: bool,
    ) -> Result<Self> {
        let runner = match options.exec {
            true => Some(exec::Runner::new(&muster, &folder).await?),
            false => None,
        };
        eprintln!("Starting a control plane");
        let authority = identity::Authority::new()?;
        let mut plane = ControlPlane::start(&muster, programs, folder, &authority, options).await?;
        let client = plane.client.clone();
        let kubelet = match options.no_kubelet {
            true => None,
            false => {
                Some(kubelet::start(client.clone(), authority.kubelet_tls()?, options.script, runner).await?)
            }
        };
        objects::create(&client, options.nodes.objects().filter(|_| !is_manager)).await?;
        let metrics_address = match options.no_controller {
            true => None,
            false => Some(plane.start_controller(&options.controller_flags).await?),
        };
        plane.start_controller_manager()?;
        if !options.no_controller {
            objects::create(&client, objects::roles()?).await?;
        }
        if !options.no_queue {
            objects::create(&client, objects::priority_classes()).await?;
        }
        if !options.no_queue && !options.no_controller && !is_manager {
            let queues = objects::queues("default", &options.nodes.room(options.nodes.count));
            objects::create(&client, objects::flavor().into_iter().chain(queues)).await?;
            let pool = autoscaler::pool(options.nodes, options.autoscaled_nodes);
            objects::create(&client, pool.into_iter().filter(|_| options.autoscaled_nodes > 0)).await?;
        }
        if options.dra_nodes > 0 && !is_manager {
            objects::create(&client, devices::pool(options.nodes, options.dra_nodes)).await?;
        }
        Ok(Self { workers: Vec::new(), _kubelet: kubelet, plane, metrics_address })
    }

    pub fn client(&self) -> Client {
        self.plane.client.clone()
    }

    /// A path in the sandbox's folder.
    pub fn path(&self, name: &str) -> PathBuf {
        self.plane.folder.join(name)
    }

    /// Looks after the processes, and returns only if one of them fails. Once `restart` resolves
    /// it restarts the API server and returns `Ok` when that is back.
    pub async fn tend(&mut self, restart: impl Future) -> Result<()> {
        let mut restart = std::pin::pin!(restart);
        loop {
            self.plane.check()?;
            self.workers.iter_mut().try_for_each(|(_, worker)| worker.plane.check())?;
            self.plane.notice_crds().await?;
            if tokio::time::timeout(Duration::from_millis(300), &mut restart).await.is_ok() {
                return self.plane.restart_api_server().await;
            }
        }
    }
}

/// The text at `path` of a plain HTTP server, such as the controller's metrics.
pub async fn fetch(address: &str, path: &str) -> Result<String> {
    control_plane::get(&control_plane::plain_client(address)?, path).await
}
