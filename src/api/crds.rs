//! The CustomResourceDefinitions, generated from the types.
//!
//! The API server walks a schema on every write, so these hold no patterns, no CEL rules and no pod
//! schemas. What those would check is in `webhook`, which muster's own writes skip.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use k8s_openapi::{NamespaceResourceScope, Resource};
use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde_json::{Map, Value, json};

use super::appwrapper::AppWrapper;
use super::kueue::{
    self, AdmissionCheck, ClusterQueue, Cohort, LocalQueue, MultiKueueCluster, MultiKueueConfig,
    ProvisioningRequestConfig, ResourceFlavor, Topology, Workload, WorkloadPriorityClass,
};
use super::names;
use super::pytorchjob::PyTorchJob;

/// The annotation that tells muster's CRDs from those of the controllers it replaces.
pub const MARK: &str = "muster.dev/defined-by";
pub const DEFAULT_NAMESPACE: &str = "muster-system";
pub const WEBHOOK_SERVICE: &str = "muster-webhook";
pub const CONVERSION_PATH: &str = "/convert";

/// Those that need conversion name the webhook Service in the default namespace.
pub fn all() -> Vec<CustomResourceDefinition> {
    let crds = [
        define::<AdmissionCheck>(&["ac"], Vec::new()),
        appwrappers(),
        cluster_queues(),
        define::<Cohort>(&["co"], Vec::new()),
        local_queues(),
        define::<MultiKueueCluster>(&["mkc"], vec![condition_column("Connected", "Active"), age()]),
        define::<MultiKueueConfig>(&["mkconf"], Vec::new()),
        define::<ProvisioningRequestConfig>(&["prc"], Vec::new()),
        pytorch_jobs(),
        define::<ResourceFlavor>(&["flavor", "flavors", "rf"], Vec::new()),
        define::<Topology>(&["topo"], Vec::new()),
        define::<WorkloadPriorityClass>(&["wpc"], vec![column("Value", "integer", ".value")]),
        workloads(),
    ];
    let finish = |mut crd: Value| {
        if crd["spec"]["group"] == kueue::GROUP {
            serve_v1beta1(&mut crd["spec"]);
        }
        serde_json::from_value(crd).expect("the definitions are well formed")
    };
    crds.map(finish).into()
}

fn appwrappers() -> Value {
    let why = format!(".status.conditions[?(@.type==\"{}\")].reason", names::WAITING);
    let columns = vec![
        column("Status", "string", ".status.phase"),
        condition_column("Quota Reserved", "QuotaReserved"),
        condition_column("Resources Deployed", "ResourcesDeployed"),
        condition_column("Unhealthy", "Unhealthy"),
        age(),
        column("Why", "string", &why),
    ];
    define::<AppWrapper>(&["aw"], columns)
}

fn pytorch_jobs() -> Value {
    let mut crd =
        define::<PyTorchJob>(&[], vec![column("State", "string", ".status.conditions[-1:].type"), age()]);
    crd["spec"]["versions"][0]["subresources"]["scale"] = json!({
        "specReplicasPath": ".spec.pytorchReplicaSpecs.Worker.replicas",
        "statusReplicasPath": ".status.replicaStatuses.Worker.active",
        "labelSelectorPath": ".status.replicaStatuses.Worker.selector",
    });
    crd
}

fn cluster_queues() -> Value {
    let wide = |mut column: Value| {
        column["priority"] = json!(1);
        column
    };
    let columns = vec![
        column("Cohort", "string", ".spec.cohortName"),
        wide(column("Strategy", "string", ".spec.queueingStrategy")),
        column("Pending Workloads", "integer", ".status.pendingWorkloads"),
        wide(column("Admitted Workloads", "integer", ".status.admittedWorkloads")),
    ];
    define::<ClusterQueue>(&["cq"], columns)
}

fn local_queues() -> Value {
    let columns = vec![
        column("ClusterQueue", "string", ".spec.clusterQueue"),
        column("Pending Workloads", "integer", ".status.pendingWorkloads"),
        column("Admitted Workloads", "integer", ".status.admittedWorkloads"),
    ];
    define::<LocalQueue>(&["queue", "queues", "lq"], columns)
}

