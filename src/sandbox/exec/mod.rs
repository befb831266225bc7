//! Runs containers as local processes, under `--exec`.
//!
//! Each job has a network namespace, and each container its own process tree, host name and view of
//! the machine's files. That keeps jobs from mixing. It is no security boundary: a pod has the
//! rights of the user who started the sandbox.

mod environment;
pub mod init;
pub mod network;
mod root;
pub mod session;
mod volumes;

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::{Arc, Weak};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{Container, Pod};
use kube::{Client, ResourceExt};
use rustix::process::Signal;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::unix::pipe;
use tokio::process::Child;
use tokio::sync::{Mutex, mpsc};

use super::folder::Folder;
use super::kubelet::logs::Log;
use crate::api::names;
use init::{Launch, Message};
use network::Network;
use session::Entrance;

/// A longer line is split.
const LONGEST_LINE: u64 = 16 * 1024;

pub struct Runner {
    muster: PathBuf,
    state: PathBuf,
    claims: PathBuf,
    /// By namespace and job. A network lasts while a pod is in it.
    networks: Mutex<HashMap<(String, String), Weak<Network>>>,
}

/// What the containers of one pod share.
pub struct PodSpace {
    pub address: Ipv4Addr,
    hostname: String,
    network: Arc<Network>,
    folder: tempfile::TempDir,
    volumes: HashMap<String, volumes::Volume>,
}

impl PodSpace {
    /// Brings the pod's downward API files up to date.
    pub fn refresh(&self, client: &Client, pod: &Pod) -> Result<()> {
        volumes::refresh(&environment::Facts::new(client, pod, self.address), &self.volumes)
    }
}

/// A running container. Dropping it kills all its processes.
pub struct Process(mpsc::UnboundedSender<Message>, Entrance);

impl Process {
    pub fn entrance(&self) -> Entrance {
        self.1.clone()
    }

    pub fn terminate(&self) {
        let _ = self.0.send(Message::Terminate);
    }

    pub fn signal_all(&self, signal: Signal) {
        let _ = self.0.send(Message::SignalAll(signal.as_raw()));
    }
}

/// Without its image, a container that names no command can only be simulated. So is the one that
/// waits for the master's name, since that name is there before any pod starts.
pub fn can_run(container: &Container) -> bool {
    container.name != names::INIT_CONTAINER && environment::words(container).next().is_some()
}

impl Runner {
    /// Fails if this machine does not let the user make namespaces.
    pub async fn new(muster: &Path, folder: &Folder) -> Result<Self> {
        let (state, claims) = (folder.join("state"), folder.join("claims"));
        Network::start(muster, &state).await.context(
            "--exec needs util-linux, and user namespaces that `unshare --map-root-user --net` may create",
        )?;
        Ok(Self { muster: muster.to_owned(), state, claims, networks: Default::default() })
    }

    pub async fn prepare(&self, client: &Client, pod: &Pod) -> Result<PodSpace> {
        let (namespace, name) = (pod.namespace().unwrap_or_default(), pod.name_any());
        let spec = pod.spec.as_ref().context("the pod has no spec")?;
        let network = self.network_of(pod).await?;
        let hostname = spec.hostname.clone().unwrap_or_else(|| name.chars().take(63).collect());
        let alias = spec.subdomain.as_ref().map(|subdomain| format!("{hostname}.{subdomain}"));
        let address = network.register(&namespace, &hostname, alias.as_deref())?;
        let variables = spec.containers.iter().flat_map(|container| &container.env).flatten();
        for master in variables.filter(|variable| variable.name == "MASTER_ADDR").flat_map(|v| &v.value) {
            network.expect(&namespace, master)?;
        }
        let folder = tempfile::Builder::new().prefix("pod-").tempdir_in(&self.state)?;
        let facts = environment::Facts::new(client, pod, address);
        let volumes = volumes::prepare(&facts, folder.path(), &self.claims.join(namespace)).await?;
        Ok(PodSpace { address, hostname, network, folder, volumes })
    }

    async fn network_of(&self, pod: &Pod) -> Result<Arc<Network>> {
        let owner = pod.owner_references().first().map(|owner| &owner.uid);
        let job = pod.labels().get(names::WRAPPER).or(owner).or(pod.metadata.uid.as_ref());
        let key = (pod.namespace().unwrap_or_default(), job.cloned().unwrap_or_default());
        let mut networks = self.networks.lock().await;
        if let Some(network) = networks.get(&key).and_then(Weak::upgrade) {
            return Ok(network);
        }
        networks.retain(|_, network| network.strong_count() > 0);
        let network = Arc::new(Network::start(&self.muster, &self.state).await?);
        networks.insert(key, Arc::downgrade(&network));
        Ok(network)
    }

    pub async fn start(
        &self,
        client: &Client,
        pod: &Pod,
        container: &Container,
        space: &PodSpace,
        log: Log,
        on_exit: impl FnOnce(u8) + Send + 'static,
    ) -> Result<Process> {
        let variables = environment::Facts::new(client, pod, space.address).variables(container).await?;
        let command =
            environment::words(container).map(|word| environment::expand(word, &variables)).collect();
        let mut mounts = volumes::mounts(container, &space.volumes, &variables)?;
        mounts.push(root::Mount {
            source: space.network.hosts().into(),
            target: "/etc/hosts".into(),
            read_only: true,
        });
        let folder = tempfile::tempdir_in(space.folder.path())?.keep();
        let (hostname, working_dir) = (space.hostname.clone(), container.working_dir.clone());
        let launch = Launch { command, variables, hostname, working_dir, mounts, folder };

        let (writer, output) = pipe::pipe()?;
        let writer = writer.into_blocking_fd()?;
        let child = space
            .network
            .enter()
            .args(["unshare", "--mount", "--uts", "--ipc", "--pid", "--fork", "--kill-child", "--mount-proc"])
            .arg(&self.muster)
            .args(["sandbox-helper", "container"])
            .stdin(Stdio::piped())
            .stdout(writer.try_clone()?)
            .stderr(writer)
            .spawn()
            .context("cannot run nsenter")?;
        let entrance = Entrance {
            parent: child.id().context("nsenter has ended")?,
            root: launch.folder.canonicalize()?,
            working_dir: launch.working_dir.clone(),
            variables: launch.variables.clone(),
            hostname: launch.hostname.clone(),
            network: space.network.clone(),
            address: space.address,
            muster: self.muster.clone(),
        };
        let (sender, messages) = mpsc::unbounded_channel();
        sender.send(Message::Launch(launch))?;
        tokio::spawn(async move { on_exit(attend(child, messages, output, log).await) });
        Ok(Process(sender, entrance))
    }
}

/// Passes messages in and output out, and returns the exit code.
async fn attend(
    mut child: Child,
    mut messages: mpsc::UnboundedReceiver<Message>,
    output: pipe::Receiver,
    log: Log,
) -> u8 {
    if let Some(mut input) = child.stdin.take() {
        tokio::spawn(async move {
            while let Some(message) = messages.recv().await {
                // A container that has ended needs no message.
                let _ = input.write_all(format!("{}\n", serde_json::json!(message)).as_bytes()).await;
            }
        });
    }
    let (mut output, mut line) = (BufReader::new(output), Vec::new());
    while let Ok(1..) = (&mut output).take(LONGEST_LINE).read_until(b'\n', &mut line).await {
        line.pop_if(|last| *last == b'\n');
        log.write(std::mem::take(&mut line));
    }
    let status = child.wait().await.ok();
    init::exit_code(status.and_then(|s| s.code()), status.and_then(|s| s.signal()))
}
