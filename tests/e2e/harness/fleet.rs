//! A manager and two workers. Their tests share three control planes, and take turns.

use std::sync::{Arc, Mutex, MutexGuard, Weak};

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use super::api::RUNTIME;
use super::cluster::lock;
use super::*;

static PLANES: Mutex<Weak<[Arc<Cluster>; 3]>> = Mutex::new(Weak::new());
static TURN: Mutex<()> = Mutex::new(());

/// The manager has no nodes. Each cluster has a team of the same name.
pub struct Fleet {
    pub manager: World,
    pub team: Team,
    pub east: Worker,
    pub west: Worker,
    _turn: MutexGuard<'static, ()>,
    _planes: Arc<[Arc<Cluster>; 3]>,
}

/// The manager reaches it through a relay, with only the shipped role in the team's namespace.
pub struct Worker {
    pub world: World,
    pub team: Team,
    /// Of its MultiKueueCluster and its Secret.
    pub name: String,
    address: String,
    is_linked: watch::Sender<bool>,
    relay: tokio::task::AbortHandle,
}

impl Fleet {
    /// Each worker has a quota of `gpus`, within which it preempts, and the manager one of 100.
    pub fn new(gpus: u32) -> Self {
        let planes = {
            let mut shared = lock(&PLANES);
            let planes = shared.upgrade().unwrap_or_else(|| {
                Arc::new([("manager", Some(Permit::wait())), ("east", None), ("west", None)].map(
                    |(name, permit)| {
                        let cluster = Cluster::start(name, permit, |_| {});
                        cluster.add_controller(&[]);
                        Arc::new(cluster)
                    },
                ))
            });
            *shared = Arc::downgrade(&planes);
            planes
        };
        let (turn, manager) = (lock(&TURN), World::beside(&planes[0]));
        if !manager.controller().is_ready() {
            manager.controller().start();
        }
        let [east, west] =
            [("east", 1), ("west", 2)].map(|(name, at)| Worker::new(manager.twin(&planes[at]), name, gpus));
        for worker in [&east, &west] {
            let secret = object("Secret", &worker.name, Value::Null);
            manager
                .in_namespace(MUSTER_NAMESPACE)
                .create(secret.with(json!({"stringData": {"kubeconfig": worker.kubeconfig()}})));
            let source = json!({"clusterSource": {"kubeConfig": {"location": worker.name}}});
            manager.create(object("MultiKueueCluster", &worker.name, source));
        }
        let parameters =
            json!({"apiGroup": "kueue.x-k8s.io", "kind": "MultiKueueConfig", "name": manager.name});
        let check = json!({"controllerName": "kueue.x-k8s.io/multikueue", "parameters": parameters});
        manager.create(object(
            "MultiKueueConfig",
            &manager.name,
            json!({"clusters": [east.name, west.name]}),
        ));
        manager.create(object("AdmissionCheck", &manager.name, check));
        let checks = json!({"admissionChecksStrategy": {"admissionChecks": [{"name": manager.name}]}});
        let team = manager.team_with("a", 100, |queue| queue.with(json!({"spec": checks})));
        [&east, &west]
            .into_iter()
            .for_each(|worker| _ = team.gains("MultiKueueCluster", &worker.name, "Active"));
        Self { manager, team, east, west, _turn: turn, _planes: planes }
    }

    /// A command in the team's namespace of the manager.
    #[track_caller]
    pub fn muster(&self, words: &[&str]) -> Output {
        self.manager.muster(&[words, &["-n", &self.team.name]].concat())
    }

    /// Waits until a job's Workload waits for this cause, and returns the message.
    #[track_caller]
    pub fn waits_for(&self, job: &str, cause: &str) -> String {
        until(&format!("{job} waits for {cause}"), || {
            let workload = self.team.workload(job);
            (workload.holds(WAITING) && workload.reason(WAITING) == cause)
                .then(|| workload.message(WAITING).into())
        })
    }
}

impl Drop for Fleet {
    fn drop(&mut self) {
        for worker in [&self.east, &self.west] {
            worker.relay.abort();
            if !std::thread::panicking() {
                self.manager.delete("MultiKueueCluster", &worker.name);
            }
        }
    }
}

impl Worker {
    fn new(world: World, name: &str, gpus: u32) -> Self {
        let config: Value =
            std::fs::read_to_string(world.folder.join("kubeconfig")).unwrap().parse().unwrap();
        let server = config.text("/clusters/0/cluster/server").trim_start_matches("https://").to_owned();
        let (listener, is_linked) =
            (RUNTIME.block_on(TcpListener::bind("127.0.0.1:0")).unwrap(), watch::Sender::new(true));
        let address = format!("https://{}", listener.local_addr().unwrap());
        let relay = RUNTIME.spawn(relay(listener, server, is_linked.clone())).abort_handle();
        Self {
            team: world.team_with("a", gpus, preempting),
            name: world.named(name),
            world,
            address,
            is_linked,
            relay,
        }
    }

    /// With a new token each time.
    #[track_caller]
    pub fn kubeconfig(&self) -> String {
        let account = ["--account", &self.world.name, "--only", &self.team.name, "--server", &self.address];
        self.world.muster(&[&["fleet", "kubeconfig"][..], &account].concat()).ok()
    }

    /// While it is not linked, the manager's connections to it are silent.
    pub fn link(&self, is_linked: bool) {
        self.is_linked.send_replace(is_linked);
    }

    #[track_caller]
    pub fn empties(&self) {
        let kinds = ["AppWrapper", "PyTorchJob", "Job", "Workload", "Pod"];
        until(&format!("{} keeps nothing", self.name), || {
            kinds.iter().all(|kind| self.team.list(kind).is_empty())
        });
    }
}

async fn relay(listener: TcpListener, server: String, is_linked: watch::Sender<bool>) {
    let mut connections = tokio::task::JoinSet::new();
    while let Ok((mut client, _)) = listener.accept().await {
        let (mut is_linked, mut server) = (is_linked.subscribe(), TcpStream::connect(&server).await.unwrap());
        client.set_nodelay(true).and(server.set_nodelay(true)).unwrap();
        connections.spawn(async move {
            if *is_linked.borrow() {
                tokio::select! {
                    _ = tokio::io::copy_bidirectional(&mut client, &mut server) => return,
                    _ = is_linked.changed() => {}
                }
            }
            let _ = is_linked.wait_for(|it| *it).await;
        });
    }
}
