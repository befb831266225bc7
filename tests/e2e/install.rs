//! What is in manifests/, applied as docs/install.md says, and how muster starts inside a cluster.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::harness::*;

const SECRET: &str = "muster-webhook-cert";

fn manifests(folder: &str) -> String {
    repository("manifests").join(folder).display().to_string()
}

#[track_caller]
fn apply_base(w: &World) -> Output {
    w.kubectl(&["apply", "--server-side", "--force-conflicts", "-k", &manifests("base")])
}

#[track_caller]
fn helm(w: &World, arguments: &[&str]) -> String {
    let helm = tools::conda("helm", &["kubernetes-helm"]).join("helm");
    run(w.command(helm).env("HELM_CACHE_HOME", w.folder.join("state/helm")).args(arguments), "").ok()
}

fn decoded(object: &Value, pointer: &str) -> String {
    String::from_utf8(BASE64_STANDARD.decode(object.text(pointer)).unwrap()).unwrap()
}

/// Whether every webhook, conversion included, trusts `certificate`.
fn is_trusted(w: &World, certificate: &str) -> bool {
    let configurations =
        ["Mutating", "Validating"].map(|kind| w.get(&format!("{kind}WebhookConfiguration"), "muster"));
    let conversions = ["clusterqueues", "localqueues", "workloads"].map(|plural| {
        w.get("CustomResourceDefinition", &format!("{plural}.kueue.x-k8s.io"))["spec"]["conversion"]["webhook"].take()
    });
    let mut webhooks = configurations.iter().flat_map(|it| it.items("/webhooks")).chain(&conversions);
    webhooks.all(|webhook| decoded(webhook, "/clientConfig/caBundle").contains(certificate))
}

/// Runs a job to its end, in queues that are also read through the conversion webhook.
#[track_caller]
fn runs_a_job(w: &World, team: &str) {
    w.webhooks_answer();
    let team = w.team(team, 8);
    assert_eq!(
        w.get("kueue.x-k8s.io/v1beta1/ClusterQueue", &team.name)["apiVersion"],
        "kueue.x-k8s.io/v1beta1"
    );
    team.start(job("job", 2, 4));
    team.finish("job");
    team.reaches("job", "Succeeded");
}

#[test]
fn two_replicas_share_rotated_certificates_and_either_serves_the_webhooks() {
    let w = World::without_controller();
    w.nodes([8]);
    let applied = apply_base(&w);
    assert_eq!(applied.stderr, "", "nothing may draw a warning");
    let system = w.in_namespace(MUSTER_NAMESPACE);
    until("the restricted namespace has let both replicas and the history in", || {
        system.list("Pod").len() == 3
    });
    until("AppWrappers are refused while no replica serves", || {
        w.in_namespace("default").try_create(job("early", 1, 0)).text.contains("appwrappers.muster.dev")
    });

    let deployment = system.get("Deployment", "muster");
    let settings = format!("--config={}", manifests("base/config.yaml"));
    let arguments = deployment.items("/spec/template/spec/containers/0/args").iter().flat_map(Value::as_str);
    let flags = arguments.skip(1).filter(|flag| !flag.contains("-bind-address="));
    let flags: Vec<_> =
        flags.map(|flag| if flag.starts_with("--config=") { &settings } else { flag }).collect();
    let replicas = [(); 2].map(|()| w.new_replica(MUSTER_NAMESPACE, &flags));
    replicas.iter().for_each(|replica| replica.spawn());
    until("both are ready", || replicas.iter().all(|replica| replica.is_ready()));
    let issued = replicas.iter().map(|replica| replica.log().matches("issued a new webhook").count());
    assert_eq!(issued.sum::<usize>(), 1);
    let first = system.get("Secret", SECRET);
    assert!(is_trusted(&w, &decoded(&first, "/data/tls.crt")));
    runs_a_job(&w, "a");

    apply_base(&w).ok();
    assert!(is_trusted(&w, &decoded(&first, "/data/tls.crt")), "an upgrade must keep the certificates");

    let due = k8s_openapi::jiff::Timestamp::now() - std::time::Duration::from_secs(100 * 86_400);
    system.patch("Secret", SECRET, json!({"stringData": {"rotated-at": due.to_string()}}));
    let second = until("the certificates have rotated", || {
        Some(system.get("Secret", SECRET)).filter(|it| it["data"]["tls.crt"] == first["data"]["next.crt"])
    });
    until("the next one is published", || is_trusted(&w, &decoded(&second, "/data/next.crt")));

    // Each in turn is the only one, and so leads and answers every call.
    for (team, leaving) in ["b", "c"].into_iter().zip(&replicas) {
        assert!(leaving.end(Signal::TERM).success());
        runs_a_job(&w, team);
        leaving.start();
    }
    assert_eq!(w.forbidden_writes(""), [""; 0]);
}

