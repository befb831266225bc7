//! What comes between muster and the API server: connections that go silent, and replies that are late or lost.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::{Body, to_bytes};
use axum::extract::Request;
use axum::response::Response;
use futures::{StreamExt, stream};
use kube::config::{KubeConfigOptions, Kubeconfig};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;
use tokio::sync::watch;

use crate::harness::*;

/// A proxy on loopback, with the administrator's kubeconfig. Dropping it ends it.
struct Proxy {
    runtime: Runtime,
    kubeconfig: Value,
}

impl Proxy {
    fn new(w: &World) -> (Self, TcpListener) {
        let runtime = Runtime::new().unwrap();
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let kubeconfig = std::fs::read_to_string(w.folder.join("kubeconfig")).unwrap().parse().unwrap();
        (Self { runtime, kubeconfig }, listener)
    }

    #[track_caller]
    fn start_controller(&self, w: &World, server: String, flags: &[&str]) -> Arc<Controller> {
        let kubeconfig = self.kubeconfig.clone().with_at("/clusters/0/cluster", json!({"server": server}));
        let kubeconfig = w.file("kubeconfig", kubeconfig.to_string());
        let controller = w.new_controller(kubeconfig.as_ref(), &[&["--local"], flags].concat());
        controller.start();
        controller
    }
}

/// A connection carries bytes only until `works` next changes, and only if it was true. None is closed.
async fn balance(listener: TcpListener, server: String, works: watch::Sender<bool>) {
    while let Ok((mut client, _)) = listener.accept().await {
        let (mut works, mut server) = (works.subscribe(), TcpStream::connect(&server).await.unwrap());
        tokio::spawn(async move {
            if *works.borrow() {
                tokio::select! {
                    _ = tokio::io::copy_bidirectional(&mut client, &mut server) => return,
                    _ = works.changed() => {}
                }
            }
            std::future::pending().await
        });
    }
}

#[test]
fn silent_connections_are_reported_and_replaced_and_nothing_is_placed_on_what_was_known_before() {
    let w = World::without_controller();
    let ((proxy, listener), works) = (Proxy::new(&w), watch::Sender::new(true));
    let own = format!("https://{}", listener.local_addr().unwrap());
    let server = proxy.kubeconfig.text("/clusters/0/cluster/server").trim_start_matches("https://");
    proxy.runtime.spawn(balance(listener, server.to_owned(), works.clone()));
    let controller = proxy.start_controller(&w, own, &["--leader-elect", "--namespace=kube-public"]);
    let [tight, other] = w.nodes([8, 16]);
    let team = w.team("a", 16);
    let running = team.start(job("running", 1, 0));

    // The old connections die, and new ones work. The job names no queue, so its webhook must look one up.
    works.send_replace(true);
    w.patch("Node", &tight, json!({"spec": {"unschedulable": true}}));
    team.create(job("next", 1, 8).with(json!({"metadata": {"labels": null}})));
    let placed = within(45, "it is placed", || team.workload("next")["status"].get("admission").cloned());
    assert!(!placed.to_string().contains(&tight), "{placed}");
    assert_eq!(team.runs("next", 1)[0].node(), other);
    assert!(controller.metric("muster_halts_total", &[("cause", "blind")]) >= Some(1.0));
    assert_contains(controller.log(), &["went silent"]);

    // New ones are silent too.
    works.send_replace(false);
    within(45, "it says that it is blind", || {
        controller.metric("muster_halted", &[("cause", "blind")]) == Some(1.0)
    });
    assert!(!controller.is_ready() && controller.metric("muster_scheduling", &[]) == Some(0.0));
    works.send_replace(true);
    team.start(job("last", 1, 8));
    assert!(controller.is_ready());
    assert_eq!(team.running("running")[0].uid(), running[0].uid());
}

/// Passes muster's requests on, and meddles with some.
struct Meddler {
    pod_delay: Mutex<Duration>,
    /// While this is true, admissions get no reply and the watch of Workloads delivers nothing.
    loses_admissions: watch::Sender<bool>,
    lost: AtomicU32,
    client: kube::Client,
}

