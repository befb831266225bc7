//! The sandbox's processes: etcd, the API server, the scheduler, the controller manager and muster.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use serde_json::json;

use super::daemon::{Daemon, free_ports};
use super::folder::Folder;
use super::identity::Authority;
use super::install::Programs;

/// Long enough for a machine that is busy compiling.
const START_LIMIT: Duration = Duration::from_secs(240);

/// The node lifecycle controller is left out: the stand-in kubelet says when a node is lost.
const CONTROLLERS: &str = "garbagecollector,namespace,job,cronjob,deployment,replicaset,statefulset,daemonset,podgc,\
    serviceaccount,resourcequota,clusterrole-aggregation,disruption,ttl-after-finished,\
    taint-eviction-controller,persistentvolume-binder,pvc-protection,pv-protection,\
    ephemeral-volume-controller,resourceclaim-controller";

pub struct ControlPlane {
    pub client: Client,
    // The daemons stop in this order, before their folder is cleared.
    controller: Option<Daemon>,
    controller_manager: Option<Daemon>,
    scheduler: Option<Daemon>,
    api_server: Daemon,
    etcd: Daemon,
    pub folder: Folder,
    programs: Programs,
    muster: PathBuf,
    has_crds: bool,
}

impl ControlPlane {
    /// Starts all but muster and the controller manager, and waits until pods can be made.
    pub async fn start(
        muster: &Path,
        programs: Programs,
        folder: Folder,
        authority: &Authority,
        options: &super::Options,
    ) -> Result<Self> {
        let [etcd_port, peer_port, port] = free_ports()?;
        let (state, logs) = (folder.join("state"), folder.join("logs"));
        authority.write_server_files(&state)?;
        authority.write_kubeconfig(&folder.join("kubeconfig"), "admin", port)?;
        authority.write_kubeconfig(&folder.join("controller.kubeconfig"), "muster", port)?;
        std::os::unix::fs::symlink(&programs["kubectl"], folder.join("bin/kubectl"))?;
        std::os::unix::fs::symlink(muster, folder.join("bin/muster"))?;

        let mut etcd = Daemon::command(muster, &programs["etcd"]);
        etcd_arguments(etcd.current_dir(&state), etcd_port, peer_port);
        let mut api_server = Daemon::command(muster, &programs["kube-apiserver"]);
        api_server_arguments(api_server.current_dir(&state), etcd_port, port);
        // This etcd cannot serve such watches, and a client that gives no version would get one.
        api_server.arg("--feature-gates=WatchList=false");
        if !options.no_kubelet {
            // The stand-in kubelet speaks WebSockets, so the API server is not to turn them into SPDY.
            api_server.arg("--feature-gates=TranslateStreamCloseWebsocketRequests=false");
        }
        if options.audit {
            fs::write(state.join("audit.json"), audit_policy())?;
            api_server.args(["--audit-policy-file=audit.json", "--audit-log-path=../logs/audit.log"]);
        }
        let kubeconfig = Kubeconfig::read_from(folder.join("kubeconfig"))?;
        let mut config = Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await?;
        config.proxy_url = None;
        let mut plane = Self {
            client: config.try_into()?,
            controller: None,
            controller_manager: None,
            scheduler: None,
            etcd: Daemon::start("etcd", etcd, &logs)?,
            api_server: Daemon::start("kube-apiserver", api_server, &logs)?,
            folder,
            programs,
            muster: muster.to_owned(),
            has_crds: false,
        };
        plane.await_api_server().await?;
        let flags = Vec::from_iter(options.scheduler_flag.iter().map(String::as_str));
        plane.scheduler = Some(plane.start_component("kube-scheduler", &flags)?);
        Ok(plane)
    }

    /// Starts `muster run --local`, waits until it is ready, and returns the address of its metrics.
    pub async fn start_controller(&mut self, arguments: &[String]) -> Result<String> {
        let [metrics, health, webhook] = free_ports()?;
        let mut command = Daemon::command(&self.muster, &self.muster);
        command.env("KUBECONFIG", self.folder.join("controller.kubeconfig")).args(["run", "--local"]);
        for (server, port) in [("metrics", metrics), ("health-probe", health), ("webhook", webhook)] {
            command.arg(format!("--{server}-bind-address=127.0.0.1:{port}"));
        }
        command.args(arguments);
        self.controller = Some(Daemon::start("muster", command, &self.folder.join("logs"))?);
        self.await_answer("muster", &plain_client(&format!("http://127.0.0.1:{health}"))?, "/readyz").await?;
        self.has_crds = true;
        Ok(format!("http://127.0.0.1:{metrics}"))
    }

    /// Restarts the controller manager when someone else's muster has installed the CRDs, because a
    /// running garbage collector takes up to 40 s to see new kinds.
    pub async fn notice_crds(&mut self) -> Result<()> {
        if self.has_crds {
            return Ok(());
        }
        for kind in [
            "kueue.x-k8s.io/v1beta2/workloads",
            "kubeflow.org/v1/pytorchjobs",
            "workload.codeflare.dev/v1beta2/appwrappers",
        ] {
            if get(&self.client, &format!("/apis/{kind}?limit=1")).await.is_err() {
                return Ok(());
            }
        }
        self.has_crds = true;
        self.start_controller_manager()
    }

