//! muster's model of kube-scheduler against the real one, on seeded random clusters and gangs.
//!
//! kube-scheduler must bind every pod that muster places, and must refuse every single pod for which muster
//! finds no room.

mod case;

use std::collections::{BTreeMap, BTreeSet};

use self::case::{Case, DEVICE_CLASS, DRIVER, OTHER, TEAM};
use crate::harness::*;

/// So many share a control plane, which is thrown away afterwards.
const BATCH: usize = 100;
const JOB_NAME: &str = "/metadata/labels/training.kubeflow.org~1job-name";

#[test]
fn kube_scheduler_binds_what_muster_places_and_refuses_what_it_refuses() {
    let range = std::env::var("MUSTER_SEEDS").unwrap_or(format!("0..{BATCH}"));
    let (from, to) = range.split_once("..").expect("MUSTER_SEEDS is a range, such as 0..2000");
    let seeds: Vec<u64> = (from.parse().unwrap()..to.parse().unwrap()).collect();
    let mut tally = BTreeMap::<_, Vec<u64>>::new();
    for batch in seeds.chunks(BATCH) {
        compare(batch).into_iter().for_each(|(verdict, seed)| tally.entry(verdict).or_default().push(seed));
        println!("{:?}", BTreeMap::from_iter(tally.iter().map(|(verdict, seeds)| (verdict, seeds.len()))));
    }
    let faults = [Verdict::NotBound, Verdict::RoomWasMissed].map(|fault| tally.get(&fault));
    assert_eq!(faults, [None, None], "seeds that were not bound, and seeds whose room was missed");
    if seeds.len() >= BATCH {
        assert!([Verdict::Bound, Verdict::BothRefuse].iter().all(|it| tally[it].len() > seeds.len() / 20));
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Verdict {
    Bound,
    /// kube-scheduler cannot say whether a gang fits.
    GangWaits,
    BothRefuse,
    /// It binds the pod to a node, and not once the pod is pinned to that node, as muster's are.
    RefusedOncePinned,
    /// It binds the pod to a node to which its volumes cannot be attached.
    CouldNotStart,
    NotBound,
    RoomWasMissed,
}

fn compare(seeds: &[u64]) -> Vec<(Verdict, u64)> {
    let w = set_up();
    let (team, cases) = (w.in_namespace(TEAM), Vec::from_iter(seeds.iter().map(|seed| Case::new(*seed))));
    each(&cases, |case| case.create(&w));
    until("ready-made volumes are taken up", || {
        w.list("PersistentVolume").iter().all(|it| it.phase() != "Pending")
    });
    keeps("muster catches up", || w.controller().is_ready());
    each(&cases, |case| _ = team.create(case.job()));

    let (mut workloads, mut pods) = (BTreeMap::new(), Vec::new());
    settle(&w, || {
        let of_job = |it: Value| (it.text("/metadata/ownerReferences/0/name").to_owned(), it);
        (workloads, pods) = (team.list("Workload").into_iter().map(of_job).collect(), team.list("Pod"));
        let is_open = |case: &&Case| match workloads.get(&case.name) {
            Some(workload) if workload.holds("QuotaReserved") => bound(&pods, case) < case.pods,
            workload => workload.is_none_or(|it| !it.holds(WAITING)),
        };
        cases.iter().filter(is_open).count()
    });
    let (mut verdicts, mut refused) = (Vec::new(), Vec::new());
    for case in &cases {
        let workload = &workloads[&case.name];
        let sets = workload.items("/status/admission/podSetAssignments");
        let was_placed = sets.iter().all(|set| set["topologyAssignment"].is_object())
            && workload["status"]["schedulingStats"].is_null();
        match workload.holds(WAITING) && workload["status"]["schedulingStats"].is_null() {
            true if case.pods > 1 => verdicts.push((Verdict::GangWaits, case.seed)),
            true => refused.push(case),
            false if was_placed && bound(&pods, case) == case.pods => {
                verdicts.push((Verdict::Bound, case.seed))
            }
            false => {
                let own = pods.iter().filter(|pod| pod.text(JOB_NAME) == case.name);
                let states = own.map(|pod| format!("{} {}", pod.node(), pod.message("PodScheduled")));
                println!("{case}\n{}\n{:#?}", workload["status"], Vec::from_iter(states));
                verdicts.push((Verdict::NotBound, case.seed));
            }
        }
    }

    each(&refused, |case| team.delete("PyTorchJob", &case.name));
    let nodes = schedule(&w, Vec::from_iter(refused.iter().map(|case| case.pod(None))));
    for (case, node) in refused.iter().zip(nodes) {
        let verdict = if node.is_empty() {
            Verdict::BothRefuse
        } else if cannot_attach(&w, &case.name, &node) {
            Verdict::CouldNotStart
        } else if case.has_min_domains() && {
            team.delete("Pod", &case.name);
            schedule(&w, vec![case.pod(Some(&node))]) == [""]
        } {
            Verdict::RefusedOncePinned
        } else {
            println!("{case}\nbound to {node}, but: {}", workloads[&case.name].message(WAITING));
            Verdict::RoomWasMissed
        };
        verdicts.push((verdict, case.seed));
    }
    verdicts
}

/// Whether a bound pod takes its node past the attach limit, or has a volume that is another node's alone.
fn cannot_attach(w: &World, pod: &str, node: &str) -> bool {
    let team = w.in_namespace(TEAM);
    let claims = |pod: &Value| {
        let shared = |volume: &Value| volume["persistentVolumeClaim"]["claimName"].as_str().map(String::from);
        Vec::from_iter(pod.items("/spec/volumes").iter().map(|it| shared(it).unwrap_or(pod.uid().into())))
    };
    let (here, elsewhere): (Vec<_>, Vec<_>) = team.list("Pod").into_iter().partition(|it| it.node() == node);
    let attached = BTreeSet::from_iter(here.iter().flat_map(claims)).len() as u64;
    let is_taken = |claim: &String| {
        team.get("PersistentVolumeClaim", claim).text("/spec/accessModes/0") == "ReadWriteOnce"
            && elsewhere.iter().any(|other| claims(other).contains(claim))
    };
    w.get("CSINode", node)["spec"]["drivers"][0]["allocatable"]["count"]
        .as_u64()
        .is_some_and(|most| attached > most)
        || claims(&team.get("Pod", pod)).iter().any(is_taken)
}

/// With no kubelet, and no deadline that would hide a pod that is not bound.
fn set_up() -> World {
    // Having evicted a pod for that pod's own anti-affinity, kube-scheduler does not try again until this has passed.
    let retry = "--scheduler-flag=--pod-max-in-unschedulable-pods-duration=5s";
    let w = World::custom(|sandbox| _ = sandbox.args(["--no-kubelet", retry]));
    let config = json!({
        "apiVersion": "muster.dev/v1", "kind": "Configuration", "bindDeadline": "1h",
        "appwrapper": {"faultTolerance": {"admissionGracePeriod": "1h", "warmupGracePeriod": "1h"}},
        "resources": {"deviceClassMappings": [{"name": GPU, "deviceClassNames": [DEVICE_CLASS]}]},
    });
    w.add_controller(&["--config", &w.file("config.yaml", config.to_string())]);
    let selectors = json!([{"cel": {"expression": format!("device.driver == '{DRIVER}'")}}]);
    w.create(object("DeviceClass", DEVICE_CLASS, json!({"selectors": selectors})));
    w.create(object("PriorityClass", "spare", Value::Null).with(json!({"value": -10})));
    w.create(object("ResourceFlavor", "any", json!({})));
    let queue = w.create(w.cluster_queue("all", &[("any", 100_000)]));
    [TEAM, OTHER].into_iter().for_each(|name| _ = w.create(object("Namespace", name, json!({}))));
    w.in_namespace(TEAM).create(object("LocalQueue", "default-queue", json!({"clusterQueue": queue.name()})));
    w
}

fn each<T: Sync>(all: &[T], work: impl Fn(&T) + Sync) {
    std::thread::scope(|scope| {
        all.chunks(all.len().div_ceil(4).max(1))
            .for_each(|part| _ = scope.spawn(|| part.iter().for_each(&work)));
    });
}

fn bound(pods: &[Value], case: &Case) -> u32 {
    pods.iter().filter(|pod| pod.text(JOB_NAME) == case.name && !pod.node().is_empty()).count() as u32
}

/// Creates pods that no queue holds. Returns the node of each, or nothing for one that kube-scheduler refuses.
fn schedule(w: &World, pods: Vec<Value>) -> Vec<String> {
    let (team, mut all) = (w.in_namespace(TEAM), BTreeMap::new());
    each(&pods, |pod| _ = team.create(pod.clone()));
    let is_open = |pod: &Value| {
        pod.node().is_empty()
            && (pod.reason("PodScheduled") != "Unschedulable"
                || pod.message("PodScheduled").contains("waiting for")
                || !pod.text("/status/nominatedNodeName").is_empty())
    };
    settle(w, || {
        all = team.list("Pod").into_iter().map(|pod| (pod.name().to_owned(), pod)).collect();
        pods.iter().filter(|pod| is_open(&all[pod.name()])).count()
    });
    let undecided = Vec::from_iter(pods.iter().map(|pod| &all[pod.name()]).filter(|pod| is_open(pod)));
    assert!(undecided.is_empty(), "kube-scheduler has not decided: {undecided:?}");
    pods.iter().map(|pod| all[pod.name()].node().to_owned()).collect()
}

/// Plays the provisioner until `open` has stayed at 0 for a few looks, or at more for many.
fn settle(w: &World, mut open: impl FnMut() -> usize) {
    let (mut last, mut looks) = (usize::MAX, 0);
    while looks < if last == 0 { 2 } else { 60 } {
        std::thread::sleep(std::time::Duration::from_millis(1500));
        for claim in w.in_namespace(TEAM).list("PersistentVolumeClaim") {
            let node = claim.text("/metadata/annotations/volume.kubernetes.io~1selected-node");
            if !node.is_empty() && claim.text("/spec/volumeName").is_empty() {
                w.try_create(case::provisioned(&claim, &w.get("Node", node)));
            }
        }
        let now = open();
        (last, looks) = (now, if now == last { looks + 1 } else { 0 });
    }
}
