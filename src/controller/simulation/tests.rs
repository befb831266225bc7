use serde_json::Value;

use super::World;
use super::objects::Object;

/// `MUSTER_SEEDS=0..5000` runs more.
fn seeds() -> std::ops::Range<u64> {
    let asked = std::env::var("MUSTER_SEEDS").ok().map(|range| {
        let (from, to) = range.split_once("..").expect("MUSTER_SEEDS is FROM..TO");
        from.parse().unwrap()..to.parse().unwrap()
    });
    asked.unwrap_or(0..30)
}

/// One line for each change to the nodes, and to the objects of the job that `rule` names.
pub(super) fn story(world: &World, rule: &str) -> String {
    let job = rule
        .split_once("job-")
        .filter(|_| !rule.contains("booked twice"))
        .map(|(_, rest)| format!("job-{}", &rest[..1]));
    let describe = |object: &Value| {
        let conditions = object.items("/status/conditions").iter().filter(|each| each["status"] == "True");
        let conditions: Vec<_> =
            conditions.map(|each| format!("{}:{}", each.text("/type"), each.text("/reason"))).collect();
        let marks = [
            (object.is_terminating(), "terminating"),
            (object.is_gated(), "gated"),
            (object["spec"]["unschedulable"] == true, "cordoned"),
        ];
        let marks: Vec<_> = marks.iter().filter(|(holds, _)| *holds).map(|(_, mark)| mark).collect();
        let attempt = object.items("/status/attempts").last().map_or("", |attempt| attempt.text("/message"));
        let evicted = object
            .items("/status/conditions")
            .iter()
            .find(|it| it["type"] == "Evicted" && it["status"] == "True");
        format!(
            "{} {} {} {marks:?} {conditions:?} {attempt} {}",
            object.phase(),
            object.pin(),
            object.items("/spec/taints").len(),
            evicted.map_or("", |it| it.text("/message"))
        )
    };
    let lines = world.history.iter().flatten().filter_map(|change| {
        let (kind, _, name) = &change.key;
        let is_told = kind == "Node"
            || (kind != "Service" && job.as_ref().map_or(name.contains("job-"), |job| name.contains(job)));
        let state =
            is_told.then(|| change.after.as_ref().map_or("gone".into(), |object| describe(object)))?;
        Some(format!("{} {kind} {name} {state}\n", change.at.format("%T%.3f")))
    });
    world.plans.iter().map(|plan| format!("{plan:?}\n")).chain(lines).collect()
}

#[test]
fn no_storm_makes_muster_break_a_rule() {
    let run = |seed| {
        let mut world = World::new(seed, seeds().count() == 1);
        let rule = world.run().err()?;
        if seeds().count() == 1 {
            println!("{}", story(&world, &rule));
        }
        Some(format!("seed {seed}, at {}: {rule}", world.api.now.format("%T")))
    };
    let broken: Vec<String> = seeds().filter_map(run).collect();
    assert!(broken.is_empty(), "MUSTER_SEEDS with one seed tells its story:\n{}", broken.join("\n"));
}

#[test]
fn a_seed_replays_exactly() {
    let log = |seed| {
        let mut world = World::new(seed, true);
        let _ = world.run();
        world.history
    };
    assert!(log(1) == log(1) && log(1) != log(2));
}
