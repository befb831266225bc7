//! muster as manifests/ installs it. The tests start the replicas themselves, outside any pod, with
//! only the service account's token, and stand in for kube-proxy at the webhook Service's address.

use std::sync::{Arc, Mutex};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::api::RUNTIME;
use super::cluster::lock;
use super::*;

pub const MUSTER_NAMESPACE: &str = "muster-system";
const ACCOUNT: &str = "system:serviceaccount:muster-system:muster";

/// The documents of a YAML stream.
#[track_caller]
pub fn documents(yaml: &str) -> Vec<Value> {
    let all: Vec<Value> = serde_saphyr::from_multiple(yaml).unwrap();
    all.into_iter().filter(|document| !document.is_null()).collect()
}

impl Cluster {
    /// The objects of a folder under manifests/.
    #[track_caller]
    pub fn kustomize(&self, folder: &str) -> Vec<Value> {
        documents(&self.kubectl(&["kustomize", repository("manifests").join(folder).to_str().unwrap()]).ok())
    }

    /// Creates the base, once. What makes pods is left out, or they would take room on the test's nodes.
    #[track_caller]
    pub fn install(&self) {
        if !self.exists("Namespace", MUSTER_NAMESPACE) {
            let objects =
                self.kustomize("base").into_iter().filter(|object| object["spec"]["replicas"].is_null());
            objects.for_each(|object| _ = self.create(object));
        }
    }

    /// A replica, not yet started, of the muster that is installed in `namespace`.
    #[track_caller]
    pub fn new_replica(&self, namespace: &str, flags: &[&str]) -> Arc<Controller> {
        self.aggregates("muster-controller", &["nodes", "podgroups"]);
        let mut proxy = lock(&self.proxy);
        if proxy.is_none() {
            let service = self.in_namespace(namespace).get("Service", "muster-webhook");
            // The API server asks only whether the Service has an endpoint, and then calls the Service.
            let endpoints = json!({
                "addressType": "IPv4",
                "endpoints": [{"addresses": ["192.0.2.1"], "conditions": {"ready": true}}],
                "ports": [{"name": "webhook", "port": 9443}],
            });
            let slice = object("EndpointSlice", service.name(), Value::Null).with(endpoints.clone());
            self.in_namespace(namespace).create(slice.label("kubernetes.io/service-name", service.name()));
            // Kubernetes 1.30 asks the older kind.
            let subset = json!({"addresses": [{"ip": endpoints.text("/endpoints/0/addresses/0")}], "ports": endpoints["ports"]});
            self.in_namespace(namespace)
                .create(object("Endpoints", service.name(), Value::Null).with(json!({"subsets": [subset]})));
            *proxy = Some(Proxy::start(&service, self.controllers.clone()));
        }
        self.new_controller(self.kubeconfig_of(namespace, "muster").as_ref(), flags)
    }

    /// Waits until the API server gets an answer from both of muster's webhook configurations.
    #[track_caller]
    pub fn webhooks_answer(&self) {
        let api = self.in_namespace("default");
        let probes = [
            object("AppWrapper", "probe", json!({"components": []})),
            object("LocalQueue", "probe", json!({"clusterQueue": "probe"})),
        ];
        for probe in probes {
            let path = api.path(probe.text("/kind"), "") + "?dryRun=All";
            until("the webhooks answer", || api.send("POST", &path, &probe).code < 500);
        }
    }

    /// Lets the installed muster create one more kind, in the way that docs/install.md gives.
    #[track_caller]
    pub fn let_muster_wrap(&self, group: &str, plural: &str) {
        let verbs = ["get", "list", "watch", "create", "delete"];
        let rules = json!({"rules": [{"apiGroups": [group], "resources": [plural], "verbs": verbs}]});
        let role = object("ClusterRole", &format!("muster-wrap-{group}-{plural}"), Value::Null).with(rules);
        let rule =
            self.create(role.label("muster.dev/aggregate-to-controller", "true"))["rules"][0].to_string();
        self.aggregates("muster-controller", &[&rule]);
    }

    /// A kubeconfig for a new service account that holds one ClusterRole in one namespace.
    #[track_caller]
    pub fn holder_of(&self, role: &str, namespace: &str) -> String {
        self.aggregates(role, &["appwrappers", "localqueues"]);
        let api = self.in_namespace(namespace);
        api.create(object("RoleBinding", role, Value::Null).with(json!({
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": role},
            "subjects": [{"kind": "ServiceAccount", "name": format!("{role}-holder"), "namespace": namespace}],
        })));
        let holder = api.as_user(&format!("system:serviceaccount:{namespace}:{role}-holder"));
        until("the role is in force", || holder.send("GET", &api.path("Workload", ""), &Value::Null).is_ok());
        self.kubeconfig_of(namespace, &format!("{role}-holder"))
    }

    /// The installed muster's writes that RBAC refused, among those whose address has `word`.
    pub fn forbidden_writes(&self, word: &str) -> Vec<String> {
        let log = std::fs::read_to_string(self.folder.join("logs/audit.log")).unwrap_or_default();
        let forbidden = log.lines().filter(|line| line.contains(r#"/decision":"forbid""#));
        let events = forbidden.flat_map(serde_json::from_str::<Value>);
        events
            .filter(|event| event["user"]["username"] == ACCOUNT && event.text("/requestURI").contains(word))
            .map(|event| format!("{} {}", event.text("/verb"), event.text("/requestURI")))
            .collect()
    }

    #[track_caller]
    fn aggregates(&self, role: &str, words: &[&str]) {
        until(&format!("the role {role} covers {words:?}"), || {
            let rules = self.get("ClusterRole", role)["rules"].to_string();
            words.iter().all(|word| rules.contains(word))
        });
    }
}

/// Passes each connection to a Service on to a ready controller. The sandbox's Services are on loopback.
pub(super) struct Proxy(tokio::task::AbortHandle);

impl Proxy {
    fn start(service: &Value, controllers: Arc<Mutex<Vec<Arc<Controller>>>>) -> Self {
        let address = format!("{}:{}", service.text("/spec/clusterIP"), service.number("/spec/ports/0/port"));
        let listener = RUNTIME.block_on(TcpListener::bind(address)).unwrap();
        let accept = async move {
            while let Ok((client, _)) = listener.accept().await {
                let ports = lock(&controllers).iter().map(|it| (it.health_port, it.webhook_port)).collect();
                tokio::spawn(forward(client, ports));
            }
        };
        Self(RUNTIME.spawn(accept).abort_handle())
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.0.abort();
    }
}

async fn forward(mut client: TcpStream, ports: Vec<(u16, u16)>) -> Option<()> {
    let if_ready = async |(health, webhook): (u16, u16)| {
        let (mut probe, mut answer) = (TcpStream::connect(("127.0.0.1", health)).await?, String::new());
        probe.write_all(b"GET /readyz?exclude=scheduling HTTP/1.0\r\n\r\n").await?;
        probe.read_to_string(&mut answer).await?;
        anyhow::ensure!(answer.contains(" 200 "), "not ready");
        Ok(webhook)
    };
    let probes: Vec<_> = ports.into_iter().map(|ports| Box::pin(if_ready(ports))).collect();
    let (port, _) = futures::future::select_ok(Some(probes).filter(|all| !all.is_empty())?).await.ok()?;
    let mut server = TcpStream::connect(("127.0.0.1", port)).await.ok()?;
    client.set_nodelay(true).and(server.set_nodelay(true)).ok()?;
    tokio::io::copy_bidirectional(&mut client, &mut server).await.ok().map(drop)
}
