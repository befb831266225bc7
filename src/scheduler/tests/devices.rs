//! Devices of dynamic resource allocation.

use std::sync::Arc;

use fastrand::Rng;

use super::build::*;
use super::random::for_seeds;
use super::world::World;
use crate::model::*;

/// Each letter is a device of that model. Every two share a root.
fn devices(node: &str, models: &str) -> Event {
    let device = |(at, model): (usize, char)| {
        let attributes = vec![
            ("x/model".into(), Attribute::Text(model.to_string().into())),
            ("x/root".into(), Attribute::Int(at as i64 / 2)),
        ];
        let (pool, name) = (("x".into(), node.into()), at.to_string().into());
        NodeDevice {
            device: Device { pool, name, attributes, ..Device::default() }.into(),
            is_gpu: true,
            extended: vec![],
        }
    };
    Event::Devices(node.into(), models.chars().enumerate().map(device).collect())
}

fn claim(pod: Option<&str>, node: &str, devices: &[usize]) -> Event {
    let uid = format!("{node}{devices:?}").into();
    let devices = devices.iter().map(|at| (("x".into(), node.into()), at.to_string().into())).collect();
    Event::DeviceClaim(uid, Some(DeviceClaim { devices, pod: pod.map(Name::from) }))
}

/// Each pod claims `count` devices of one of these models.
fn claiming(name: &str, pods: u32, count: u32, models: &'static str, shares_a_root: bool) -> Workload {
    let test = move |device: &Device| {
        Ok(matches!(device.attribute("x/model"), Some(Attribute::Text(model)) if models.contains(&**model)))
    };
    let selectors = vec![DeviceSelector { expression: models.into(), test: Arc::new(test) }];
    let needs = Arc::new(DeviceNeeds {
        requests: vec![DeviceRequest {
            resource: GPU.into(),
            count,
            selectors,
            is_gpu: true,
            extended: None,
        }],
        constraints: Vec::from_iter(
            shares_a_root.then(|| MatchAttribute { attribute: "x/root".into(), requests: vec![0] }),
        ),
    });
    job(name, pods, count.into())
        .shaped(|shape| (shape.requests, shape.devices) = (requests(0, 1), Some(needs.clone())))
}

fn world(nodes: &[&str]) -> World {
    let mut world = World::new(&vec![0; nodes.len()]).team(assertive("a", 64, "all"));
    nodes.iter().enumerate().for_each(|(at, models)| world.tell(devices(&format!("n{at}"), models)));
    world
}

#[test]
fn a_gang_waits_until_every_pod_has_devices_that_it_selects() {
    let mut world = world(&["hhhh", "aaaa", "hhaa"]);
    world.submit(claiming("a/job", 2, 4, "h", false));
    assert_eq!(world.running(), "");
    world.tell(devices("n2", "hhhh"));
    assert_eq!(world.nodes_of("a/job"), "n0 n2");
    assert_eq!((world.scheduler.gpus().total, world.scheduler.gpus().free), (units(12), units(4)));
    world.submit(claiming("a/odd", 1, 5, "ha", false));
    assert!(world.why("a/odd").contains("claims 5 nvidia.com/gpu"), "{}", world.why("a/odd"));
}

#[test]
fn others_claims_count_and_matched_attributes_must_agree() {
    let mut world = world(&["hhhh"]);
    world.tell(claim(None, "n0", &[1, 2]));
    world.submit(claiming("a/near", 1, 2, "h", true));
    assert!(world.why("a/near").contains("free devices match its claims"), "{}", world.why("a/near"));
    world.tell(Event::DeviceClaim("n0[1, 2]".into(), None));
    assert_eq!(world.running(), "a/near");
}

#[test]
fn a_pod_and_its_claim_are_charged_once_in_either_order() {
    for claim_first in [true, false] {
        let mut world = world(&["hhhh"]);
        world.submit(claiming("a/first", 1, 2, "h", false));
        let allocated = claim(Some("a/first-main-0"), "n0", &[0, 1]);
        if claim_first {
            world.tell(allocated.clone());
        }
        world.start_pods(&id("a/first"));
        world.tell(allocated);
        world.submit(claiming("a/second", 1, 2, "h", false));
        world.submit(claiming("a/third", 1, 1, "h", false));
        assert_eq!(world.running(), "a/first a/second");
    }
}

#[test]
fn a_running_pod_takes_the_devices_that_it_has_whatever_its_template_now_asks() {
    let mut world = world(&["hhhh"]);
    world.run(claiming("a/first", 1, 1, "h", false));
    world.tell(claim(Some("a/first-main-0"), "n0", &[0]));
    world.scheduler.apply(Event::Workload(claiming("a/first", 1, 4, "h", false)), world.now);
    assert_eq!(world.scheduler.gpus().free, units(3));
    assert_eq!(world.scheduler.gpus_claimed_by(&"a/first-main-0".into()), units(1));
}

#[test]
fn a_preemptor_takes_only_the_victim_whose_devices_it_can_use() {
    let mut world = world(&["hh", "aa"]);
    for (name, model, node) in [("a/fast", "h", "n0"), ("a/slow", "a", "n1")] {
        world.run(claiming(name, 1, 2, model, false));
        world.tell(claim(Some(&format!("{name}-main-0")), node, &[0, 1]));
    }
    world.submit(claiming("a/high", 1, 2, "h", false).priority(1));
    world.let_victims_go();
    assert_eq!(world.running(), "a/slow", "the victim's claim still has its devices");
    world.tell(Event::DeviceClaim("n0[0, 1]".into(), None));
    assert_eq!((world.running().as_str(), world.evictions().len()), ("a/high a/slow", 1));
}

#[test]
fn admitted_pods_get_devices_in_any_order_and_whichever_are_picked() {
    for_seeds(0..150, |seed| {
        let mut random = Rng::with_seed(seed);
        let models: String = (0..8).map(|_| random.choice(['h', 'a']).unwrap()).collect();
        let (mut world, mut pods) = (world(&[&models]), Vec::new());
        for at in 0..5 {
            let (name, wanted) = (format!("a/{at}"), random.choice(["h", "a", "ha"]).unwrap());
            let (count, shares_a_root) = (random.u32(1..3), random.u8(..3) == 0);
            world.submit(claiming(&name, 1, count, wanted, shares_a_root));
            pods.extend(world.allocations.contains_key(&id(&name)).then_some((
                count as usize,
                wanted,
                shares_a_root,
            )));
        }
        for _ in 0..20 {
            let mut free: Vec<_> = models.chars().enumerate().collect();
            random.shuffle(&mut pods);
            random.shuffle(&mut free);
            for &(count, wanted, shares_a_root) in &pods {
                let matching = || free.iter().filter(|it| wanted.contains(it.1)).map(|it| it.0);
                let beside = |first: usize| {
                    matching().filter(move |at| !shares_a_root || at / 2 == first / 2).take(count)
                };
                let taken =
                    matching().map(|first| Vec::from_iter(beside(first))).find(|it| it.len() == count);
                let taken = taken.unwrap_or_else(|| panic!("{pods:?} do not fit {models}"));
                free.retain(|it| !taken.contains(&it.0));
            }
        }
    });
}
