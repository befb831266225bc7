//! The pods of a Workload that a manager offers. Its templates are in Kueue's form, which leaves out some
//! of what decides where a pod fits, so that is kept in the annotation of its real pods.

use serde_json::{Value, json};

use super::template::{cut_down, items};
use crate::api::kueue::{PodSet, Workload};
use crate::translate::real_pods;

const OF_PODS: [&str; 3] = ["hostNetwork", "runtimeClassName", "volumes"];
const OF_CONTAINERS: [&str; 2] = ["ports", "restartPolicy"];

/// Gives a pod template what `source` has of those fields, and it lacks.
pub fn restore(template: &mut Value, source: &Value) {
    let fill = |to: &mut Value, from: &Value, key: &str| {
        if to.is_object() && to[key].is_null() && !from[key].is_null() {
            to[key] = from[key].clone();
        }
    };
    let (spec, source) = (&mut template["spec"], &source["spec"]);
    OF_PODS.into_iter().for_each(|key| fill(spec, source, key));
    for list in ["containers", "initContainers"] {
        for container in spec.get_mut(list).and_then(Value::as_array_mut).into_iter().flatten() {
            let twin = items(&source[list]).iter().find(|it| it["name"] == container["name"]);
            let Some(twin) = twin.filter(|_| container.is_object()) else { continue };
            OF_CONTAINERS.into_iter().for_each(|key| fill(container, twin, key));
            container
                .get_mut("resources")
                .into_iter()
                .for_each(|own| fill(own, &twin["resources"], "claims"));
        }
    }
}

/// The annotation for `offer`, if the job's `own` pod sets say more than it does.
pub fn annotation(offer: &Workload, own: &[PodSet]) -> Option<String> {
    let (mut patches, mut has_news) = (real_pods::patches(offer).unwrap_or_default(), false);
    for (set, own) in real_pods::of(offer).spec.pod_sets.iter().zip(own) {
        let known = cut_down(&set.template.value());
        let mut whole = known.clone();
        restore(&mut whole, &own.template.value());
        let fields = whole["spec"].as_object().into_iter().flatten();
        for (key, value) in fields.filter(|(key, value)| known["spec"][key] != **value) {
            json_patch::merge(patches.entry(set.name.clone()).or_default(), &json!({key: value}));
            has_news = true;
        }
    }
    has_news.then(|| json!(patches).to_string())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::config::Config;
    use crate::api::names;
    use crate::jobs::{Job, draft_workload, same_pod_sets};
    use crate::translate::{Environment, workload};

    #[test]
    fn an_offer_is_in_kueues_form_and_is_placed_as_its_job_would_be() {
        let cpu = json!({"requests": {"cpu": "1"}});
        let main = json!({
            "name": "main", "image": "host:5000/trainer", "env": [{"name": "A", "value": "b"}],
            "ports": [{"containerPort": 80, "hostPort": 80}], "resources": cpu,
        });
        let sidecar =
            json!({"name": "proxy", "image": "proxy:1", "restartPolicy": "Always", "resources": cpu});
        let spec = json!({"restartPolicy": "Never", "containers": [main], "initContainers": [sidecar]});
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}, "spec": spec});
        let job = Job::of_value(&json!({
            "apiVersion": "workload.codeflare.dev/v1beta2", "kind": "AppWrapper",
            "metadata": {"name": "j", "namespace": "lab", "uid": "j"}, "spec": {"components": [{"template": pod}]},
        }))
        .unwrap();
        let (environment, config) = (Environment::default(), Config::default());
        let own = draft_workload(&job, &environment, &config).unwrap();
        let mut offer = own.clone();
        offer.spec.pod_sets[0].template = job.whole_templates(&config).unwrap().remove(0);
        let sent = offer.spec.pod_sets[0].template.value();
        let expected = json!({
            "name": "main", "image": "host:5000/trainer", "resources": cpu, "imagePullPolicy": "Always",
            "terminationMessagePath": "/dev/termination-log", "terminationMessagePolicy": "File",
        });
        assert_eq!(sent["spec"]["containers"], json!([expected]));
        assert_eq!(sent["spec"]["initContainers"][0]["imagePullPolicy"], "IfNotPresent");
        assert!(same_pod_sets(&offer.spec.pod_sets, &own.spec.pod_sets));

        let shape = |it: &Workload| {
            let sets = workload::pod_sets(&real_pods::of(it), &environment, &config).unwrap();
            sets[0].shape.clone()
        };
        assert_ne!(shape(&offer), shape(&own));
        let text = annotation(&offer, &own.spec.pod_sets).unwrap();
        offer.metadata.annotations = Some([(names::REAL_PODS.into(), text)].into());
        assert_eq!(shape(&offer), shape(&own));
        assert_eq!(annotation(&offer, &own.spec.pod_sets), None);
    }
}
