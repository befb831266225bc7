use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::*;
use crate::api::Quantity;
use crate::api::config::Transformation;
use crate::model::{HOSTNAME, HostPort, Protocol};

fn read<T: DeserializeOwned>(value: Value) -> T {
    serde_json::from_str(&value.to_string()).unwrap()
}

fn workload(pod_sets: Value) -> Workload {
    read(json!({"metadata": {"namespace": "team"}, "spec": {"podSets": pod_sets}}))
}

fn shape_in(environment: &Environment, spec: Value) -> Result<Arc<Shape>, String> {
    let sets = pod_sets(&workload(json!([{"template": {"spec": spec}}])), environment, &Config::default())?;
    Ok(sets[0].shape.clone())
}

fn shape(spec: Value) -> Arc<Shape> {
    shape_in(&Environment::default(), spec).unwrap()
}

fn cpu(shape: &Shape) -> String {
    shape.requests.get("cpu").to_string()
}

fn asking(cpu: &str) -> Value {
    json!({"name": "main", "resources": {"requests": {"cpu": cpu}}})
}

fn limited(limits: Value) -> Environment {
    let mut environment = Environment::default();
    let range = read(json!({"spec": {"limits": limits}}));
    environment.limit_ranges.insert(("team".into(), "bounds".into()), range);
    let foreign = read(json!({"spec": {"limits": [{"type": "Container", "min": {"cpu": "99"}}]}}));
    environment.limit_ranges.insert(("team-2".into(), "bounds".into()), foreign);
    environment
}

#[test]
fn a_sidecar_adds_to_the_containers_and_to_later_init_containers() {
    let mut sidecar = asking("200m");
    sidecar["restartPolicy"] = json!("Always");
    let with = |main, init: Value| cpu(&shape(json!({"containers": [asking(main)], "initContainers": init})));
    assert_eq!(with("100m", json!([sidecar, asking("500m")])), "700m");
    assert_eq!(with("100m", json!([asking("500m"), sidecar])), "500m");
    assert_eq!(with("1", json!([asking("500m"), sidecar])), "1200m");
}

#[test]
fn a_limit_comes_before_a_default_request_and_a_zero_before_both() {
    let environment = limited(json!([{"type": "Container", "defaultRequest": {"cpu": "2"}}]));
    let with =
        |resources| cpu(&shape_in(&environment, json!({"containers": [{"resources": resources}]})).unwrap());
    assert_eq!(with(json!({"limits": {"cpu": 5}})), "5");
    assert_eq!(with(json!(null)), "2");
    assert_eq!(with(json!({"requests": {"cpu": 0}, "limits": {"cpu": 5}})), "0");
}

#[test]
fn a_pod_that_the_api_server_would_refuse_can_never_start() {
    for (limit, expected) in [
        (json!({"type": "Container", "max": {"cpu": "2"}}), "3 of cpu, above the maximum of 2"),
        (
            json!({"type": "Container", "min": {"cpu": "4"}}),
            "below the minimum of 4 in LimitRange \"bounds\"",
        ),
        (json!({"type": "Container", "default": {"cpu": "1"}}), "above its limit of 1"),
        (
            json!({"type": "Container", "default": {"cpu": "9"}, "maxLimitRequestRatio": {"cpu": 2}}),
            "2 times",
        ),
        (json!({"type": "Pod", "max": {"cpu": "5"}}), "the pod asks for 6 of cpu"),
    ] {
        let error = shape_in(&limited(json!([limit])), json!({"containers": [asking("3"), asking("3")]}));
        assert!(error.as_ref().unwrap_err().contains(expected), "{error:?}");
    }
}

#[test]
fn a_bad_quantity_is_named_with_its_path() {
    let spec = json!({"containers": [{"resources": {"limits": {"memory": "16GB"}}}]});
    let error = shape_in(&Environment::default(), spec).unwrap_err();
    assert!(error.contains("spec.containers[0].resources.limits.memory: \"16GB\""), "{error}");
}

#[test]
fn pod_level_resources_replace_the_containers() {
    let with = |container, resources| cpu(&shape(json!({"containers": [container], "resources": resources})));
    assert_eq!(with(asking("1"), json!({"requests": {"cpu": 3}})), "3");
    assert_eq!(with(asking("1"), json!({"limits": {"cpu": 4}})), "1");
    assert_eq!(with(json!({}), json!({"limits": {"cpu": 4}})), "4");
}

#[test]
fn a_runtime_class_adds_overhead_and_scheduling() {
    let mut environment = Environment::default();
    let spec = json!({"runtimeClassName": "kata", "containers": [asking("1")]});
    assert!(
        shape_in(&environment, spec.clone()).unwrap_err().contains("RuntimeClass \"kata\" does not exist")
    );
    let scheduling =
        json!({"nodeSelector": {"vm": "yes"}, "tolerations": [{"key": "vm", "operator": "Exists"}]});
    let class = read(json!({"overhead": {"podFixed": {"cpu": "250m"}}, "scheduling": scheduling}));
    environment.runtime_classes.insert("kata".into(), class);
    let shape = shape_in(&environment, spec).unwrap();
    assert_eq!((cpu(&shape).as_str(), shape.node_selector.len(), shape.tolerations.len()), ("1250m", 1, 1));
}