#[test]
fn the_roles_grant_no_more_than_their_holders_need() {
    let w = World::new();
    let team = w.team("a", 8);
    let may = |kubeconfig: &str, action: &str| {
        let flags = ["--kubeconfig", kubeconfig, "--namespace", &team.name, "auth", "can-i"];
        let answer = w.kubectl(&flags.into_iter().chain(action.split(' ')).collect::<Vec<_>>());
        assert!(answer.stdout.starts_with("yes") || answer.stdout.starts_with("no"), "{answer:?}");
        answer.stdout.starts_with("yes")
    };
    let [viewer, editor, user, admin] =
        ["view", "edit", "muster-user", "muster-admin"].map(|role| w.holder_of(role, &team.name));
    let scaler = user.clone();
    let controller = w.kubeconfig_of(MUSTER_NAMESPACE, "muster");
    for (holder, allowed, refused) in [
        (viewer, "list appwrappers", &["create appwrappers", "get secrets"][..]),
        (editor, "create appwrappers", &["patch workloads"]),
        (
            user,
            "create pytorchjobs",
            &["patch workloads", "create localqueues", "update appwrappers --subresource=status"],
        ),
        (scaler, "patch statefulsets --subresource=scale", &["patch replicasets --subresource=scale"]),
        (admin, "create localqueues", &["create pods"]),
        (
            controller,
            "create pods",
            &[
                "list secrets",
                "create rolebindings",
                "list leases",
                "create apiservices",
                "delete crds/workloads.kueue.x-k8s.io",
            ],
        ),
    ] {
        assert!(may(&holder, allowed), "{allowed}");
        refused.iter().for_each(|action| assert!(!may(&holder, action), "{action}"));
    }
}

#[test]
fn the_manifests_name_every_crd_and_this_version() {
    let base = World::new().kustomize("base");
    let shipped = base.iter().filter(|object| object["kind"] == "CustomResourceDefinition").map(Object::name);
    let defined = documents(&run(command(MUSTER).arg("crds"), "").ok());
    assert!(shipped.eq(defined.iter().map(Object::name)), "crds/Kustomization is out of step");

    let version = env!("CARGO_PKG_VERSION");
    let deployment = base.iter().find(|object| object["kind"] == "Deployment").unwrap();
    assert_eq!(deployment.text("/spec/template/spec/containers/0/image"), format!("muster:{version}"));
    let chart = &documents(&std::fs::read_to_string(manifests("chart/Chart.yaml")).unwrap())[0];
    assert_eq!([chart.text("/version"), chart.text("/appVersion")], [version; 2]);
}

/// By kind and name, without what only one of the two tools has: a Namespace, a hash, a comment.
fn comparable(objects: Vec<Value>) -> BTreeMap<String, Value> {
    let settings = objects.iter().find(|object| object["kind"] == "ConfigMap").unwrap().name();
    let plain = objects.iter().filter(|object| object["kind"] != "Namespace").map(|object| {
        let mut object: Value = object.to_string().replace(settings, "muster-config").parse().unwrap();
        if let Some(text) = object.pointer_mut("/data/config.yaml") {
            *text = documents(text.as_str().unwrap()).into();
        }
        let object = object.with(json!({"metadata": {"annotations": {"helm.sh/resource-policy": null}}}));
        (format!("{} {}", object.text("/kind"), object.name()), object)
    });
    plain.collect()
}

