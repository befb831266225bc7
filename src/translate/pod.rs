//! Real pods, reduced to `model::Pod`.
//!
//! Every change to every pod in the cluster passes through here, so the structs name only what is
//! read: the decoder skips the rest without allocating.

use std::collections::BTreeMap;

use serde::de::IgnoredAny;

use super::constraints::inter_pod::PodAntiAffinity;
use super::fields::{Condition, Conditions, List, OrEmpty, Quantities, Word, partial};
use super::pod_loss::{self, Toleration, Volume};
use super::requests::{self, Container, Requirements};
use crate::api::names;
use crate::model::{Exit, Name, Owner, Pod, PodIdentity, PodPhase, Resources, Time};

/// On the pods of a JobSet, whose completion indexes start again in each of its Jobs.
pub const PODS_PER_JOB: &str = "muster.dev/pods-per-job";

partial! {
    pub struct RawPod {
        metadata: Metadata,
        spec: Spec,
        status: Status,
    }

    struct Metadata {
        uid: Name,
        name: Name,
        namespace: Word,
        resource_version: Name,
        creation_timestamp: OrEmpty<Time>,
        deletion_timestamp: Option<Time>,
        deletion_grace_period_seconds: Option<i64>,
        owner_references: List<OwnerReference>,
        finalizers: List<Word>,
        labels: OrEmpty<BTreeMap<Word, Word>>,
        annotations: OrEmpty<Annotations>,
    }

    struct OwnerReference {
        kind: Word,
        name: Word,
        uid: Word,
        controller: OrEmpty<bool>,
    }

    struct Annotations {
        #[serde(rename = "kueue.x-k8s.io/workload")]
        workload: Word,
        #[serde(rename = "kueue.x-k8s.io/pod-group-name")]
        group: Word,
        #[serde(rename = "kueue.x-k8s.io/role-hash")]
        role: Word,
        #[serde(rename = "muster.dev/pods-per-job")]
        pods_per_job: Word,
        #[serde(rename = "muster.dev/untracked")]
        untracked: Word,
        #[serde(rename = "muster.dev/stop-at")]
        stop_at: Word,
    }

    struct Spec {
        node_name: Word,
        containers: List<Container>,
        init_containers: List<Container>,
        resources: OrEmpty<Requirements>,
        overhead: Quantities,
        scheduling_gates: List<SchedulingGate>,
        affinity: OrEmpty<Affinity>,
        tolerations: List<Toleration>,
        volumes: List<Volume>,
        resource_claims: List<IgnoredAny>,
        priority: OrEmpty<i32>,
    }

    struct SchedulingGate {
        name: Word,
    }

    struct Affinity {
        node_affinity: OrEmpty<NodeAffinity>,
        pod_anti_affinity: OrEmpty<PodAntiAffinity>,
    }

    struct NodeAffinity {
        #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")]
        required: OrEmpty<Terms>,
    }

    struct Terms {
        node_selector_terms: List<Term>,
    }

    struct Term {
        match_fields: List<NameTest>,
    }

    /// `metadata.name` is the only field that the API server lets a term test.
    struct NameTest {
        operator: Word,
        values: List<Word>,
    }

    struct Status {
        phase: Word,
        reason: Word,
        message: OrEmpty<String>,
        nominated_node_name: Word,
        conditions: Conditions,
        container_statuses: List<ContainerStatus>,
        init_container_statuses: List<ContainerStatus>,
    }

    struct ContainerStatus {
        name: Word,
        restart_count: u32,
        state: OrEmpty<State>,
        resources: Option<Requirements>,
        allocated_resources: Quantities,
    }

    struct State {
        waiting: Option<StateDetail>,
        running: Option<StateDetail>,
        terminated: Option<StateDetail>,
    }

    struct StateDetail {
        reason: Word,
        exit_code: i32,
        started_at: Option<Time>,
        finished_at: Option<Time>,
    }
}