#[test]
fn exclusions_and_transformations_change_the_charge_alone() {
    let credits = |each: &str| [("credits".to_owned(), Quantity(each.into()))].into();
    let config = Config {
        excluded_resource_prefixes: vec!["example.com/".into()],
        transformations: vec![
            Transformation {
                input: "a.io/gpu".into(),
                replace: false,
                multiply_by: None,
                outputs: credits("10"),
            },
            Transformation {
                input: "a.io/gpumem".into(),
                replace: true,
                multiply_by: Some("a.io/gpu".into()),
                outputs: credits("500m"),
            },
        ],
        ..Config::default()
    };
    let limits = json!({"example.com/rdma": 1, "a.io/gpu": 2, "a.io/gpumem": 40, "memory": "512m"});
    let job = workload(json!([{"template": {"spec": {"containers": [{"resources": {"limits": limits}}]}}}]));
    let shape = &pod_sets(&job, &Environment::default(), &config).unwrap()[0].shape;
    assert_eq!(
        json!(quantity::spell_all(&shape.charge)),
        json!({"a.io/gpu": "2", "credits": "60", "memory": "1"})
    );
    assert_eq!(shape.requests.iter().count(), 4);
}

#[test]
fn the_host_network_makes_every_port_a_host_port() {
    let containers =
        json!([{"ports": [{"containerPort": 80}, {"containerPort": 53, "hostPort": 53, "protocol": "UDP"}]}]);
    let (web, dns) =
        (HostPort { protocol: Protocol::Tcp, number: 80 }, HostPort { protocol: Protocol::Udp, number: 53 });
    assert_eq!(shape(json!({"containers": containers})).host_ports, [dns]);
    assert_eq!(shape(json!({"containers": containers, "hostNetwork": true})).host_ports, [web, dns]);
}

fn avoiding(role: &str, key: &str) -> Value {
    let term = json!({"topologyKey": key, "labelSelector": {"matchLabels": {"role": role}}});
    json!({"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}})
}

fn with_term(more: Value) -> Value {
    let mut spec = avoiding("b", HOSTNAME);
    let term = &mut spec["affinity"]["podAntiAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"][0];
    json_patch::merge(term, &more);
    spec
}

#[test]
fn anti_affinity_selects_the_pods_of_any_job() {
    let identity = |job: &str, role: &str, spec: Value| {
        let mut workload =
            workload(json!([{"template": {"metadata": {"labels": {"role": role}}, "spec": spec}}]));
        workload.metadata.name = Some(job.into());
        let set = pod_sets(&workload, &Environment::default(), &Config::default()).unwrap().remove(0);
        assert_eq!(set.shape.unmodelled, None);
        set.identity.unwrap()
    };
    let term = &identity("one", "a", avoiding("b", HOSTNAME)).terms[0].pods[0];
    let selected = ["a", "b"].map(|role| identity("other", role, json!({})).has_labels(&term.labels));
    assert_eq!((selected, &term.namespaces[..]), ([false, true], &["team".into()][..]));

    let everywhere = &identity("one", "a", with_term(json!({"namespaceSelector": {}}))).terms[0].pods[0];
    assert!(everywhere.namespaces.is_empty() && everywhere.namespace_selector.is_some());

    let [one, other] =
        ["one", "other"].map(|job| identity(job, "b", with_term(json!({"matchLabelKeys": ["job-name"]}))));
    assert_eq!([&one, &other].map(|pod| pod.has_labels(&one.terms[0].pods[0].labels)), [true, false]);
}

#[test]
fn the_pods_class_says_whether_a_job_preempts_whatever_gives_its_priority() {
    let never_preempts = |default: &str, reference: Value, spec: Value| {
        let mut environment = Environment::default();
        for (name, policy) in [("patient", "Never"), ("pushy", "PreemptLowerPriority")] {
            let class = json!({"preemptionPolicy": policy, "globalDefault": name == default});
            environment.priority_classes.insert(name.into(), read(class));
        }
        let mut job = workload(json!([{"template": {"spec": spec}}]));
        job.spec.priority_class_ref = read(reference);
        pod_sets(&job, &environment, &Config::default()).unwrap()[0].shape.never_preempts
    };
    let by_label = json!({"group": "kueue.x-k8s.io", "kind": "WorkloadPriorityClass", "name": "pushy"});
    let by_class = json!({"group": "scheduling.k8s.io", "kind": "PriorityClass", "name": "patient"});
    assert!(never_preempts("", by_label.clone(), json!({"priorityClassName": "patient"})));
    assert!(never_preempts("patient", by_label.clone(), json!({})));
    assert!(never_preempts("", by_class, json!({})));
    assert!(never_preempts("", Value::Null, json!({"preemptionPolicy": "Never"})));
    assert!(!never_preempts("patient", by_label, json!({"priorityClassName": "pushy"})));
    assert!(!never_preempts("", Value::Null, json!({})));
}

#[test]
fn a_request_of_zero_is_remembered_unless_another_container_asks_for_more() {
    assert_eq!(shape(json!({"containers": [asking("0")]})).zero_requests, ["cpu".into()]);
    assert_eq!(shape(json!({"containers": [asking("0"), asking("1")]})).zero_requests, []);
}

#[test]
fn only_another_scheduler_makes_a_pod_set_quota_only() {
    let spread = json!({"topologyKey": "zone", "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"});
    for spec in [avoiding("a", "zone"), json!({"topologySpreadConstraints": [spread]})] {
        assert_eq!(shape(spec).unmodelled, None);
    }
    assert!(shape(json!({"schedulerName": "volcano"})).unmodelled.as_ref().unwrap().contains("volcano"));
}

#[test]
fn reclaimable_pods_are_not_asked_for() {
    let mut job = workload(
        json!([{"count": 6, "minCount": 3, "template": {"spec": {"terminationGracePeriodSeconds": 90}}}]),
    );
    job.status = Some(read(json!({"reclaimablePods": [{"name": "main", "count": 4}]})));
    let sets = pod_sets(&job, &Environment::default(), &Config::default()).unwrap();
    assert_eq!(
        (sets[0].count, sets[0].min_count, stop_grace(&job)),
        (2, None, crate::model::Span::seconds(90))
    );
}
