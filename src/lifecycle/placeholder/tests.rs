use super::*;
use crate::api::config::Config;
use crate::model::Selector;
use crate::translate::{self, Environment};

/// The placeholders of a master and four workers, whose pod sets both have these fields.
fn placeholders(fields: Value) -> Vec<Value> {
    let set = |name: &str, count: u32| {
        let main =
            json!({"name": "private", "image": "private", "resources": {"limits": {"nvidia.com/gpu": 1}}});
        let mut set = json!({"name": name, "count": count, "template": {"spec": {"containers": [main]}}});
        json_patch::merge(&mut set, &fields);
        set
    };
    let metadata = json!({"name": "long".repeat(20), "namespace": "lab"});
    let workload = json!({"metadata": metadata, "spec": {"podSets": [set("master", 1), set("worker", 4)]}});
    let workload: Workload = serde_json::from_value(workload).unwrap();
    let sets = translate::workload::pod_sets(&workload, &Environment::default(), &Config::default()).unwrap();
    let gang = Gang::new(&workload, &sets, &[("master".into(), 1), ("worker".into(), 4)]);
    gang.placeholders().iter().map(|it| gang.pod(it, &[], "pause")).collect()
}

fn labelled(spec: Value) -> Value {
    json!({"template": {"metadata": {"labels": {"app": "own"}}, "spec": spec}})
}

fn about(app: &str, key: &str) -> Value {
    json!({"topologyKey": key, "labelSelector": {"matchLabels": {"app": app}}})
}

/// Whose pods each term selects: the placeholder itself, or a pod of another job with the label `app: own` or `app: store`.
fn selected(pod: &Value, terms: &Value) -> Vec<String> {
    let labels = [pod["metadata"]["labels"].clone(), json!({"app": "own"}), json!({"app": "store"})];
    let labels = labels.map(|labels| serde_json::from_value::<Labels>(labels).unwrap());
    let whom = |term: &Value| {
        let selector =
            translate::selector(&serde_json::from_value(term["labelSelector"].clone()).unwrap()).unwrap();
        let names = ["itself", "twin", "store"].into_iter().zip(&labels);
        Vec::from_iter(names.filter(|(_, labels)| selector.matches(labels)).map(|it| it.0)).join(" ")
    };
    items(terms).iter().map(whom).collect()
}

fn gpus(pods: &[Value]) -> Vec<u32> {
    let of = |it: &Value| it["resources"]["limits"]["nvidia.com/gpu"].as_str()?.parse::<u32>().ok();
    pods.iter().map(|pod| items(&pod["spec"]["containers"]).iter().filter_map(of).sum()).collect()
}

#[test]
fn it_claims_devices_like_the_pod_and_has_nothing_else_of_it() {
    let pods = placeholders(json!({"template": {"metadata": {"labels": {"app": "private"}}, "spec": {
        "serviceAccountName": "private",
        "volumes": [{"name": "private", "secret": {"secretName": "private"}}],
        "resourceClaims": [
            {"name": "gpus", "resourceClaimTemplateName": "four"},
            {"name": "shared", "resourceClaimName": "private"},
        ],
    }}}));
    assert_eq!(gpus(&pods), [1; 5]);
    assert_eq!(
        pods[0]["spec"]["resourceClaims"],
        json!([{"name": "claim-0", "resourceClaimTemplateName": "four"}])
    );
    assert!(!pods[0].to_string().contains("private"), "{}", pods[0]);
}

#[test]
fn a_term_about_the_jobs_own_pods_selects_their_placeholders() {
    let mut spread = about("own", "zone");
    json_patch::merge(&mut spread, &json!({"maxSkew": 2, "whenUnsatisfiable": "DoNotSchedule"}));
    let affinity = json!({
        "podAffinity": {REQUIRED: [about("store", "region")]},
        "podAntiAffinity": {REQUIRED: [about("own", HOSTNAME)]},
    });
    let pod =
        &placeholders(labelled(json!({"affinity": affinity, "topologySpreadConstraints": [spread]})))[1];
    let spec = &pod["spec"];
    assert_eq!(selected(pod, &spec["affinity"]["podAffinity"][REQUIRED]), ["store"]);
    assert_eq!(selected(pod, &spec["affinity"]["podAntiAffinity"][REQUIRED]), ["twin", "itself"]);
    assert_eq!(selected(pod, &spec["topologySpreadConstraints"]), ["itself"]);
    assert_eq!(spec["topologySpreadConstraints"][0]["maxSkew"], 2);
}

