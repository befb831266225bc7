//! What interruptions cost, worked out by hand, and books that balance whatever happens.

use super::*;
use crate::model::Checkpoints;
use crate::simulate::goodput::{Cost, GpuHours};

const HOUR: i64 = 3600;

/// One queue that preempts, on nodes of one GPU.
fn preempting(nodes: u32, training: Training) -> Blueprint {
    Blueprint { preempts: true, training, ..cluster(nodes, 1, Policy::BestEffort) }
}

/// In hours.
fn saving(interval: Option<i64>, notice: Option<i64>) -> Training {
    let checkpoints = Checkpoints { interval: interval.map(Span::hours), notice: notice.map(Span::hours) };
    Training { checkpoints, ..Training::default() }
}

fn elastic(least: f64, most: f64) -> Training {
    let elasticity = Some(Elasticity { least, most, interval: Span::minutes(1) });
    Training { elasticity, ..saving(None, Some(1)) }
}

fn in_minutes(cost: Cost) -> (f64, f64) {
    ((cost.discarded * 60.0).round(), (cost.idle * 60.0).round())
}

fn hours(summary: &Summary) -> f64 {
    summary.makespan_seconds.as_f64() / HOUR as f64
}

#[test]
fn a_victim_loses_what_it_has_not_saved() {
    let rows = "low,0,10h,1,,0 high,18000,1h,1,,1";
    for (training, discarded, makespan) in [
        (saving(None, None), 5.0, 16.0),
        (saving(Some(2), None), 1.0, 12.0),
        (saving(None, Some(1)), 0.0, 11.0),
    ] {
        let summary = run(preempting(1, training), rows);
        assert_eq!((summary.gpu_hours_held.preemption.discarded, hours(&summary)), (discarded, makespan));
        assert_eq!(summary.goodput, Some(11.0 / makespan));
    }
}

#[test]
fn a_save_on_notice_holds_the_preemptor_up_and_must_fit_the_queues_longest_notice() {
    for (save, cost, wait) in [(4, (0.0, 4.0 + 2.0), 240.0), (6, (300.0, 5.0 + 2.0), 300.0)] {
        let times = (Span::minutes(save), Span::minutes(2));
        let training = Training { save_time: times.0, restart_time: times.1, ..saving(None, Some(1)) };
        let summary = run(preempting(1, training), "low,0,10h,1,low,0 high,18000,1h,1,high,1");
        assert_eq!(in_minutes(summary.gpu_hours_held.preemption), cost);
        assert_eq!(total_waits(&summary.by_queue)[0], ("high", wait));
    }
}

#[test]
fn periodic_saves_lengthen_a_run() {
    let training = Training { save_time: Span::minutes(15), ..saving(Some(1), None) };
    let summary = run(preempting(1, training), "a,0,3h,1");
    assert_eq!((summary.gpu_hours_held.checkpoints, hours(&summary)), (0.75, 3.75));

    let too_slow = Training { save_time: Span::hours(1), ..training };
    assert!(try_run(preempting(1, too_slow), "a,0,3h,1").err().unwrap().contains("--checkpoint-cost"));
}

#[test]
fn the_victim_is_the_one_that_loses_least() {
    let rows = "old,0,20h,1,,0 new,7200,20h,1,,0 high,18000,1h,1,,1";
    for (least_loss, discarded) in [(true, 1.0), (false, 3.0)] {
        let mut blueprint = preempting(2, saving(Some(4), None));
        blueprint.settings.least_loss = least_loss;
        assert_eq!(run(blueprint, rows).gpu_hours_held.preemption.discarded, discarded);
    }
}

#[test]
fn a_job_that_is_requeued_at_its_limit_lets_others_run_and_finishes() {
    let slots = |training| {
        let training = Training { requeues_at_limit: true, ..training };
        let blueprint = Blueprint { max_time: Some(Span::hours(3)), ..preempting(1, training) };
        try_run(blueprint, "long,0,5h,1,long other,60,1h,1,other")
    };
    let summary = slots(saving(Some(2), None)).unwrap();
    assert_eq!(
        (summary.timed_out, summary.gpu_hours_held.time_limits.discarded, hours(&summary)),
        (0, 1.0, 7.0)
    );
    assert_eq!(total_waits(&summary.by_queue)[1], ("other", (3 * HOUR - 60) as f64));
    assert_eq!(hours(&slots(saving(None, Some(1))).unwrap()), 6.0);
    assert!(slots(saving(None, None)).err().unwrap().starts_with("line 2: gave up"));
}

#[test]
fn an_elastic_gang_starts_small_grows_and_shrinks_for_a_newcomer() {
    // Of 16 pod-hours it does 2 by the first hour, 4 by the second, 3 by the third, and the rest with 4 pods.
    let summary = run(preempting(4, elastic(0.5, 1.0)), "a,0,1h,1,,1 b,0,1h,1,,1 gang,0,4h,4 c,7200,1h,1");
    assert_eq!((summary.counts.growths, summary.counts.shrinks, summary.counts.preemptions), (2, 1, 0));
    assert_eq!((hours(&summary), summary.goodput), (4.75, Some(1.0)));
}

