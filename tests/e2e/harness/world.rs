//! One test's share of a cluster: its own nodes, flavor and teams.
//!
//! Every name starts with the world's, and pods in its namespaces can run only on its nodes. So
//! tests that share a cluster do not meet.

use std::ops::Deref;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, LazyLock, Mutex};

use super::cluster::lock;
use super::*;

pub struct World {
    pub cluster: Arc<Cluster>,
    /// Also the name of its usual flavor, and the `pool` label of its usual nodes.
    pub name: String,
    nodes: Mutex<Vec<String>>,
    namespaces: Mutex<Vec<String>>,
}

impl Deref for World {
    type Target = Cluster;
    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

impl World {
    /// In the shared cluster, whose controller has default settings and must not be stopped.
    pub fn new() -> Self {
        static SHARED: LazyLock<Arc<Cluster>> = LazyLock::new(|| {
            let cluster = Cluster::start("shared", None, |_| {});
            cluster.add_controller(&[]);
            cluster.into()
        });
        Self::beside(&SHARED)
    }

    /// In a cluster of its own, whose controller has these flags.
    pub fn private(flags: &[&str]) -> Self {
        let world = Self::without_controller();
        world.add_controller(flags);
        world
    }

    /// In a cluster of its own, whose controller has this configuration file.
    pub fn configured(yaml: &str) -> Self {
        let world = Self::without_controller();
        world.add_controller(&["--config", &world.file("config.yaml", yaml)]);
        world
    }

    /// In a cluster of its own where containers that have a command really run, with `bin` on their `PATH`.
    pub fn exec(bin: &Path) -> Self {
        let world = Self::custom(|sandbox| _ = sandbox.arg("--exec").env("PATH", tools::path_with(bin)));
        world.add_controller(&[]);
        world
    }

    /// In a cluster of its own that has no controller and no CRDs.
    pub fn without_controller() -> Self {
        Self::custom(|_| {})
    }

    /// The same, with changes to the `muster sandbox` command.
    pub fn custom(adjust: impl FnOnce(&mut Command)) -> Self {
        Self::beside(&Cluster::start("private", Some(Permit::wait()), adjust).into())
    }

    /// One more world in `cluster`.
    pub fn beside(cluster: &Arc<Cluster>) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(1);
        let name = format!("w{:03}", COUNT.fetch_add(1, Ordering::Relaxed));
        Self { cluster: cluster.clone(), name, nodes: Mutex::default(), namespaces: Mutex::default() }
    }

    /// A world of the same name in another cluster.
    pub fn twin(&self, cluster: &Arc<Cluster>) -> Self {
        Self {
            cluster: cluster.clone(),
            name: self.name.clone(),
            nodes: Mutex::default(),
            namespaces: Mutex::default(),
        }
    }

    /// A name for a cluster-wide object that no other test uses.
    pub fn named(&self, suffix: &str) -> String {
        format!("{}-{suffix}", self.name)
    }

    /// Adds a node for each count of GPUs, with 64 CPUs and 512 GiB, and returns their names.
    #[track_caller]
    pub fn nodes<const N: usize>(&self, gpus: [u32; N]) -> [String; N] {
        gpus.map(|gpus| self.node_with(gpus, json!({})))
    }

    /// Adds a node, changed by a merge patch.
    #[track_caller]
    pub fn node_with(&self, gpus: u32, patch: Value) -> String {
        let mut nodes = lock(&self.nodes);
        let name = self.named(&format!("node-{}", nodes.len() + 1));
        let room = json!({"cpu": "64", "memory": "512Gi", "pods": "110", GPU: gpus.to_string()});
        let ready = json!([{"type": "Ready", "status": "True"}]);
        let node = object("Node", &name, json!({}))
            .label("kubernetes.io/hostname", &name)
            .label("world", &self.name)
            .label("pool", &self.name)
            .with(json!({"status": {"capacity": room, "allocatable": room, "conditions": ready}}));
        self.create(node.with(patch));
        nodes.push(name.clone());
        name
    }

    /// Sets an annotation of the sandbox on a node, or with `None` removes it.
    #[track_caller]
    pub fn set_node(&self, node: &str, setting: &str, value: Option<&str>) {
        self.patch(
            "Node",
            node,
            json!({"metadata": {"annotations": {format!("sandbox.muster.dev/{setting}"): value}}}),
        );
    }

    /// Cuts a node's power: it turns NotReady, and its pods die unreported.
    #[track_caller]
    pub fn lose_node(&self, node: &str) {
        self.set_node(node, "state", Some("off"));
    }

    /// Cuts a node's network: it turns NotReady, and its pods run on.
    #[track_caller]
    pub fn isolate_node(&self, node: &str) {
        self.set_node(node, "state", Some("unreachable"));
    }

    #[track_caller]
    pub fn revive_node(&self, node: &str) {
        self.set_node(node, "state", None);
    }

    /// While `held`, deleted pods on this world's nodes stay Terminating.
    #[track_caller]
    pub fn hold_terminating(&self, held: bool) {
        lock(&self.nodes)
            .iter()
            .for_each(|node| self.set_node(node, "stop-delay", held.then_some("forever")));
    }

    /// While `held`, new pods on this world's nodes stay Pending.
    #[track_caller]
    pub fn hold_pending(&self, held: bool) {
        lock(&self.nodes)
            .iter()
            .for_each(|node| self.set_node(node, "start-delay", held.then_some("forever")));
    }

    #[track_caller]
    pub fn cordon(&self, node: &str) {
        self.patch("Node", node, json!({"spec": {"unschedulable": true}}));
    }

