use serde::Deserialize;

use super::*;
use crate::api::kueue::{AdmissionCheckState, BLOCKED_ON_GATES, CheckState, MULTIKUEUE};
use crate::api::write::Verb;
use crate::model::Cause;

fn at(seconds: i64) -> Time {
    Time::UNIX_EPOCH + Span::seconds(seconds)
}

fn workload(true_conditions: &[&str], patch: Value) -> Workload {
    let condition = |kind: &&str| json!({"type": kind, "status": "True", "reason": "Quota", "message": "full", "lastTransitionTime": at(0)});
    let admission = true_conditions.contains(&"QuotaReserved").then(|| json!({"clusterQueue": "q"}));
    let mut object = json!({
        "metadata": {"name": "w", "namespace": "lab", "uid": "u"},
        "spec": {"queueName": "q", "podSets": [{"name": "main", "count": 1, "template": {}}]},
        "status": {"conditions": Value::from_iter(true_conditions.iter().map(condition))},
    });
    json_patch::merge(&mut object, &json!({"status": {"admission": admission}}));
    json_patch::merge(&mut object, &patch);
    Workload::deserialize(object).unwrap()
}

fn offered() -> Workload {
    workload(&["QuotaReserved"], json!({"status": {"nominatedClusterNames": ["east", "west"]}}))
}

fn sent_east() -> Workload {
    workload(&["QuotaReserved", "Admitted"], json!({"status": {"clusterName": "east"}}))
}

fn copy(true_conditions: &[&str], ticket: &str) -> Workload {
    let gated = json!({"metadata": {"annotations": {names::TICKET: ticket}}, "spec": {"preemptionGates": [{"name": MULTIKUEUE}]}});
    workload(true_conditions, gated)
}

fn job(annotations: Value) -> Job {
    let template = json!({"spec": {"containers": [{"name": "main", "image": "x"}]}});
    let metadata = json!({"name": "j", "namespace": "lab", "uid": "j", "annotations": annotations});
    let spec = json!({"managedBy": MULTIKUEUE, "suspend": false, "template": template});
    Job::of_value(&json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}))
        .unwrap()
}

fn site<'a>(name: &'a str, copy: Option<&'a Workload>) -> Site<'a> {
    Site {
        name,
        server: name,
        link: Link::Live,
        exists: true,
        is_lost: false,
        serves: true,
        copy,
        jobs: Vec::new(),
        refusal: None,
    }
}

fn routed(workload: &Workload, job: &Job, sites: &[Site], seconds: i64) -> Route {
    let state = if workload.cluster().is_some() { CheckState::Ready } else { CheckState::Pending };
    let (check, config) = (AdmissionCheckState { state, ..Default::default() }, Config::default());
    route(
        &Local { workload, job: Some(job), config: &config },
        Some(&check),
        sites,
        true,
        &mut Clock::new(at(seconds)),
    )
}

fn writes(workload: &Workload, site: &Site) -> Vec<(Verb, String, Value)> {
    let (job, config) = (job(json!({})), Config::default());
    let all = copies::step(
        Some(&Local { workload, job: Some(&job), config: &config }),
        site,
        &mut Clock::new(at(1)),
    );
    all.into_iter().map(|write| (write.verb, write.target.kind.name, write.body)).collect()
}

#[test]
fn a_job_is_made_only_where_its_stored_workload_says_and_its_copy_is_admitted() {
    let admitted = copy(&["QuotaReserved", "Admitted"], "u/0");
    assert_eq!(writes(&offered(), &site("east", Some(&admitted))), []);
    assert_eq!(writes(&sent_east(), &site("east", Some(&copy(&[], "u/0")))), []);
    let [(Verb::Create, _, made)] = &writes(&sent_east(), &site("east", Some(&admitted)))[..] else {
        panic!()
    };
    assert_eq!(made["metadata"]["labels"][names::PREBUILT], "w");
    assert_eq!((&made["spec"]["managedBy"], &made["spec"]["suspend"]), (&Value::Null, &json!(true)));
    assert!(matches!(writes(&sent_east(), &site("west", Some(&admitted)))[..], [(Verb::Delete, ..)]));
}

