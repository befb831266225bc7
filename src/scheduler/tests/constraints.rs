//! Affinity and spread over zones, attach limits, preferences, and pods that only keep nodes warm.

use std::sync::Arc;

use fastrand::Rng;

use super::build::*;
use super::random::for_seeds;
use super::world::World;
use crate::model::*;

const ZONE: &str = "zone";

/// A node of 8 GPUs in the zone of each letter.
fn zones(letters: &str) -> World {
    let mut world = World::new(&[]).team(assertive("a", 800, "all"));
    for (at, zone) in letters.chars().enumerate() {
        world.tell(Event::Node(Node {
            labels: labels(&[(ZONE, &zone.to_string())]),
            ..node(&format!("n{at}"), 8)
        }));
    }
    world
}

fn spread(max_skew: u32) -> PodRule {
    let all_keys = vec![ZONE.into()];
    PodRule::Spread(
        SpreadConstraint { key: ZONE.into(), max_skew, min_domains: 1, all_keys, ..Default::default() }
            .into(),
    )
}

fn near() -> PodRule {
    PodRule::Near(vec![ZONE.into()])
}

/// Its pods are of the app `own`, and have a rule about those of `other`.
fn ruled(job: Workload, own: &str, other: &str, rule: PodRule) -> Workload {
    let mut job = job.app(own, None);
    Arc::make_mut(job.pod_sets[0].identity.as_mut().unwrap()).terms.push(term("a", other, rule));
    job
}

#[test]
fn a_gang_keeps_to_the_tightest_clique_that_holds_it() {
    let mut world = zones("aaabbc");
    world.submit(ruled(job("a/pair", 2, 8), "pair", "pair", near()));
    assert_eq!(world.nodes_of("a/pair"), "n3 n4");
    world.submit(ruled(job("a/four", 4, 8), "four", "four", near()));
    assert!(world.why("a/four").contains("pod affinity over zone"), "{}", world.why("a/four"));
}

#[test]
fn a_job_waits_for_the_pod_that_it_must_be_near() {
    let mut world = zones("ab");
    world.submit(ruled(job("a/job", 1, 1), "train", "cache", near()));
    assert_eq!(world.running(), "");
    world.tell(Event::Occupant(Occupant {
        identity: identity("a", "cache", None),
        ..stranger("cache", "n1", 0)
    }));
    assert_eq!(world.nodes_of("a/job"), "n1");
}

#[test]
fn a_preemptor_clears_the_zone_that_its_spread_needs() {
    let mut world = zones("aab");
    world.run(job("a/low", 1, 8).shaped(on("n2")));
    world.submit(ruled(job("a/high", 2, 8), "high", "high", spread(1)).priority(1));
    world.let_victims_go();
    assert!(world.nodes_of("a/high").contains("n2"), "{}", world.nodes_of("a/high"));
}

#[test]
fn a_node_attaches_no_more_volumes_than_its_limit() {
    let mut world = World::new(&[8]).team(queue("a", 8));
    world.tell(Event::AttachLimits("n0".into(), vec![("disks".into(), 3)]));
    let mounting = |name, pods| {
        job(name, pods, 1).shaped(|shape| {
            shape.volumes.own = vec!["disks".into()];
            shape.volumes.shared = vec![("a/data".into(), "disks".into())];
        })
    };
    world.submit(mounting("a/two", 2));
    world.submit(mounting("a/more", 1));
    assert_eq!(world.running(), "a/two");
    assert!(world.why("a/more").contains("volumes can be attached"), "{}", world.why("a/more"));
    world.finish("a/two");
    assert_eq!(world.running(), "a/more");
}

#[test]
fn a_preference_breaks_ties_and_a_spare_pod_gives_way() {
    let mut world = zones("aba");
    let liked = NodeTerm { labels: Selector::exactly(&labels(&[(ZONE, "b")])), name: vec![] };
    world.submit(job("a/choosy", 1, 8).shaped(|shape| shape.preferences = vec![(1, liked.clone())]));
    assert_eq!(world.nodes_of("a/choosy"), "n1");

    world.tell(Event::Occupant(Occupant { spare: Some(-5), ..stranger("warm", "n0", 8) }));
    // The oracle knows of no pod that gives way.
    world.pods.clear();
    world.submit(job("a/meek", 2, 8).shaped(|shape| shape.displaces_below = i32::MIN));
    world.submit(job("a/bold", 2, 8));
    assert_eq!(world.running(), "a/bold a/choosy");
}