    /// Serves a kind that has no controller here.
    pub fn define(&self, group: &str, version: &str, kind: &str) {
        let plural = format!("{}s", kind.to_lowercase());
        let schema =
            json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        let versions = json!([{"name": version, "served": true, "storage": true, "schema": schema}]);
        let spec = json!({"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}, "versions": versions});
        let definition = self.create(object("CustomResourceDefinition", &format!("{plural}.{group}"), spec));
        until("it is served", || {
            self.get("CustomResourceDefinition", definition.name()).holds("Established")
        });
    }

    /// A ResourceFlavor, not yet created, for the nodes whose label `pool` is `name`.
    pub fn flavor(&self, name: &str) -> Value {
        object("ResourceFlavor", name, json!({"nodeLabels": {"pool": name}}))
    }

    /// A ClusterQueue, not yet created, with this many GPUs and ample CPU and memory in each flavor.
    pub fn cluster_queue(&self, team: &str, gpus: &[(&str, u32)]) -> Value {
        let quota = |name, amount: String| json!({"name": name, "nominalQuota": amount});
        let flavors = gpus.iter().map(|(flavor, gpus)| {
            let resources =
                [quota(GPU, gpus.to_string()), quota("cpu", "1000".into()), quota("memory", "8Ti".into())];
            json!({"name": flavor, "resources": resources})
        });
        let group =
            json!({"coveredResources": [GPU, "cpu", "memory"], "flavors": flavors.collect::<Value>()});
        object("ClusterQueue", &self.named(team), json!({"namespaceSelector": {}, "resourceGroups": [group]}))
    }

    /// A team with a quota of `gpus` in the world's usual flavor.
    #[track_caller]
    pub fn team(&self, name: &str, gpus: u32) -> Team {
        self.team_with(name, gpus, |queue| queue)
    }

    /// The same, with changes to its ClusterQueue. [`GPU_QUOTA`] points at its limits.
    #[track_caller]
    pub fn team_with(&self, name: &str, gpus: u32, change: impl FnOnce(Value) -> Value) -> Team {
        if !self.exists("ResourceFlavor", &self.name) {
            self.create(self.flavor(&self.name));
        }
        self.team_of(change(self.cluster_queue(name, &[(&self.name, gpus)])))
    }

    /// Creates `cluster_queue`, a namespace of the same name, and a `default-queue` between them.
    #[track_caller]
    pub fn team_of(&self, cluster_queue: Value) -> Team {
        let team = self.namespace(cluster_queue.name().trim_start_matches(&self.named("")));
        team.create(object(
            "LocalQueue",
            "default-queue",
            json!({"clusterQueue": self.create(cluster_queue).name()}),
        ));
        team
    }

    /// A team with no queue.
    #[track_caller]
    pub fn namespace(&self, name: &str) -> Team {
        let name = self.named(name);
        let confine = format!("world={}", self.name);
        self.create(
            object("Namespace", &name, json!({}))
                .annotate("scheduler.alpha.kubernetes.io/node-selector", &confine),
        );
        lock(&self.namespaces).push(name.clone());
        Team::new(&self.cluster, name)
    }

    /// The most GPUs that the pods of all its teams ever held at once.
    pub fn peak_gpus(&self) -> i64 {
        self.history.peak_gpus(|pod| pod.namespace.starts_with(&self.name))
    }

    fn describe(&self, namespace: &str) {
        let api = self.in_namespace(namespace);
        for kind in ["AppWrapper", "PyTorchJob", "Job", "Workload", "Pod"] {
            for object in api.get(kind, "").items("/items").iter().take(20) {
                let deleted = if object.is_deleted() { " (deleted)" } else { "" };
                println!(
                    "{kind} {namespace}/{}{deleted} {} {}",
                    object.name(),
                    object.phase(),
                    object.node()
                );
                for condition in object
                    .items("/status/conditions")
                    .iter()
                    .filter(|c| kind != "Pod" || c["status"] != "True")
                {
                    let [kind, status, reason, message] =
                        ["/type", "/status", "/reason", "/message"].map(|f| condition.text(f));
                    println!("    {kind}={status} {reason} {message}");
                }
                let containers =
                    object.items("/status/containerStatuses").iter().filter(|c| c["ready"] != true);
                containers.for_each(|container| println!("    {}", container["state"]));
                object.items("/status/attempts").iter().for_each(|attempt| println!("    {attempt}"));
            }
        }
    }
}

/// Where the GPU quota of a team's ClusterQueue is, for [`Object::with_at`].
pub const GPU_QUOTA: &str = "/spec/resourceGroups/0/flavors/0/resources/0";

/// Fails a test in which muster lacked a right. After a failure, shows the state of the world and what the controllers logged about it.
impl Drop for World {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            let forbidden = self.forbidden_writes(&self.name);
            assert!(forbidden.is_empty(), "manifests/roles lacks rights that muster needs: {forbidden:#?}");
            return;
        }
        println!("--- world {}; logs are in {}", self.name, self.folder.join("logs").display());
        for controller in self.controllers() {
            let log = controller.log();
            let matters =
                |line: &&str| [&self.name, "ERROR", "panicked"].iter().any(|word| line.contains(word));
            let lines: Vec<_> = log.lines().filter(matters).collect();
            println!(
                "--- controller (exit: {:?})\n{}",
                controller.exit_status(),
                lines[lines.len().saturating_sub(40)..].join("\n")
            );
        }
        // On another thread, because a second panic on this one would abort every test.
        std::thread::scope(|scope| {
            let _ = scope
                .spawn(|| lock(&self.namespaces).iter().for_each(|namespace| self.describe(namespace)))
                .join();
        });
    }
}