impl From<RawPod> for Pod {
    fn from(RawPod { metadata, spec, status }: RawPod) -> Self {
        let annotations = metadata.annotations.0;
        let labels = metadata.labels.0.into_iter().map(|(key, value)| (key.0, value.0)).collect();
        let mut identity = PodIdentity {
            namespace: metadata.namespace.0.clone(),
            labels,
            claims: spec.volumes.iter().filter_map(|volume| volume.claim(&metadata.name)).collect(),
            is_terminating: metadata.deletion_timestamp.is_some(),
            terms: Vec::new(),
        };
        identity.terms = spec.affinity.pod_anti_affinity.terms(&identity);
        let label = |key| identity.label(key).filter(|value| !value.is_empty()).cloned();
        let [wrapper, pod_set, role] =
            [names::WRAPPER, names::POD_SET, "training.kubeflow.org/replica-type"].map(label);
        let owner = metadata.owner_references.0.into_iter().find(|owner| *owner.controller);
        // Until it is released, a pod that waits at the admission gate tells its Workload only by its group.
        let is_queued_itself = label(names::MANAGED).is_some();
        let group =
            label(names::POD_GROUP).or(annotations.group.clone().if_set()).filter(|_| is_queued_itself);
        let by_role = annotations.role.clone().if_set().filter(|_| group.is_some());
        let pod_set = pod_set.or(by_role).or_else(|| is_queued_itself.then(|| "main".into()));
        let workload = annotations.workload.clone().if_set().or(group);
        let in_a_job = wrapper.is_some() || role.is_some() || workload.is_some() || is_queued_itself;
        let scheduled = status.conditions.find("PodScheduled").filter(|c| &*c.reason == "Unschedulable");
        let is_finished = matches!(&*status.phase, "Succeeded" | "Failed");
        let crashed =
            status.containers().map(|(c, _)| c).find(|c| c.restart_count > 0 && c.state.running.is_none());
        // The API server gives a pod that has already finished no grace.
        let told_to_stop =
            metadata.deletion_grace_period_seconds.is_some_and(|grace| grace > 0 || !is_finished);
        Self {
            told_to_stop,
            rejected: status.is_rejected(),
            writes_shared: pod_loss::writes_shared(
                &spec.volumes,
                spec.containers.iter().chain(&*spec.init_containers),
            ),
            tolerates: pod_loss::tolerated(&spec.tolerations),
            tolerates_briefly: pod_loss::tolerated_briefly(&spec.tolerations),
            stop_at: annotations.stop_at.parse().ok(),
            finalizers: metadata.finalizers.0.into_iter().map(|name| name.0).collect(),
            crashed: crashed.map(|c| c.name.0.clone()),
            uid: metadata.uid,
            namespace: metadata.namespace.0,
            name: metadata.name,
            version: metadata.resource_version,
            created: *metadata.creation_timestamp,
            deleted_by: metadata.deletion_timestamp,
            deletion_grace: metadata.deletion_grace_period_seconds,
            owner: owner.map(|owner| Owner { kind: owner.kind.0, name: owner.name.0, uid: owner.uid.0 }),
            index: index(&identity, &annotations),
            is_untracked: !annotations.untracked.is_empty(),
            wrapper,
            workload,
            is_queued_itself,
            pod_set,
            role,
            identity: identity.into(),
            has_device_claims: !spec.resource_claims.is_empty(),
            priority: *spec.priority,
            gates: spec.scheduling_gates.iter().map(|gate| gate.name.0.clone()).collect(),
            pinned_to: pin(&spec.affinity.node_affinity.required.node_selector_terms),
            requests: requests_of(&spec, &status),
            // The API server has already copied the container ports of a pod on the host's network.
            host_ports: requests::host_ports(&spec.containers, &spec.init_containers, false),
            phase: match &*status.phase {
                "Running" => PodPhase::Running,
                "Succeeded" => PodPhase::Succeeded,
                "Failed" => PodPhase::Failed,
                _ => PodPhase::Pending,
            },
            ready: status.conditions.find("Ready").is_some_and(Condition::holds),
            started: status.started(),
            unschedulable: scheduled.filter(|c| !c.holds()).map(|c| {
                (c.last_transition_time.unwrap_or(*metadata.creation_timestamp), c.message.0.clone())
            }),
            disruption: status.disruption(told_to_stop),
            restarts: status.containers().fold(0, |sum, (c, _)| sum.saturating_add(c.restart_count)),
            exits: status.exits(),
            waiting: status.containers().find_map(|(c, _)| c.state.waiting.as_ref()?.reason.clone().if_set()),
            containers: spec.containers.iter().filter(|_| in_a_job).map(|c| c.name.0.clone()).collect(),
            node: spec.node_name.if_set(),
            nominated_node: status.nominated_node_name.clone().if_set(),
        }
    }
}

