//! A blocking client for the API server that speaks JSON.
//!
//! A kind is named plainly (`"Workload"`), or with its API version (`"ray.io/v1/RayCluster"`).

use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;

use kube::api::{ApiResource, GroupVersionKind};
use kube::config::{KubeConfigOptions, Kubeconfig};
use serde_json::{Value, json};
use tokio::runtime::{Builder, Runtime};

use super::{Object, until};

pub(super) static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap());

/// Each API version with its kinds. `*` marks those that belong to no namespace; the rest are `v1`.
const KINDS: [(&str, &str); 20] = [
    ("v1", "*Namespace *Node *PersistentVolume"),
    ("workload.codeflare.dev/v1beta2", "AppWrapper"),
    ("kubeflow.org/v1", "PyTorchJob TFJob MPIJob"),
    ("kueue.x-k8s.io/v1beta2", "Workload LocalQueue *ClusterQueue *ResourceFlavor *Cohort *Topology"),
    ("kueue.x-k8s.io/v1beta2", "*WorkloadPriorityClass *AdmissionCheck *ProvisioningRequestConfig"),
    ("kueue.x-k8s.io/v1beta2", "*MultiKueueConfig *MultiKueueCluster"),
    ("batch/v1", "Job CronJob"),
    ("apps/v1", "Deployment StatefulSet ReplicaSet DaemonSet"),
    ("autoscaling/v2", "HorizontalPodAutoscaler"),
    ("discovery.k8s.io/v1", "EndpointSlice"),
    ("apiregistration.k8s.io/v1", "*APIService"),
    ("policy/v1", "PodDisruptionBudget"),
    ("coordination.k8s.io/v1", "Lease"),
    ("scheduling.k8s.io/v1", "*PriorityClass"),
    ("node.k8s.io/v1", "*RuntimeClass"),
    ("storage.k8s.io/v1", "*StorageClass *CSIDriver *CSINode"),
    ("resource.k8s.io/v1", "ResourceClaim ResourceClaimTemplate *DeviceClass *ResourceSlice"),
    ("apiextensions.k8s.io/v1", "*CustomResourceDefinition"),
    ("rbac.authorization.k8s.io/v1", "Role RoleBinding *ClusterRole *ClusterRoleBinding"),
    ("admissionregistration.k8s.io/v1", "*ValidatingWebhookConfiguration *MutatingWebhookConfiguration"),
];

#[derive(Clone)]
pub struct Api {
    pub(super) client: kube::Client,
    /// Empty for all namespaces.
    pub namespace: String,
    headers: Vec<(&'static str, String)>,
}

#[derive(Debug)]
pub struct Reply {
    pub code: u16,
    pub text: String,
    pub warnings: Vec<String>,
}

impl Reply {
    pub fn is_ok(&self) -> bool {
        self.code < 300
    }

    /// The object of a request that must have succeeded.
    #[track_caller]
    pub fn object(&self) -> Value {
        assert!(self.is_ok(), "the API server answered {}: {}", self.code, self.text);
        serde_json::from_str(&self.text).unwrap()
    }

    /// The message of a request that must have been refused.
    #[track_caller]
    pub fn refusal(&self) -> String {
        assert!((400..500).contains(&self.code), "expected a refusal, got {}: {}", self.code, self.text);
        serde_json::from_str::<Value>(&self.text).unwrap().text("/message").to_owned()
    }
}

impl Api {
    pub fn connect(kubeconfig: &Path) -> Self {
        #[expect(deprecated, reason = "ring has no post-quantum key exchange, but is what kube builds with")]
        let _ = tokio_rustls::rustls::crypto::ring::default_provider().install_default();
        let kubeconfig = Kubeconfig::read_from(kubeconfig).unwrap();
        let client = RUNTIME.block_on(async {
            let mut config = kube::Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default())
                .await
                .unwrap();
            (config.proxy_url, config.default_retry) = (None, false);
            config.try_into().unwrap()
        });
        Self { client, namespace: String::new(), headers: Vec::new() }
    }

    pub fn in_namespace(&self, namespace: &str) -> Self {
        Self { namespace: namespace.into(), ..self.clone() }
    }

    /// The same client with only the rights of `user`.
    pub fn as_user(&self, user: &str) -> Self {
        self.with_header("Impersonate-User", user)
    }

    pub fn with_header(&self, name: &'static str, value: &str) -> Self {
        Self { headers: [&self.headers[..], &[(name, value.into())]].concat(), ..self.clone() }
    }

    /// The address of one object, or with an empty `name` of all. `name` may end in a subresource.
    pub fn path(&self, kind: &str, name: &str) -> String {
        let (version, kind) = kind.rsplit_once('/').unwrap_or_else(|| (lookup(kind).0, kind));
        let root = if version == "v1" { "api" } else { "apis" };
        let plural = ApiResource::from_gvk(&GroupVersionKind::gvk("", "", kind)).plural;
        let path = match lookup(kind).1 || self.namespace.is_empty() {
            true => format!("/{root}/{version}/{plural}/{name}"),
            false => format!("/{root}/{version}/namespaces/{}/{plural}/{name}", self.namespace),
        };
        path.trim_end_matches('/').to_owned()
    }