#[test]
fn a_gang_that_keeps_growing_waits_for_more_to_come_free() {
    // A node comes free every two minutes. The waits are 1, 1, 2, 4 and 8 minutes.
    let others: String = (1..=8).map(|nth| format!("other,0,{},1,,1 ", nth * 120)).collect();
    let summary = run(preempting(9, elastic(0.1, 1.0)), &format!("{others}gang,0,4h,9"));
    assert_eq!(summary.counts.growths, 5);
}

#[test]
fn a_crash_costs_its_pause_and_a_lost_node_the_time_to_notice_it() {
    let run_with = |faults| run(Blueprint { faults, ..preempting(9, saving(Some(1), None)) }, "a,0,100d,1");
    let crashes = Faults { crash_mtbf: Some(Span::days(2)), ..Faults::default() };
    let paused = run_with(Faults { retry_pause: Some(Span::minutes(1)), ..crashes });
    assert!((30..70).contains(&paused.counts.crashes), "{}", paused.counts.crashes);
    assert_eq!(in_minutes(paused.gpu_hours_held.faults).1, paused.counts.crashes as f64);
    assert!(in_minutes(run_with(crashes).gpu_hours_held.faults).1 <= 1.0);

    let (repair_time, lost_node_delay) = (Span::hours(1), Span::seconds(10));
    let lost = run_with(Faults {
        node_mtbf: Some(Span::days(10)),
        repair_time,
        lost_node_delay,
        ..Faults::default()
    });
    let (discarded, stalls) = in_minutes(lost.gpu_hours_held.faults);
    assert!((60..120).contains(&lost.counts.node_failures), "{}", lost.counts.node_failures);
    assert!(
        0.0 < stalls && stalls < 25.0 && 0.0 < discarded && discarded < stalls * 60.0,
        "{discarded} {stalls}"
    );
}

fn random_blueprint(random: &mut fastrand::Rng) -> Blueprint {
    let mut minutes =
        |range: std::ops::Range<i64>| Some(Span::minutes(random.i64(range))).filter(|_| random.u8(..4) > 0);
    let checkpoints =
        Checkpoints { notice: minutes(0..6), interval: minutes(10..40).or(Some(Span::minutes(20))) };
    let [save_time, restart_time, repair_time] =
        [0..4, 0..4, 0..90].map(|range| minutes(range).unwrap_or_default());
    let elasticity = minutes(0..9).map(|interval| Elasticity { least: 0.5, most: 2.0, interval });
    let (node_mtbf, crash_mtbf) = (minutes(200..900), minutes(200..900));
    Blueprint {
        max_time: minutes(60..200),
        preempts: true,
        urgent_share: 0.3,
        seed: random.u64(..),
        delays: Delays { start: Span::seconds(random.i64(0..20)), stop: Span::seconds(random.i64(0..9)) },
        training: Training { checkpoints, save_time, restart_time, requeues_at_limit: true, elasticity },
        faults: Faults { node_mtbf, crash_mtbf, repair_time, ..Faults::default() },
        ..cluster(
            6,
            4,
            random.choice([Policy::StrictFifo, Policy::BestEffort, Policy::Backfill(Span::zero())]).unwrap(),
        )
    }
}

#[test]
fn whatever_happens_all_work_is_kept_once_and_no_gpu_is_used_twice() {
    let mut setbacks = [0; 5];
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut rows, mut work) = (String::new(), 0.0);
        for _ in 0..30 {
            let (seconds, gpus) = (random.u32(0..20_000), random.choice([1, 2, 4, 8, 12, 16]).unwrap());
            rows += &format!("j,{},{seconds},{gpus} ", random.u32(..150_000));
            work += f64::from(seconds * gpus) / HOUR as f64;
        }
        let summary =
            try_run(random_blueprint(&mut random), &rows).unwrap_or_else(|why| panic!("seed {seed}: {why}"));
        let held: GpuHours = summary.gpu_hours_held;
        assert_eq!((summary.never_started.len(), summary.timed_out), (0, 0), "seed {seed}");
        assert!((held.useful - work).abs() < 1e-6, "seed {seed}: {work} {held:?}");
        let discarded: f64 = held.losses().iter().map(|(_, cost)| cost.discarded).sum();
        assert!((held.useful + held.checkpoints + discarded - summary.gpu_hours).abs() < 1e-3, "seed {seed}");
        assert!(summary.samples.iter().all(|sample| sample.load.running_gpus <= 24), "seed {seed}");
        let counts = summary.counts;
        let seen = [counts.preemptions, counts.shrinks, counts.growths, counts.node_failures, counts.crashes];
        setbacks.iter_mut().zip(seen).for_each(|(sum, count)| *sum += count);
    }
    assert!(setbacks.iter().all(|sum| *sum > 100), "{setbacks:?}");
}