fn workloads() -> Value {
    let columns = vec![
        column("Queue", "string", ".spec.queueName"),
        column("Reserved in", "string", ".status.admission.clusterQueue"),
        condition_column("Admitted", "Admitted"),
        condition_column("Finished", "Finished"),
        age(),
    ];
    let mut crd = define::<Workload>(&["kwl", "kueueworkload", "kueueworkloads"], columns);
    crd["spec"]["versions"][0]["selectableFields"] = json!([{"jsonPath": ".status.admission.clusterQueue"}]);
    crd
}

fn column(name: &str, type_: &str, path: &str) -> Value {
    json!({"name": name, "type": type_, "jsonPath": path})
}

fn condition_column(name: &str, type_: &str) -> Value {
    column(name, "string", &format!(".status.conditions[?(@.type==\"{type_}\")].status"))
}

fn age() -> Value {
    column("Age", "date", ".metadata.creationTimestamp")
}

fn define<K: Resource<Scope: 'static> + JsonSchema>(short_names: &[&str], columns: Vec<Value>) -> Value {
    let settings =
        SchemaSettings::default().for_serialize().with(|settings| settings.inline_subschemas = true);
    let mut schema = settings.into_generator().into_root_schema_for::<K>().to_value();
    make_lean(&mut schema, true);
    for (name, type_) in [("apiVersion", "string"), ("kind", "string"), ("metadata", "object")] {
        schema["properties"][name] = json!({"type": type_});
    }
    let namespaced = std::any::TypeId::of::<K::Scope>() == std::any::TypeId::of::<NamespaceResourceScope>();
    json!({
        "metadata": {"name": format!("{}.{}", K::URL_PATH_SEGMENT, K::GROUP), "annotations": {MARK: "muster"}},
        "spec": {
            "group": K::GROUP,
            "scope": if namespaced { "Namespaced" } else { "Cluster" },
            "names": {
                "kind": K::KIND,
                "listKind": format!("{}List", K::KIND),
                "plural": K::URL_PATH_SEGMENT,
                "singular": K::KIND.to_lowercase(),
                "shortNames": (!short_names.is_empty()).then_some(short_names),
            },
            "conversion": {"strategy": "None"},
            "versions": [{
                "name": K::VERSION,
                "served": true,
                "storage": true,
                "additionalPrinterColumns": (!columns.is_empty()).then_some(columns),
                "subresources": schema["properties"].get("status").map(|_| json!({"status": {}})),
                "schema": {"openAPIV3Schema": schema},
            }],
        },
    })
}

/// Turns JSON Schema into the structural schema that Kubernetes takes.
fn make_lean(schema: &mut Value, describe: bool) {
    let Some(node) = schema.as_object_mut() else { return };
    node.retain(|key, _| !matches!(key.as_str(), "$schema" | "title"));
    // The API server drops a null field, so an optional one need not allow it.
    if let Some(Value::Array(types)) = node.get("type") {
        node["type"] = types[0].clone();
    }
    if let Some(Value::Array(values)) = node.get_mut("enum") {
        values.retain(|value| !value.is_null());
    }
    if node.get("format").is_some_and(|format| format == "uint32") {
        node["format"] = json!("int32");
    }
    let describe = describe && !is_built_in(node);
    if !describe {
        node.remove("description");
    }
    for (key, child) in node {
        match (key.as_str(), child) {
            ("properties", Value::Object(fields)) => {
                fields.values_mut().for_each(|field| make_lean(field, describe))
            }
            ("items" | "additionalProperties", child) => make_lean(child, describe),
            _ => {}
        }
    }
}

/// Kubernetes' own types come with pages of description, which `kubectl explain` has elsewhere.
fn is_built_in(node: &Map<String, Value>) -> bool {
    let text = |key: &str| node.get(key).and_then(Value::as_str).unwrap_or_default();
    let has = |field: &str| node.get("properties").is_some_and(|fields| fields.get(field).is_some());
    text("format") == "date-time"
        || text("description").starts_with("PodSchedulingGate")
        || ["observedGeneration", "effect", "matchLabels"].into_iter().any(has)
}