    pub fn start_controller_manager(&mut self) -> Result<()> {
        self.controller_manager = None;
        let flags = ["--controllers", CONTROLLERS, "--flex-volume-plugin-dir=volume-plugins"];
        self.controller_manager = Some(self.start_component("kube-controller-manager", &flags)?);
        Ok(())
    }

    pub async fn restart_api_server(&mut self) -> Result<()> {
        self.api_server.restart()?;
        self.await_api_server().await
    }

    /// Fails if one of the processes has ended.
    pub fn check(&mut self) -> Result<()> {
        let later = [&mut self.scheduler, &mut self.controller_manager, &mut self.controller];
        [&mut self.etcd, &mut self.api_server]
            .into_iter()
            .chain(later.into_iter().flatten())
            .try_for_each(Daemon::check)
    }

    async fn await_api_server(&mut self) -> Result<()> {
        let client = self.client.clone();
        self.await_answer("the API server", &client, "/readyz").await?;
        self.await_answer("the API server", &client, "/api/v1/namespaces/default").await
    }

    async fn await_answer(&mut self, who: &str, client: &Client, path: &str) -> Result<()> {
        let deadline = Instant::now() + START_LIMIT;
        while get(client, path).await.is_err() {
            self.check()?;
            let logs = self.folder.join("logs");
            ensure!(Instant::now() < deadline, "{who} did not become ready; see {}", logs.display());
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        Ok(())
    }

    fn start_component(&self, name: &'static str, flags: &[&str]) -> Result<Daemon> {
        let mut command = Daemon::command(&self.muster, &self.programs[name]);
        command
            .current_dir(self.folder.join("state"))
            .arg("--kubeconfig")
            .arg(self.folder.join("kubeconfig"));
        command.args(["--leader-elect=false", "--secure-port=0"]).args(flags);
        command.args(["--kube-api-qps=2000", "--kube-api-burst=4000"]);
        Daemon::start(name, command, &self.folder.join("logs"))
    }
}

/// A client for a server that speaks plain HTTP.
pub fn plain_client(address: &str) -> Result<Client> {
    Ok(Config::new(address.parse()?).try_into()?)
}

pub async fn get(client: &Client, path: &str) -> Result<String> {
    let answer = client.request_text(http::Request::get(path).body(Vec::new())?);
    Ok(tokio::time::timeout(Duration::from_secs(5), answer).await??)
}

fn etcd_arguments(etcd: &mut Command, port: u16, peer_port: u16) {
    let (clients, peers) = (format!("https://127.0.0.1:{port}"), format!("https://127.0.0.1:{peer_port}"));
    etcd.args(["--data-dir=etcd", "--unsafe-no-fsync", "--quota-backend-bytes=8000000000"])
        .args(["--listen-client-urls", &clients, "--advertise-client-urls", &clients])
        .args(["--listen-peer-urls", &peers, "--initial-advertise-peer-urls", &peers])
        .arg(format!("--initial-cluster=default={peers}"));
    for side in ["", "peer-"] {
        let flags =
            ["cert-file=server.crt", "key-file=server.key", "trusted-ca-file=ca.crt", "client-cert-auth"];
        etcd.args(flags.map(|flag| format!("--{side}{flag}")));
    }
}

fn api_server_arguments(api_server: &mut Command, etcd_port: u16, port: u16) {
    api_server
        .args([format!("--etcd-servers=https://127.0.0.1:{etcd_port}"), format!("--secure-port={port}")])
        .args(["--etcd-cafile=ca.crt", "--etcd-certfile=server.crt", "--etcd-keyfile=server.key"])
        .args([
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
        ])
        .args(["--tls-cert-file=server.crt", "--tls-private-key-file=server.key", "--client-ca-file=ca.crt"])
        .args(["--kubelet-client-certificate=server.crt", "--kubelet-client-key=server.key"])
        .args(["--kubelet-certificate-authority=ca.crt", "--kubelet-preferred-address-types=InternalIP"])
        .args(["--service-account-key-file=server.crt", "--service-account-signing-key-file=server.key"])
        .args(["--service-account-issuer=https://kubernetes.default.svc", "--authorization-mode=RBAC"])
        .args(["--proxy-client-cert-file=server.crt", "--proxy-client-key-file=server.key"])
        .args(["--requestheader-client-ca-file=ca.crt", "--requestheader-allowed-names=control-plane"])
        .args(["--requestheader-username-headers=X-Remote-User", "--requestheader-group-headers=X-Remote-Group"])
        .arg("--requestheader-extra-headers-prefix=X-Remote-Extra-")
        .arg("--service-cluster-ip-range=127.96.0.0/16")
        .arg("--enable-admission-plugins=ExtendedResourceToleration,PodNodeSelector,OwnerReferencesPermissionEnforcement")
        .arg("--disable-admission-plugins=ServiceAccount,TaintNodesByCondition");
}

/// Records each write by anyone but the administrator and the control plane itself.
fn audit_policy() -> String {
    let policy = json!({
        "apiVersion": "audit.k8s.io/v1",
        "kind": "Policy",
        "omitStages": ["RequestReceived"],
        "rules": [
            {"level": "None", "users": ["admin", "system:apiserver"]},
            {"level": "Metadata", "verbs": ["create", "update", "patch", "delete", "deletecollection"]},
        ],
    });
    policy.to_string()
}