#[test]
fn a_spare_pod_gives_way_to_a_rule_only_on_its_own_node_and_is_no_company_once_evicted() {
    let with_spare = |job: Workload| {
        let mut world = zones("aa");
        let spare =
            Occupant { identity: identity("a", "warm", None), spare: Some(-5), ..stranger("warm", "n1", 8) };
        world.scheduler.apply(Event::Occupant(spare), world.now);
        world.submit(job);
        world.nodes_of("a/job")
    };
    assert_eq!(with_spare(ruled(job("a/job", 1, 1), "train", "warm", PodRule::Apart(ZONE.into()))), "n1");
    assert_eq!(with_spare(ruled(job("a/job", 1, 8), "train", "warm", near())), "n0");
    assert_eq!(with_spare(ruled(job("a/job", 1, 8), "train", "warm", near()).shaped(on("n1"))), "");
    assert_eq!(with_spare(ruled(job("a/job", 2, 8), "train", "warm", near())), "");
}

/// Whether pods that come one at a time, each where the rule allows it then, can be `left` more.
fn can_add(left: u32, room: &mut [u32], pods: &mut [u32], zones: &[usize], rule: &PodRule) -> bool {
    left == 0
        || (0..room.len()).any(|at| {
            let (here, fewest) = (pods[zones[at]], zones.iter().map(|&zone| pods[zone]).min().unwrap());
            let allows = match rule {
                PodRule::Apart(_) => here == 0,
                PodRule::Near(_) => here > 0 || pods.iter().all(|pods| *pods == 0),
                PodRule::Spread(spread) => here + 1 - fewest <= spread.max_skew,
            };
            allows && room[at] > 0 && {
                room[at] -= 1;
                pods[zones[at]] += 1;
                let fits = can_add(left - 1, room, pods, zones, rule);
                room[at] += 1;
                pods[zones[at]] -= 1;
                fits
            }
        })
}

#[test]
fn a_gang_with_a_rule_is_placed_exactly_when_its_pods_could_be_bound() {
    for_seeds(0..150, |seed| {
        let mut random = Rng::with_seed(seed);
        let of_nodes: Vec<usize> = (0..random.usize(2..6)).map(|_| random.usize(..3)).collect();
        let mut world = zones(&of_nodes.iter().map(usize::to_string).collect::<String>());
        let (mut room, mut pods) = (vec![2; of_nodes.len()], [0; 3]);
        for at in 0..random.usize(..4) {
            let (node, app) = (random.usize(..room.len()), random.choice(["train", "other"]).unwrap());
            if room[node] > 0 {
                room[node] -= 1;
                pods[of_nodes[node]] += u32::from(app == "train");
                let pod = stranger(&at.to_string(), &format!("n{node}"), 4);
                world.tell(Event::Occupant(Occupant { identity: identity("a", app, None), ..pod }));
            }
        }
        let rule = random.choice([PodRule::Apart(ZONE.into()), near(), spread(1), spread(2)]).unwrap();
        let count = random.u32(1..6);
        world.submit(ruled(job("a/job", count, 4), "train", "train", rule.clone()));
        let nodes = world.nodes_of("a/job");
        assert_eq!(!nodes.is_empty(), can_add(count, &mut room, &mut pods, &of_nodes, &rule), "{rule:?}");
        let mut slots =
            Vec::from_iter((0..room.len()).map(|at| nodes.matches(&format!("n{at}")).count() as u32));
        assert!(
            nodes.is_empty() || can_add(count, &mut slots, &mut pods, &of_nodes, &rule),
            "{rule:?} on {nodes}"
        );
    });
}

#[test]
fn a_pod_does_not_return_to_a_slot_that_was_given_back_if_its_zone_now_repels_it() {
    let mut world = zones("abab");
    let gang = |pods| job("a/gang", pods, 8).app("gang", None);
    world.run(gang(2));
    assert_eq!(world.nodes_of("a/gang"), "n0 n1");
    world.tell(Event::OccupantGone("a/gang-main-0".into()));
    world.submit(gang(1));
    world.run(ruled(job("a/shy", 1, 8), "shy", "gang", PodRule::Apart(ZONE.into())).shaped(on("n2")));
    world.tell(Event::OccupantGone("a/gang-main-1".into()));
    let moved = world.scheduler.replace(&id("a/gang"), &[], &["n1".into()], world.now).unwrap();
    assert_eq!(moved.assignments[0].node_assignment, NodeAssignment::Placed(vec![("n3".into(), 1)]));
}

#[test]
fn a_started_job_keeps_its_zone_when_its_flavor_is_given_another() {
    let mut world = zones("ab");
    let in_zone = |zone| labels(&[(ZONE, zone)]);
    world.submit(job("a/job", 1, 8).shaped(|shape| shape.node_selector = in_zone("a")));
    world.note(Event::Flavor(Flavor { name: "any".into(), node_labels: in_zone("b"), ..Flavor::default() }));
    let moved = world.scheduler.replace(&id("a/job"), &[], &[], world.now).unwrap();
    assert_eq!(moved.assignments[0].node_assignment, NodeAssignment::Placed(vec![("n0".into(), 1)]));
}