#[test]
fn a_gang_that_wants_a_rack_to_itself_does_not_repel_its_own_placeholders() {
    let term = |keys: &str| json!({"topologyKey": "rack", "labelSelector": {}, keys: ["job-name"]});
    let affinity = json!({
        "podAffinity": {REQUIRED: [term("matchLabelKeys")]},
        "podAntiAffinity": {REQUIRED: [term("mismatchLabelKeys")]},
    });
    let pod = &placeholders(labelled(json!({"affinity": affinity})))[1];
    let affinity = &pod["spec"]["affinity"];
    assert_eq!(selected(pod, &affinity["podAffinity"][REQUIRED]), ["itself"]);
    assert_eq!(selected(pod, &affinity["podAntiAffinity"][REQUIRED]), ["twin store"]);
    assert!(!affinity.to_string().contains("longlong"), "no label has so long a value: {affinity}");
}

#[test]
fn pods_that_must_share_a_node_have_one_placeholder() {
    let asks = |request: Value| gpus(&placeholders(json!({"topologyRequest": request})));
    assert_eq!(asks(json!({"required": HOSTNAME})), [1, 4]);
    assert_eq!(asks(json!({"required": HOSTNAME, "podSetGroupName": "all"})), [5]);
    assert_eq!(asks(json!({"podSetSliceRequiredTopology": HOSTNAME, "podSetSliceSize": 2})), [1, 2, 2]);
    assert_eq!(asks(json!({"preferred": HOSTNAME})), [1; 5]);
    let near = json!({"affinity": {"podAffinity": {REQUIRED: [about("own", HOSTNAME)]}}});
    assert_eq!(gpus(&placeholders(labelled(near))), [5]);
}

#[test]
fn no_container_is_larger_than_the_jobs_largest() {
    let container =
        |cpu: &str| json!({"name": cpu, "resources": {"limits": {"cpu": cpu, "nvidia.com/gpu": 1}}});
    let pods = placeholders(labelled(json!({"containers": [container("16"), container("1m")]})));
    let limits = items(&pods[0]["spec"]["containers"]).iter().map(|it| it["resources"]["limits"].clone());
    assert_eq!(limits.collect::<Value>(), json!([{"cpu": "8001m", "nvidia.com/gpu": "2"}, {"cpu": "8"}]));
}

#[test]
fn each_slice_keeps_to_a_domain_of_its_own() {
    let pods = placeholders(
        json!({"topologyRequest": {"podSetSliceRequiredTopology": "rack", "podSetSliceSize": 2}}),
    );
    let term = |rank: usize| &pods[1 + rank]["spec"]["affinity"]["podAffinity"][REQUIRED][0];
    assert_eq!(term(0)["topologyKey"], "rack");
    assert!(term(0) == term(1) && term(1) != term(2));
}

#[test]
fn it_prefers_the_nodes_that_the_pod_prefers() {
    let spot = json!([{"key": "karpenter.sh/capacity-type", "operator": "In", "values": ["spot"]}]);
    let preferred = json!([{"weight": 7, "preference": {"matchExpressions": spot}}]);
    let pods = placeholders(labelled(json!({"affinity": {"nodeAffinity": {PREFERRED: preferred}}})));
    let term = &pods[0]["spec"]["affinity"]["nodeAffinity"][PREFERRED][0];
    assert_eq!((&term["weight"], &term["preference"]["matchExpressions"]), (&json!(7), &spot));
}

#[test]
fn a_volumes_zone_is_added_to_each_term_of_the_pod() {
    let term = |key: &str| NodeTerm { labels: Selector(vec![(key.into(), Test::Exists)]), name: Vec::new() };
    let terms = node_terms(&[vec![term("a100"), term("h100")], vec![term("zone")]]);
    let keys =
        |term: &Value| items(&term["matchExpressions"]).iter().map(|it| it["key"].clone()).collect::<Value>();
    assert_eq!(terms.iter().map(keys).collect::<Value>(), json!([["a100", "zone"], ["h100", "zone"]]));
}
