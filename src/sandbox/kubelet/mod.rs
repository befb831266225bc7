//! One stand-in kubelet for every node of the cluster, whoever created the node.
//!
//! It watches nodes and pods, and gives each of them a task that lives as long as the object.

mod checkpoints;
mod container;
pub mod logs;
mod node;
mod pod;
mod pretend;
pub mod script;
mod streams;

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::Result;
use axum::routing::{any, get};
use futures::StreamExt;
use http::StatusCode;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::PatchParams;
use kube::{Client, ResourceExt};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio_rustls::rustls::ServerConfig;

use super::changes::{Change, RETRY, changes};
use super::exec::Runner;
use crate::server::https;
use script::Script;

/// What the tasks share.
struct Kubelet {
    client: Client,
    port: u16,
    script: Script,
    /// Present under `--exec`.
    runner: Option<Runner>,
    logs: logs::Store,
    checkpoints: checkpoints::Checkpoints,
}

/// Dropping it stops the kubelet and every pod.
pub struct Running {
    _tasks: JoinSet<()>,
}

pub async fn start(
    client: Client,
    tls: ServerConfig,
    script: Script,
    runner: Option<Runner>,
) -> Result<Running> {
    let listener = tokio::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let port = listener.local_addr()?.port();
    let kubelet = Arc::new(Kubelet {
        client,
        port,
        script,
        runner,
        logs: Default::default(),
        checkpoints: Default::default(),
    });
    let mut tasks = JoinSet::new();
    let routes = axum::Router::new()
        .route("/containerLogs/{namespace}/{pod}/{container}", get(logs::container_logs))
        .route("/exec/{namespace}/{pod}/{container}", any(streams::exec))
        .route("/portForward/{namespace}/{pod}", any(streams::port_forward))
        .fallback((
            StatusCode::NOT_IMPLEMENTED,
            "the sandbox's nodes serve logs, exec and port-forward, and nothing else",
        ));
    let server = https::serve(listener, tls, routes.with_state(kubelet.logs.clone()));
    tasks.spawn(async { drop(server.await) });
    tasks.spawn(super::claims::provision(kubelet.client.clone()));
    tasks.spawn(super::autoscaler::run(kubelet.client.clone()));
    tasks.spawn(dispatch(kubelet));
    Ok(Running { _tasks: tasks })
}

async fn dispatch(kubelet: Arc<Kubelet>) {
    let mut node_changes = std::pin::pin!(changes::<Node>(&kubelet.client, ""));
    let mut pod_changes = std::pin::pin!(changes::<Pod>(&kubelet.client, "spec.nodeName!="));
    let mut nodes = HashMap::new();
    let mut pods = HashMap::new();
    let mut tasks = JoinSet::new();
    loop {
        tokio::select! {
            Some(change) = node_changes.next() => {
                let (name, node) = match change {
                    Change::Seen(node) => (node.name_any(), Some(node)),
                    Change::Gone { name, .. } => (name, None),
                };
                node_channel(&mut nodes, name, &kubelet, &mut tasks).send_replace(node);
            }
            Some(change) = pod_changes.next() => match change {
                Change::Gone { uid, .. } => drop(pods.remove(&uid)),
                Change::Seen(pod) => {
                    let updates = pods.entry(pod.uid().unwrap_or_default()).or_insert_with(|| {
                        let name = pod.spec.as_ref().and_then(|spec| spec.node_name.clone()).unwrap_or_default();
                        let node = node_channel(&mut nodes, name, &kubelet, &mut tasks).subscribe();
                        let (sender, updates) = mpsc::unbounded_channel();
                        tasks.spawn(pod::tend(kubelet.clone(), pod.clone(), updates, node));
                        sender
                    });
                    // Its task ends early only once the pod is deleted.
                    let _ = updates.send(pod);
                }
            },
            Some(_) = tasks.join_next() => {}
        }
    }
}

type NodeChannel = watch::Sender<Option<Arc<Node>>>;

fn node_channel<'a>(
    nodes: &'a mut HashMap<String, NodeChannel>,
    name: String,
    kubelet: &Arc<Kubelet>,
    tasks: &mut JoinSet<()>,
) -> &'a NodeChannel {
    nodes.entry(name).or_insert_with(|| {
        let (sender, updates) = watch::channel(None);
        tasks.spawn(node::tend(kubelet.clone(), updates));
        sender
    })
}

fn patch_params() -> PatchParams {
    PatchParams { field_manager: Some(super::FIELD_MANAGER.into()), ..Default::default() }
}

fn timestamp() -> String {
    format!("{:.0}", k8s_openapi::jiff::Timestamp::now())
}