    /// Sends any request, again and again while the API server is away. `PATCH` is a merge patch.
    #[track_caller]
    pub fn send(&self, method: &str, path: &str, body: &Value) -> Reply {
        until(&format!("an answer to {method} {path}"), || {
            let format = if method == "PATCH" { "application/merge-patch+json" } else { "application/json" };
            let mut request =
                http::Request::builder().method(method).uri(path).header("Content-Type", format);
            for (name, value) in &self.headers {
                request = request.header(*name, value);
            }
            let body = if body.is_null() { Vec::new() } else { body.to_string().into_bytes() };
            let exchange = async {
                let (head, body) =
                    self.client.send(request.body(body.into()).unwrap()).await.ok()?.into_parts();
                let text = String::from_utf8_lossy(&body.collect_bytes().await.ok()?).into_owned();
                let warnings = head.headers.get_all("Warning").iter();
                let warnings =
                    warnings.map(|text| String::from_utf8_lossy(text.as_bytes()).replace("\\\"", "\""));
                Some(Reply { code: head.status.as_u16(), text, warnings: warnings.collect() })
            };
            let reply =
                RUNTIME.block_on(async { tokio::time::timeout(Duration::from_secs(60), exchange).await });
            reply.ok().flatten().filter(|reply| ![429, 503].contains(&reply.code))
        })
    }

    /// Fills in a missing `apiVersion`, and uses the object's own namespace if this client has none.
    #[track_caller]
    pub fn try_create(&self, mut object: Value) -> Reply {
        if object["apiVersion"].is_null() {
            object["apiVersion"] = lookup(object.text("/kind")).0.into();
        }
        let namespace =
            if self.namespace.is_empty() { object.text("/metadata/namespace") } else { &self.namespace };
        let kind = format!("{}/{}", object.text("/apiVersion"), object.text("/kind"));
        self.send("POST", &self.in_namespace(namespace).path(&kind, ""), &object)
    }

    #[track_caller]
    pub fn create(&self, object: Value) -> Value {
        self.try_create(object).object()
    }

    /// Creates an object that must be refused, and returns the message.
    #[track_caller]
    pub fn refuses(&self, object: Value) -> String {
        self.try_create(object).refusal()
    }

    /// Creates an object, and returns its warnings, one on each line.
    #[track_caller]
    pub fn warns(&self, object: Value) -> String {
        let reply = self.try_create(object);
        reply.object();
        reply.warnings.join("\n")
    }

    /// The object, or `null` if there is none.
    #[track_caller]
    pub fn get(&self, kind: &str, name: &str) -> Value {
        let reply = self.send("GET", &self.path(kind, name), &Value::Null);
        if reply.code == 404 { Value::Null } else { reply.object() }
    }

    #[track_caller]
    pub fn exists(&self, kind: &str, name: &str) -> bool {
        !self.get(kind, name).is_null()
    }

    #[track_caller]
    pub fn list(&self, kind: &str) -> Vec<Value> {
        self.send("GET", &self.path(kind, ""), &Value::Null).object().items("/items").to_vec()
    }

    #[track_caller]
    pub fn try_patch(&self, kind: &str, name: &str, patch: Value) -> Reply {
        self.send("PATCH", &self.path(kind, name), &patch)
    }

    /// A merge patch. For the status, name the object `"NAME/status"`.
    #[track_caller]
    pub fn patch(&self, kind: &str, name: &str, patch: Value) -> Value {
        self.try_patch(kind, name, patch).object()
    }

    #[track_caller]
    pub fn delete(&self, kind: &str, name: &str) {
        self.send("DELETE", &self.path(kind, name), &json!({"propagationPolicy": "Background"})).object();
    }

    /// The events about objects called `name`, as `Reason: message`.
    #[track_caller]
    pub fn events(&self, name: &str) -> Vec<String> {
        let events = self.list("Event").into_iter().filter(|event| event["involvedObject"]["name"] == name);
        events.map(|event| format!("{}: {}", event.text("/reason"), event.text("/message"))).collect()
    }

    /// What a pod has logged, or nothing if that cannot be read.
    #[track_caller]
    pub fn logs(&self, pod: &str) -> String {
        let reply = self.send("GET", &self.path("Pod", &format!("{pod}/log")), &Value::Null);
        if reply.is_ok() { reply.text } else { String::new() }
    }

    /// Gives a pod one of the sandbox's orders, such as `exit 137 OOMKilled`, `log hello` or
    /// `signal STOP`. Returns false if that very pod is gone.
    #[track_caller]
    pub fn order(&self, pod: &Value, order: &str) -> bool {
        let annotations = json!({"sandbox.muster.dev/order": format!("{order} #{}", fastrand::u32(..))});
        let patch = json!({"metadata": {"uid": pod.uid(), "annotations": annotations}});
        let reply = self.in_namespace(pod.text("/metadata/namespace")).try_patch("Pod", pod.name(), patch);
        assert!(reply.is_ok() || [404, 409, 422].contains(&reply.code), "{reply:?}");
        reply.is_ok()
    }

    /// Makes a pod's containers exit with `code`.
    #[track_caller]
    pub fn exit(&self, pod: &Value, code: u8) {
        assert!(self.order(pod, &format!("exit {code}")), "pod {} is gone", pod.name());
    }

    /// Evicts a pod as `kubectl drain` does.
    #[track_caller]
    pub fn evict(&self, pod: &Value) -> Reply {
        let path = self.in_namespace(pod.text("/metadata/namespace")).path("Pod", pod.name()) + "/eviction";
        self.send(
            "POST",
            &path,
            &json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name()}}),
        )
    }
}

/// A kind's API version, and whether it is cluster-scoped.
pub(super) fn lookup(kind: &str) -> (&'static str, bool) {
    let mut all =
        KINDS.iter().flat_map(|(version, kinds)| kinds.split(' ').map(move |kind| (*version, kind)));
    let found = all.find(|(_, known)| known.trim_start_matches('*') == kind);
    found.map_or(("v1", false), |(version, known)| (version, known.starts_with('*')))
}