#[test]
#[ignore = "installs Helm"]
fn the_chart_renders_what_kustomize_does() {
    let (w, chart) = (World::new(), manifests("chart"));
    helm(&w, &["lint", "--strict", &chart]);
    for (folder, value) in [("base", true), ("keep-training-operator", false)] {
        let setting = format!("--set=pytorchReconciler={value}");
        let rendered = helm(&w, &["template", "muster", &chart, "--namespace", MUSTER_NAMESPACE, &setting]);
        let (rendered, built) = (comparable(documents(&rendered)), comparable(w.kustomize(folder)));
        assert_eq!(Vec::from_iter(rendered.keys()), Vec::from_iter(built.keys()));
        rendered.iter().for_each(|(name, object)| assert_eq!(object, &built[name], "{name} in {folder}"));
    }
    let with_monitor =
        ["template", &chart, "--namespace", MUSTER_NAMESPACE, "--set=serviceMonitor.enabled=true"];
    let monitor =
        |objects: Vec<Value>| objects.into_iter().find(|it| it["kind"] == "ServiceMonitor").unwrap();
    assert_eq!(monitor(documents(&helm(&w, &with_monitor))), monitor(w.kustomize("monitoring")));
}

#[test]
#[ignore = "installs Helm"]
fn the_chart_installs_in_any_namespace_upgrades_and_leaves_the_jobs_when_removed() {
    let (w, chart) = (World::without_controller(), manifests("chart"));
    w.nodes([8]);
    helm(&w, &["install", "muster", &chart, "--namespace=batch", "--create-namespace"]);
    let replica = w.new_replica("batch", &[]);
    replica.start();
    runs_a_job(&w, "a");

    let values = json!({
        "image": {"repository": "mirror/muster", "pullSecrets": [{"name": "mirror"}]},
        "config": {"faults": {"keepLogs": false}},
        "extraArgs": ["--default-placement=quota-only"],
        "extraWrappedKinds": [{"apiGroups": ["example.com"], "resources": ["sweeps"]}],
        "tolerations": [{"operator": "Exists"}],
        "priorityClassName": "high-priority",
    });
    helm(
        &w,
        &[
            "upgrade",
            "muster",
            &chart,
            "--namespace=batch",
            "--values",
            &w.file("values", values.to_string()),
        ],
    );
    let pod = w.in_namespace("batch").get("Deployment", "muster")["spec"]["template"].to_string();
    assert_contains(pod, &["mirror/muster:", "imagePullSecrets", "quota-only", "Exists", "high-priority"]);
    until("muster's rights follow the values", || {
        let rules = w.get("ClusterRole", "muster-controller")["rules"].to_string();
        rules.contains("sweeps") && !rules.contains("secrets")
    });
    runs_a_job(&w, "b");

    replica.end(Signal::TERM);
    helm(&w, &["uninstall", "muster", "--namespace=batch"]);
    assert!(!w.exists("MutatingWebhookConfiguration", "muster"));
    assert_eq!(w.list("AppWrapper").len(), 2);
}

#[test]
fn uninstalling_in_the_documented_order_leaves_nothing() {
    let w = World::private(&[]);
    w.nodes([8]);
    let team = w.team("a", 8);
    team.start(job("job", 2, 4));
    team.submit(job("waiting", 2, 4));
    for kinds in
        ["appwrappers,pytorchjobs", "workloads,localqueues", "clusterqueues,resourceflavors,topologies"]
    {
        w.kubectl(&["delete", kinds, "--all", "--all-namespaces", "--timeout=90s"]).ok();
    }
    w.controller().end(Signal::TERM);
    w.kubectl(&["delete", "-k", &manifests("base"), "--ignore-not-found", "--timeout=180s"]).ok();
    assert!(w.list("CustomResourceDefinition").is_empty() && team.list("Pod").is_empty());
    assert!(!w.list("ClusterRole").iter().any(|role| role.name().starts_with("muster")));
    team.create(batch_job("plain", 1, 8).queued());
    team.runs("plain", 1);
}
