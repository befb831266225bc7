//! Small traces whose outcome can be worked out by hand, through the real scheduler.

mod goodput;

use super::summary::Seconds;
use super::*;
use crate::model::Span;
use crate::{translate, yaml};

const COLUMNS: &str = "job_id,submission_time,duration,num_gpu,queue,priority,time_limit,preemptible,checkpoint_interval,notice";

fn cluster(count: u32, gpus_each: u32, policy: Policy) -> Blueprint {
    Blueprint { nodes: Some(MadeUpNodes { count, gpus_each }), policy: Some(policy), ..Blueprint::default() }
}

fn try_run(blueprint: Blueprint, rows: &str) -> Result<Summary, String> {
    let trace = Trace::parse(&format!("{COLUMNS}\n{}", rows.replace(' ', "\n")))?;
    let scenario = Scenario::new(blueprint)?;
    Ok(Summary::new("test".into(), &scenario, replay(&trace, &scenario, |_| {})?))
}

/// Rows are separated by spaces.
fn run(blueprint: Blueprint, rows: &str) -> Summary {
    try_run(blueprint, rows).unwrap()
}

fn total_waits(groups: &[summary::Group]) -> Vec<(&str, f64)> {
    groups.iter().map(|group| (group.name.as_str(), group.waits.total_wait_seconds.as_f64())).collect()
}

/// Two teams with 8 GPUs each in one cohort, on two nodes.
fn two_teams() -> Blueprint {
    let team = |name: &str| {
        format!(
            "---
apiVersion: kueue.x-k8s.io/v1beta1
kind: ClusterQueue
metadata: {{name: {name}-quota}}
spec:
  cohort: lab
  preemption: {{reclaimWithinCohort: Any}}
  resourceGroups:
  - coveredResources: [nvidia.com/gpu]
    flavors: [{{name: h100, resources: [{{name: nvidia.com/gpu, nominalQuota: 8}}]}}]
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: LocalQueue
metadata: {{name: main, namespace: {name}}}
spec: {{clusterQueue: {name}-quota}}
"
        )
    };
    let flavor = "{apiVersion: kueue.x-k8s.io/v1beta2, kind: ResourceFlavor, metadata: {name: h100}, spec: {nodeLabels: {gpu: h100}}}";
    let documents = yaml::documents(&format!("{flavor}\n{}{}", team("red"), team("blue"))).unwrap();
    let objects = translate::manifests::events(documents).unwrap();
    Blueprint { objects, policy: None, ..cluster(2, 8, Policy::BestEffort) }
}

#[test]
fn each_strategy_lets_other_jobs_past_a_large_one() {
    let rows = "first,0,100,4,first large,1,10,8,large short,2,50,4,short long,60,500,4,long";
    let waits = |policy| {
        let summary = run(Blueprint { limit_factor: Some(1.0), ..cluster(1, 8, policy) }, rows);
        total_waits(&summary.by_queue).into_iter().map(|(_, wait)| wait).collect::<Vec<_>>()
    };
    // In the order first, large, long, short.
    assert_eq!(waits(Policy::StrictFifo), [0.0, 99.0, 50.0, 108.0]);
    assert_eq!(waits(Policy::BestEffort), [0.0, 559.0, 0.0, 0.0]);
    assert_eq!(waits(Policy::Backfill(Span::zero())), [0.0, 99.0, 50.0, 0.0]);
}

#[test]
fn a_reservation_begins_on_time_though_nothing_else_happens() {
    let rows = "first,0,100,4 large,1,10,8 early,5,10,2 late,40,500,1";
    let summary = run(cluster(1, 8, Policy::Backfill(Span::seconds(30))), rows);
    assert_eq!(total_waits(&summary.by_size), [("1", 70.0), ("2", 0.0), ("4", 0.0), ("8", 99.0)]);
    assert!(summary.warnings[0].starts_with("no job has a time limit"));
}

#[test]
fn strict_fifo_on_one_node_agrees_with_plain_arithmetic() {
    for seed in 0..20 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut rows, mut submitted, mut start, mut expected) = (String::new(), 0, 0, 0);
        let mut running: Vec<(i128, u32)> = Vec::new();
        for _ in 0..60 {
            submitted += random.i128(0..4);
            let (duration, gpus) = (random.i128(0..12), random.u32(1..=16));
            rows += &format!("j,{submitted},{duration},{gpus} ");
            start = start.max(submitted);
            while running.iter().filter(|job| job.0 > start).map(|job| job.1).sum::<u32>() + gpus > 16 {
                start += 1;
            }
            running.push((start + duration, gpus));
            expected += start - submitted;
        }
        let summary = run(cluster(1, 16, Policy::StrictFifo), &rows);
        assert_eq!(summary.waits.total_wait_seconds, Seconds(expected * 1000), "seed {seed}");
    }
}