fn index(pod: &PodIdentity, annotations: &Annotations) -> Option<u32> {
    let number = |label| pod.label(label)?.parse::<u32>().ok();
    let labels = [
        "leaderworkerset.sigs.k8s.io/worker-index",
        "training.kubeflow.org/replica-index",
        "batch.kubernetes.io/job-completion-index",
        "apps.kubernetes.io/pod-index",
    ];
    let own = labels.into_iter().find_map(number)?;
    match number("jobset.sigs.k8s.io/job-index").zip(annotations.pods_per_job.parse().ok()) {
        Some((job, pods)) => job.checked_mul(pods)?.checked_add(own),
        None => Some(own),
    }
}

/// The node that every term names. muster's pin is a term's last test.
fn pin(terms: &[Term]) -> Option<Name> {
    let mut named = terms.iter().map(|term| {
        term.match_fields
            .iter()
            .rev()
            .find(|test| &*test.operator == "In")
            .and_then(|test| test.values.first())
    });
    let first = named.next()??;
    named.all(|other| other == Some(first)).then(|| first.0.clone())
}

/// While a pod is being resized, it takes the larger of what it has and what it may get.
fn requests_of(spec: &Spec, status: &Status) -> Resources {
    let infeasible = status.conditions.find("PodResizePending").is_some_and(|c| &*c.reason == "Infeasible");
    let containers = requests::peak(&spec.containers, &spec.init_containers, |container| {
        let reported = status.containers().find(|(reported, _)| reported.name == container.name);
        let Some((ContainerStatus { resources: Some(actual), allocated_resources, .. }, _)) = reported else {
            return container.resources.requests.resources();
        };
        let mut need = actual.requests.resources();
        let wanted = container.resources.requests.iter().filter(|_| !infeasible);
        for (resource, amount) in allocated_resources.iter().chain(wanted) {
            need.set(resource, need.get(resource).max(amount));
        }
        need
    });
    requests::of_pod(containers, &spec.resources.requests, &spec.overhead)
}

impl Status {
    /// Each container, and whether it is an init container. Those come first.
    fn containers(&self) -> impl Iterator<Item = (&ContainerStatus, bool)> {
        let init = self.init_container_statuses.iter().map(|container| (container, true));
        init.chain(self.container_statuses.iter().map(|container| (container, false)))
    }

    fn started(&self) -> Option<Time> {
        let states = self.container_statuses.iter().map(|container| &container.state);
        states.filter_map(|state| state.running.as_ref().or(state.terminated.as_ref())?.started_at).min()
    }

    fn exits(&self) -> Vec<Exit> {
        let exit = |(container, init): (&ContainerStatus, bool)| {
            let end = container.state.terminated.as_ref()?;
            let (container, reason) = (container.name.0.clone(), end.reason.0.clone());
            Some(Exit { container, init, code: end.exit_code, reason, at: end.finished_at })
        };
        let mut exits: Vec<_> = self.containers().filter_map(exit).collect();
        exits.shrink_to_fit();
        exits
    }

    fn is_rejected(&self) -> bool {
        let reasons =
            ["NodeAffinity", "SMTAlignmentError", "TopologyAffinityError", "UnexpectedAdmissionError"];
        reasons.contains(&&*self.reason) || self.reason.starts_with("OutOf")
    }