#[test]
fn the_admission_of_an_earlier_round_counts_for_nothing() {
    let stale = copy(&["QuotaReserved", "Admitted"], "u/7");
    let sites = [site("east", Some(&stale)), site("west", None)];
    assert_eq!(routed(&offered(), &job(json!({})), &sites, 1).cluster, None);
    assert!(matches!(writes(&offered(), &sites[0])[..], [(Verb::Delete, ..)]));
    let [(Verb::Create, _, made)] = &writes(&offered(), &sites[1])[..] else { panic!() };
    assert_eq!(made["spec"]["preemptionGates"], json!([{"name": MULTIKUEUE}]));
}

#[test]
fn one_cluster_may_preempt_once_the_others_have_had_time_to_show_room() {
    let (eager, silent) = (copy(&[BLOCKED_ON_GATES, names::WAITING], "u/0"), copy(&[], "u/0"));
    let favoured = |west, seconds| {
        let sites = [site("east", Some(&eager)), site("west", Some(west))];
        routed(&offered(), &job(json!({})), &sites, seconds).dispatch.favoured
    };
    assert_eq!(favoured(&silent, 1), None);
    assert_eq!(favoured(&silent, 4).as_deref(), Some("east"));
    assert_eq!(favoured(&eager, 1).as_deref(), Some("east"));
    assert_eq!(favoured(&copy(&["QuotaReserved", "Admitted"], "u/0"), 4), None);
}

#[test]
fn a_cluster_that_does_not_use_its_turn_to_preempt_makes_way_for_the_next() {
    let (mut stored, mut turns) = (offered(), Vec::new());
    for seconds in (1..1000).step_by(10) {
        let round = stored.dispatch().map_or(0, |it| it.round);
        let eager = copy(&[BLOCKED_ON_GATES, names::WAITING], &format!("u/{round}"));
        let sites = [site("east", Some(&eager)), site("west", Some(&eager))];
        let dispatch = routed(&stored, &job(json!({})), &sites, seconds).dispatch;
        turns.extend(dispatch.favoured.clone());
        stored.status.as_mut().unwrap().dispatch = Some(dispatch);
    }
    turns.dedup();
    assert_eq!(turns, ["east", "west", "east", "west"]);
}

#[test]
fn a_job_gives_its_quota_back_only_if_no_cluster_could_ever_run_it() {
    let (full, mut small) = (copy(&[names::WAITING], "u/0"), copy(&[names::WAITING], "u/0"));
    small.status.as_mut().unwrap().conditions[0].reason = "Never".into();
    let outcome = |west, seconds| {
        let route = routed(&offered(), &job(json!({})), &[site("east", Some(&small)), west], seconds);
        (route.state, route.dispatch.is_hopeless)
    };
    let down = Site { link: Link::Down { since: at(0), why: "silence".into() }, ..site("west", None) };
    assert_eq!(outcome(site("west", Some(&small)), 40), (CheckState::Retry, true));
    for (west, seconds) in [
        (site("west", Some(&small)), 5),
        (site("west", Some(&full)), 40),
        (site("west", None), 40),
        (down, 40),
    ] {
        assert_eq!(outcome(west, seconds), (CheckState::Pending, false));
    }
}

#[test]
fn an_unreachable_cluster_keeps_its_job_unless_someone_says_otherwise() {
    let down = |is_lost| Site {
        link: Link::Down { since: at(0), why: "silence".into() },
        is_lost,
        ..site("east", None)
    };
    let (usual, movable) = (job(json!({})), job(json!({names::MOVE_IF_UNREACHABLE: "true"})));
    let kept = routed(&sent_east(), &usual, &[down(false)], 1_000_000);
    assert_eq!((kept.state, kept.stall.unwrap().cause), (CheckState::Ready, Cause::Unreachable));
    assert_eq!(routed(&sent_east(), &usual, &[down(true)], 1).state, CheckState::Retry);
    assert_eq!(routed(&sent_east(), &movable, &[down(false)], 890).state, CheckState::Ready);
    assert_eq!(routed(&sent_east(), &movable, &[down(false)], 910).state, CheckState::Retry);
}

#[test]
fn another_server_under_the_same_name_does_not_show_that_the_job_has_gone() {
    let mut sent = sent_east();
    sent.status.as_mut().unwrap().dispatch = serde_json::from_value(json!({"server": "old"})).unwrap();
    let route = routed(&sent, &job(json!({})), &[site("east", None)], 60);
    assert_eq!((route.state, route.stall.unwrap().cause), (CheckState::Ready, Cause::Unreachable));
}