/// The properties of the object at a dotted path, looking through lists.
fn fields<'a>(version: &'a mut Value, path: &str) -> &'a mut Value {
    let object = path.split('.').fold(&mut version["schema"]["openAPIV3Schema"], |node, name| {
        let field = &mut node["properties"][name];
        if field.get("items").is_some() { &mut field["items"] } else { field }
    });
    &mut object["properties"]
}

/// Adds v1beta1. Each version also has room for the fields that only the other has upstream, so
/// that nothing is pruned on the way through.
fn serve_v1beta1(spec: &mut Value) {
    let kind = spec["names"]["kind"].as_str().unwrap_or_default().to_owned();
    let mut new = spec["versions"][0].take();
    let opaque = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    match kind.as_str() {
        "AdmissionCheck" => fields(&mut new, "spec")["retryDelayMinutes"] = json!({"type": "integer"}),
        "ClusterQueue" => fields(&mut new, "status")["pendingWorkloadsStatus"] = opaque,
        "LocalQueue" => fields(&mut new, "status")["flavors"] = json!({"type": "array", "items": opaque}),
        _ => {}
    }

    let mut old = new.clone();
    old["name"] = json!("v1beta1");
    old["storage"] = json!(false);
    old["deprecated"] = json!(true);
    old["deprecationWarning"] = json!("v1beta1 is deprecated; v1beta2 replaces it");
    for (_, part, old_name, new_name) in kueue::RENAMED.iter().filter(|renamed| renamed.0 == kind) {
        kueue::rename(fields(&mut old, part), new_name, old_name);
    }
    match kind.as_str() {
        "ClusterQueue" => old_cluster_queue(&mut old),
        "Workload" => old_workload(&mut old),
        "MultiKueueCluster" => *fields(&mut old, "spec") = fields(&mut old, "spec.clusterSource").take(),
        _ => {}
    }

    spec["versions"] = json!([old, new]);
    if kind == "MultiKueueCluster" || kueue::RENAMED.iter().any(|renamed| renamed.0 == kind) {
        let service = json!({"namespace": DEFAULT_NAMESPACE, "name": WEBHOOK_SERVICE, "path": CONVERSION_PATH, "port": 9443});
        spec["conversion"] = json!({
            "strategy": "Webhook",
            "webhook": {"conversionReviewVersions": ["v1"], "clientConfig": {"service": service}},
        });
    }
}

fn old_cluster_queue(version: &mut Value) {
    version["additionalPrinterColumns"][0]["jsonPath"] = json!(".spec.cohort");
    let spec = fields(version, "spec");
    spec["admissionChecks"] = json!({"type": "array", "items": {"type": "string"}});
    spec["admissionChecksStrategy"]["required"] = Value::Null;
    spec["admissionChecksStrategy"]["properties"]["admissionChecks"]["minItems"] = Value::Null;
    let fungibility = fields(version, "spec.flavorFungibility");
    fungibility["whenCanBorrow"]["enum"] = json!(["MayStopSearch", "TryNextFlavor", "Borrow"]);
    fungibility["whenCanPreempt"]["enum"] = json!(["MayStopSearch", "TryNextFlavor", "Preempt"]);
}

fn old_workload(version: &mut Value) {
    // The API server refuses the same selectable fields on versions whose schemas differ.
    version["selectableFields"] = Value::Null;
    let spec = fields(version, "spec");
    kueue::rename(spec, "priorityClassRef", "priorityClassName");
    spec["priorityClassName"] = json!({"type": "string"});
    spec["priorityClassSource"] =
        json!({"type": "string", "enum": [kueue::WORKLOAD_SOURCE, kueue::POD_SOURCE, ""]});
    fields(version, "status.admission.podSetAssignments.topologyAssignment")["domains"] = json!({
        "type": "array",
        "items": {
            "type": "object",
            "required": ["values", "count"],
            "properties": {
                "values": {"type": "array", "items": {"type": "string"}},
                "count": {"type": "integer", "format": "int32"},
            },
        },
    });
}