#[test]
fn a_job_larger_than_a_node_takes_whole_nodes() {
    let summary = run(cluster(2, 8, Policy::BestEffort), "gang,0,3600,12 small,0,3600,1");
    assert_eq!(total_waits(&summary.by_size), [("1", 3600.0), ("12", 0.0)]);
    assert_eq!((summary.gpu_hours, summary.utilisation), (13.0, 13.0 / 32.0));
    assert_eq!(summary.utilisation_while_jobs_wait, Some(0.75));
    assert_eq!(summary.timeline(7_200_000, 4, |load| load.running_gpus), [12.0, 12.0, 1.0, 1.0]);
}

#[test]
fn room_is_taken_through_both_delays() {
    let delays = Delays { start: Span::seconds(10), stop: Span::seconds(3) };
    let blueprint = Blueprint { delays, limit_factor: Some(1.0), ..cluster(1, 8, Policy::BestEffort) };
    let summary = run(blueprint, "a,0,100,8,a b,0,100,8,b");
    assert_eq!(total_waits(&summary.by_queue), [("a", 10.0), ("b", 123.0)]);
    assert_eq!(summary.timed_out, 0);
}

#[test]
fn a_job_is_stopped_at_its_time_limit() {
    let summary = run(cluster(1, 1, Policy::BestEffort), "a,0,7200,1,a,0,3600 b,0,0,1,b");
    assert_eq!((summary.timed_out, summary.gpu_hours), (1, 1.0));
    assert_eq!(total_waits(&summary.by_queue), [("a", 0.0), ("b", 3600.0)]);
}

#[test]
fn a_job_that_can_never_start_is_reported_and_holds_up_nobody() {
    let summary = run(cluster(2, 8, Policy::StrictFifo), "fits,0,10,8 huge,1,10,64 next,2,10,8");
    let [stranded] = &summary.never_started[..] else { panic!("one job never starts") };
    assert_eq!((stranded.line, stranded.job_id.as_str()), (3, "huge"));
    assert_eq!((summary.jobs, summary.waits.total_wait_seconds), (3, Seconds(0)));
    assert!(summary.warnings[0].starts_with("1 of 3 jobs can never start"));
}

#[test]
fn a_borrower_is_preempted_with_notice_and_resumes_where_it_stopped() {
    let summary = run(two_teams(), "borrower,0,100,16,red,,,,,60 owner,40,30,8,blue/main");
    assert_eq!(total_waits(&summary.by_queue), [("blue-quota", 0.0), ("red-quota", 30.0)]);
    assert_eq!((summary.counts.preemptions, summary.makespan_seconds), (1, Seconds(130_000)));
}

#[test]
fn a_queue_that_cannot_be_told_is_named_by_line() {
    for (queue, expected) in
        [("green", "no queue \"green\""), ("main", "several namespaces"), ("", "--queue")]
    {
        let error = try_run(two_teams(), &format!("a,0,1,1,red-quota b,0,1,1,{queue}")).err().unwrap();
        assert!(error.starts_with("line 3: ") && error.contains(expected), "{error}");
        assert!(error.contains("blue/main"), "{error}");
    }
}

#[test]
fn the_page_shows_both_runs_and_keeps_names_as_text() {
    let rows = "a,0,10,8,<script>x</script> <img>,0,10,99";
    let page = page("<b>.csv", &[1, 2].map(|nodes| run(cluster(nodes, 8, Policy::BestEffort), rows)));
    assert!(
        page.contains("&lt;script&gt;")
            && page.contains("&lt;img&gt;")
            && page.contains("<polyline class=\"run-1\"")
    );
    assert!(["<script", "<img", "<b>.csv", "NaN", "http"].iter().all(|text| !page.contains(text)));
}

#[test]
fn two_runs_are_shown_with_their_difference() {
    let runs = [1, 2].map(|nodes| run(cluster(nodes, 8, Policy::BestEffort), "a,0,7200,8,q b,0,72,8,q"));
    let tables = sections(&runs);
    let row = |name: &str| tables[1].1.iter().find(|row| row[0] == name).unwrap()[1..].join(" | ");
    assert_eq!(row("Total wait"), "2.0 h | 0.0 h | -2.0 h (-100%)");
    assert_eq!(row("Jobs"), "2 | 2 | same");
    assert_eq!(tables[3].1[3][..3], ["", "B - A", "same"]);
    assert!(page("", &runs).contains("-60.0 min <small>(-100%)</small>"));
}