impl Meddler {
    fn start(w: &World) -> (Arc<Self>, Proxy) {
        let (proxy, listener) = Proxy::new(w);
        let client = proxy.runtime.block_on(async {
            let kubeconfig = Kubeconfig::read_from(w.folder.join("kubeconfig")).unwrap();
            let config =
                kube::Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await;
            let mut config = config.unwrap();
            config.proxy_url = None;
            config.try_into().unwrap()
        });
        let loses_admissions = watch::Sender::new(false);
        let meddler =
            Arc::new(Self { pod_delay: Mutex::default(), loses_admissions, lost: 0.into(), client });
        let (own, shared) = (format!("http://{}", listener.local_addr().unwrap()), meddler.clone());
        let router = axum::Router::new().fallback(move |request| shared.clone().pass(request));
        proxy.runtime.spawn(axum::serve(listener, router).into_future());
        proxy.start_controller(w, own, &[]);
        (meddler, proxy)
    }

    async fn pass(self: Arc<Self>, request: Request) -> Response {
        let (mut head, body) = request.into_parts();
        let (path, body) = (head.uri.to_string(), to_bytes(body, usize::MAX).await.unwrap());
        let is_admission =
            head.method == "PUT" && String::from_utf8_lossy(&body).contains("podSetAssignments");
        if head.method == "POST" && path.contains("/pods?") {
            let delay = *self.pod_delay.lock().unwrap();
            tokio::time::sleep(delay).await;
        }
        head.headers.remove("host");
        let broken = || Response::new(Body::from_stream(stream::iter([Err::<Vec<u8>, _>("reset")])));
        let Ok(reply) = self.client.send(Request::from_parts(head, body.into())).await else {
            return broken();
        };
        let reply = reply.map(Body::new);
        if is_admission && *self.loses_admissions.borrow() {
            self.lost.fetch_add(1, Ordering::Relaxed);
            return broken();
        }
        if !path.contains("/workloads?") {
            return reply;
        }
        let held = move |chunk| {
            let mut loses = self.loses_admissions.subscribe();
            async move { (loses.wait_for(|loses| !loses).await.is_ok(), chunk).1 }
        };
        reply.map(|body| Body::from_stream(body.into_data_stream().then(held)))
    }
}

#[test]
fn an_admission_whose_reply_is_lost_keeps_its_room_and_starts_once() {
    let w = World::without_controller();
    let (meddler, _proxy) = Meddler::start(&w);
    w.nodes([8, 8]);
    let team = w.team_with("a", 8, |queue| queue.with(json!({"spec": {"stopPolicy": "Hold"}})));
    for name in ["first", "second"] {
        team.submit(job(name, 1, 8));
        team.gains("AppWrapper", name, WAITING);
    }
    meddler.loses_admissions.send_replace(true);
    w.patch("ClusterQueue", &team.name, json!({"spec": {"stopPolicy": "None"}}));
    until("the admission is stored and has been sent again", || meddler.lost.load(Ordering::Relaxed) >= 2);
    let admitted = || ["first", "second"].map(|name| team.workload(name).holds("QuotaReserved"));
    keeps("its quota is given to no other", || admitted() == [true, false] && team.list("Pod").is_empty());

    meddler.loses_admissions.send_replace(false);
    team.runs("first", 1);
    assert_eq!((admitted(), team.wrapper("first").number("/status/attempt")), ([true, false], 1));
    team.finish("first");
    team.runs("second", 1);
    assert_eq!(team.peak_gpus(), 8);
}

#[test]
fn pods_are_made_although_each_takes_seconds_to_admit() {
    let w = World::without_controller();
    let (meddler, _proxy) = Meddler::start(&w);
    w.nodes([8]);
    *meddler.pod_delay.lock().unwrap() = Duration::from_secs(5);
    w.team("a", 8).start(job("job", 2, 4));
    assert_eq!(w.controller().metric("muster_api_writes_total", &[("outcome", "unknown")]), None);
}