    fn disruption(&self, told_to_stop: bool) -> Option<Name> {
        // A drain evicts finished pods too. If the end was not yet reported then, only a node's clock says so.
        let came_too_late = |target: &Condition| {
            let ended = self.container_statuses.iter().map(|c| c.state.terminated.as_ref()?.finished_at);
            let ended = ended.collect::<Option<Vec<Time>>>().and_then(|times| times.into_iter().max());
            matches!(&*self.phase, "Succeeded" | "Failed")
                && !told_to_stop
                && &*target.reason == "EvictionByEvictionAPI"
                && ended.zip(target.last_transition_time).is_some_and(|(ended, evicted)| ended < evicted)
        };
        if let Some(target) =
            self.conditions.find("DisruptionTarget").filter(|c| c.holds() && !came_too_late(c))
        {
            return Some(target.reason.clone().if_set().unwrap_or_else(|| target.r#type.0.clone()));
        }
        let blameless = match &*self.reason {
            // A kubelet also evicts a pod that outgrows its own storage limit.
            "Evicted" => !self.message.contains("limit"),
            "NodeLost" | "NodeShutdown" | "Preempting" | "Shutdown" | "Terminated" => true,
            _ => self.is_rejected(),
        };
        blameless.then(|| self.reason.0.clone())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::model::Amount;

    fn pod(object: Value) -> Pod {
        serde_json::from_str::<RawPod>(&object.to_string()).unwrap().into()
    }

    #[test]
    fn a_member_of_a_gang_is_known_by_its_labels() {
        let pod = pod(json!({
            "metadata": {
                "name": "job-worker-2", "creationTimestamp": "2026-01-01T00:00:00Z",
                "ownerReferences": [{"kind": "Other"}, {"kind": "PyTorchJob", "name": "job", "controller": true}],
                "labels": {names::WRAPPER: "job", names::POD_SET: "job-1", "training.kubeflow.org/replica-index": "2"},
                "annotations": {names::WORKLOAD: "appwrapper-job-12345"},
            },
            "spec": {"schedulingGates": [{"name": names::GATE}], "containers": [{"name": "pytorch"}]},
            "status": {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "SchedulingGated"}]},
        }));
        assert_eq!(&*pod.owner.unwrap().kind, "PyTorchJob");
        assert_eq!((pod.wrapper.as_deref(), pod.pod_set.as_deref()), (Some("job"), Some("job-1")));
        assert_eq!((pod.workload.as_deref(), pod.index), (Some("appwrapper-job-12345"), Some(2)));
        assert_eq!((pod.gates, pod.containers), (vec![names::GATE.into()], vec!["pytorch".into()]));
        assert_eq!((pod.unschedulable, pod.node), (None, None));
    }

    #[test]
    fn the_pods_of_a_job_set_are_ranked_across_its_jobs() {
        let labels =
            json!({"jobset.sigs.k8s.io/job-index": "2", "batch.kubernetes.io/job-completion-index": "1"});
        assert_eq!(
            pod(json!({"metadata": {"labels": labels, "annotations": {PODS_PER_JOB: "4"}}})).index,
            Some(9)
        );
    }

    #[test]
    fn a_pod_is_pinned_only_if_every_term_names_the_node() {
        let named =
            |node| json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]});
        let pinned = |terms: Value| {
            let required =
                json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}});
            pod(json!({"spec": {"affinity": {"nodeAffinity": required}}})).pinned_to
        };
        assert_eq!(pinned(json!([named("a"), named("a")])).as_deref(), Some("a"));
        assert_eq!(pinned(json!([named("a"), named("b")])), None);
        assert_eq!(pinned(json!([named("a"), {}])), None);
    }

    #[test]
    fn a_resize_takes_the_larger_size_unless_it_is_infeasible() {
        let cpus = |wanted: &str, conditions: Value| {
            let resized = pod(json!({
                "spec": {"containers": [{"name": "a", "resources": {"requests": {"cpu": wanted}}}]},
                "status": {"conditions": conditions,
                           "containerStatuses": [{"name": "a", "resources": {"requests": {"cpu": "4"}}}]},
            }));
            resized.requests.get("cpu")
        };
        assert_eq!(cpus("2", json!([])), Amount::from_units(4));
        assert_eq!(cpus("8", json!([])), Amount::from_units(8));
        assert_eq!(
            cpus("8", json!([{"type": "PodResizePending", "reason": "Infeasible"}])),
            Amount::from_units(4)
        );
    }

    #[test]
    fn only_the_clusters_faults_are_disruptions() {
        let disruption = |status: Value| pod(json!({"status": status})).disruption;
        let target = json!({"type": "DisruptionTarget", "status": "True", "reason": "EvictionByEvictionAPI"});
        assert_eq!(disruption(json!({"conditions": [target]})).as_deref(), Some("EvictionByEvictionAPI"));
        assert!(disruption(json!({"reason": "OutOfnvidia.com/gpu"})).is_some());
        assert!(disruption(json!({"reason": "Evicted", "message": "The node was low on memory"})).is_some());
        assert_eq!(disruption(json!({"reason": "Evicted", "message": "exceeded its storage limit"})), None);
        assert_eq!(disruption(json!({"reason": "DeadlineExceeded"})), None);
    }

    #[test]
    fn a_drain_comes_too_late_only_for_a_pod_whose_end_had_been_reported() {
        let target = json!({"type": "DisruptionTarget", "status": "True", "reason": "EvictionByEvictionAPI", "lastTransitionTime": "2026-01-01T00:00:09Z"});
        let ended = json!({"name": "main", "state": {"terminated": {"exitCode": 0, "finishedAt": "2026-01-01T00:00:08Z"}}});
        let version = |phase: &str, grace: u32| {
            let status = json!({"phase": phase, "conditions": [target], "containerStatuses": [ended]});
            pod(json!({"metadata": {"deletionGracePeriodSeconds": grace}, "status": status}))
        };
        let mut last = version("Succeeded", 0);
        assert!(last.has_succeeded() && version("Succeeded", 30).disruption.is_some());
        last.follow(&version("Running", 30));
        assert!(last.disruption.is_some());
    }

    #[test]
    fn a_pod_has_succeeded_only_if_it_ended_before_anyone_stopped_it() {
        let version = |phase: &str, grace: Option<u32>| {
            pod(json!({"metadata": {"deletionGracePeriodSeconds": grace}, "status": {"phase": phase}}))
        };
        let last = |versions: &[Pod]| {
            let follow = |earlier: Pod, mut later: Pod| {
                later.follow(&earlier);
                later
            };
            versions.iter().cloned().reduce(follow).unwrap()
        };
        let (collected, stopped) = (version("Succeeded", Some(0)), version("Succeeded", Some(30)));
        assert!(last(&[version("Succeeded", None), collected.clone()]).has_succeeded());
        assert!(!last(&[version("Running", Some(30)), stopped.clone(), collected]).has_succeeded());
        assert!(!stopped.has_succeeded());
    }

    #[test]
    fn a_drain_does_not_disrupt_a_pod_that_had_finished() {
        let evicted_at = |time: &str| {
            let target = json!({
                "type": "DisruptionTarget", "status": "True", "reason": "EvictionByEvictionAPI", "lastTransitionTime": time,
            });
            let ended = json!({"state": {"terminated": {"finishedAt": "2026-01-01T00:00:05Z"}}});
            pod(
                json!({"status": {"phase": "Succeeded", "conditions": [target], "containerStatuses": [ended]}}),
            )
        };
        assert!(evicted_at("2026-01-01T00:00:09Z").has_succeeded());
        assert!(!evicted_at("2026-01-01T00:00:04Z").has_succeeded());
    }

    #[test]
    fn exits_and_restarts_include_init_containers() {
        let ended = |code| json!({"terminated": {"exitCode": code, "startedAt": null, "finishedAt": "2026-01-01T00:00:09Z"}});
        let pod = pod(json!({"status": {
            "phase": "Failed",
            "initContainerStatuses": [{"name": "fetch", "restartCount": 2, "state": ended(0)}],
            "containerStatuses": [{"name": "pytorch", "restartCount": 1, "state": ended(137)}],
        }}));
        assert_eq!((pod.phase, pod.restarts), (PodPhase::Failed, 3));
        assert_eq!(
            pod.exits.iter().map(|exit| (exit.init, exit.code)).collect::<Vec<_>>(),
            [(true, 0), (false, 137)]
        );
    }
}
