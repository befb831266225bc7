//! The seeded storms, and the story of a seed that fails.

use std::collections::BTreeSet;

use serde_json::Value;

use super::objects::Object;
use super::{Situation, World};

/// `MUSTER_SEEDS=0..5000` runs more.
pub(super) fn asked_seeds() -> Option<std::ops::Range<u64>> {
    let range = std::env::var("MUSTER_SEEDS").ok()?;
    let (from, to) = range.split_once("..").expect("MUSTER_SEEDS is FROM..TO");
    Some(from.parse().unwrap()..to.parse().unwrap())
}

pub(super) fn describe(object: &Value) -> String {
    let conditions = || object.items("/status/conditions").iter().filter(|each| each["status"] == "True");
    let marks = [
        (object.is_terminating(), "terminating"),
        (object.is_gated(), "gated"),
        (object["spec"]["unschedulable"] == true, "cordoned"),
        (object.items("/spec/taints").len() > 1, "tainted"),
        (object["spec"]["suspend"] == true || object["spec"]["runPolicy"]["suspend"] == true, "suspended"),
        (object["spec"]["active"] == false, "inactive"),
    ];
    let marks = marks.iter().filter(|(holds, _)| *holds).map(|(_, mark)| mark.to_string());
    let reasons = conditions().map(|each| match (each.text("/type"), each.text("/reason")) {
        (kind, reason) if reason.is_empty() || reason.ends_with(kind) => kind.to_owned(),
        (kind @ ("Evicted" | "muster.dev/Waiting"), _) => format!("{kind}({:.70})", each.text("/message")),
        (kind, reason) => format!("{kind}:{reason}"),
    });
    let attempt = object.items("/status/attempts").last().map_or("", |attempt| attempt.text("/message"));
    let texts = [object.uid(), object.phase(), object.pin(), object.text("/status/completedIndexes")];
    let words = texts.map(String::from).into_iter().chain(marks).chain(reasons).chain([attempt.into()]);
    words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ")
}

/// One line for each change to the cluster, and to the objects of the job that `rule` names.
pub(super) fn story(world: &World, rule: &str) -> String {
    let job =
        rule.find("job-").filter(|_| !rule.contains("booked twice")).map_or("job-", |at| &rule[at..at + 6]);
    let plans = world.plans.iter().filter(|plan| plan.name.contains(job)).map(|plan| format!("{plan:?}\n"));
    let lines = world.history.iter().flatten().filter_map(|(leader, actor, change)| {
        let (kind, _, name) = &change.key;
        let [old, new] = [&change.before, &change.after].map(|object| object.as_deref());
        let state = match new {
            _ if name.contains("job-") && (kind == "Service" || !name.contains(job)) => return None,
            None => "gone".into(),
            Some(new) if name.contains(job) || kind == "Node" || kind == "Pod" => describe(new),
            Some(new) if old.is_some_and(|old| old["status"] != new["status"]) => return None,
            Some(new) => format!("{} {}", describe(new), new.get("spec").unwrap_or(&new["value"])),
        };
        let leader = leader.map_or("-".into(), |number| number.to_string());
        Some(format!("{} {leader} {actor:?} {kind} {name} {state}\n", change.at.format("%T%.3f")))
    });
    plans.chain(lines).collect()
}

#[test]
fn no_storm_makes_muster_break_a_rule() {
    let (seeds, mut met) = (asked_seeds().unwrap_or(0..20), BTreeSet::new());
    let tells_story = seeds.end == seeds.start + 1;
    let run = |seed| {
        let mut world = World::new(seed, tells_story);
        let outcome = world.run();
        met.append(&mut world.met);
        let rule = outcome.err()?;
        if tells_story {
            println!("{}", story(&world, &rule));
        }
        Some(format!("seed {seed}, at {}: {rule}", world.api.now.format("%T")))
    };
    let broken: Vec<String> = seeds.filter_map(run).collect();
    assert!(broken.is_empty(), "MUSTER_SEEDS with one seed tells its story:\n{}", broken.join("\n"));
    if asked_seeds().is_none() {
        assert_eq!(met, Situation::ALL.into());
    }
}

#[test]
fn a_seed_replays_exactly() {
    let history = |seed| {
        let mut world = World::new(seed, true);
        let _ = world.run();
        world.history
    };
    let first = history(1);
    assert!(first == history(1) && first != history(2));
}
