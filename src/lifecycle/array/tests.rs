//! An array against a cluster that loses any of its writes.

use std::collections::BTreeMap;

use super::*;
use crate::api::write::Verb;
use crate::lifecycle::samples::at;

#[derive(Default)]
struct Cluster {
    array: AppWrapper,
    /// With its fate, and whether it has quota.
    members: BTreeMap<u32, (AppWrapper, Fate, bool)>,
    made: Vec<u32>,
    strangers: Vec<&'static str>,
}

impl Cluster {
    fn new(indexes: &str) -> Self {
        let metadata = json!({"name": "sweep", "uid": "1", "annotations": {names::ARRAY: indexes}});
        Self { array: serde_json::from_value(json!({"metadata": metadata})).unwrap(), ..Self::default() }
    }

    /// Stores those of one step's writes that arrive, and says how many there were.
    fn step(&mut self, mut arrives: impl FnMut() -> bool) -> usize {
        let members = self.members.iter().map(|(index, (wrapper, fate, has_quota))| Member {
            wrapper,
            index: *index,
            fate: *fate,
            is_in_line: !has_quota,
        });
        let (members, is_taken) = (Vec::from_iter(members), |name: &str| self.strangers.contains(&name));
        let seen = Seen {
            array: &self.array,
            members: &members,
            obstacle: None,
            refusal: None,
            is_taken: &is_taken,
        };
        let requests =
            step(&seen, &array::of(&self.array.metadata).unwrap(), &mut Clock::new(at(0))).concat().concat();
        for request in requests.iter().filter(|_| arrives()) {
            let Request::Write(Write { verb, target, body }) = request else { panic!("{request:?}") };
            let index = || array::split_name(&target.name).unwrap().1;
            match verb {
                Verb::PutStatus => {
                    self.array.status = serde_json::from_value(body["status"].clone()).unwrap()
                }
                Verb::Create => {
                    self.made.push(index());
                    self.members.insert(
                        index(),
                        (serde_json::from_value(body.clone()).unwrap(), Fate::Unfinished, false),
                    );
                }
                Verb::Patch => self.members.get_mut(&index()).unwrap().0.metadata.finalizers = None,
                _ => self.delete(index()),
            }
        }
        self.members
            .retain(|_, (member, ..)| member.metadata.deletion_timestamp.is_none() || is_marked(member));
        requests.len()
    }

    fn delete(&mut self, index: u32) {
        let (member, fate, _) = self.members.get_mut(&index).unwrap();
        member.metadata.deletion_timestamp = Some(time::from_model(at(0)));
        *fate = if fate.has_ended() { *fate } else { Fate::Cancelled };
    }

    fn settle(&mut self) {
        assert!((0..5).any(|_| self.step(|| true) == 0), "it goes on writing");
    }

    fn live(&self) -> Vec<u32> {
        self.members.iter().filter(|(_, it)| !it.1.has_ended()).map(|(index, _)| *index).collect()
    }

    fn end_all(&mut self, fate: Fate) {
        self.members.values_mut().filter(|it| !it.1.has_ended()).for_each(|it| it.1 = fate);
    }
}

#[test]
fn each_index_is_made_once_within_the_width_and_its_end_is_recorded() {
    for seed in 0..60 {
        let mut random = fastrand::Rng::with_seed(seed);
        let text =
            format!("{}-{}:{}%{}", random.u32(..3), random.u32(3..60), random.u32(1..4), random.u32(1..25));
        let (mut cluster, spec, mut ends) =
            (Cluster::new(&text), text.parse::<Array>().unwrap(), BTreeMap::new());
        for round in 0.. {
            assert!(round < 2000, "{text} never ends");
            cluster.step(|| random.u8(..3) > 0);
            assert!(Some(cluster.live().len() as u32) <= spec.width, "{text}");
            for index in cluster.live() {
                let member = cluster.members.get_mut(&index).unwrap();
                member.2 |= random.bool();
                member.1 = Fate::ALL[random.usize(..8).saturating_sub(4)];
                ends.insert(index, member.1);
                if member.1 == Fate::Cancelled || (member.1.has_ended() && random.bool()) {
                    cluster.delete(index);
                }
            }
            if matches!(cluster.array.phase(), Some(Phase::Succeeded | Phase::Failed)) {
                break;
            }
        }
        cluster.settle();
        cluster.made.sort_unstable();
        let tally = array::tally(&cluster.array);
        assert!(spec.indexes.iter().eq(cluster.made.iter().copied()), "{text}");
        assert!(ends.iter().all(|(index, fate)| tally.fate(*index) == *fate), "{text}");
        assert_eq!(
            cluster.array.phase() == Some(Phase::Succeeded),
            ends.values().all(|it| *it == Fate::Succeeded)
        );
        assert!(!cluster.members.values().any(|it| is_marked(&it.0)));
    }
}

#[test]
fn only_those_that_run_or_are_next_exist_and_the_latest_that_ended() {
    let mut cluster = Cluster::new("0-9999");
    cluster.settle();
    assert_eq!(cluster.members.len(), AHEAD);
    cluster.members.values_mut().take(3).for_each(|member| member.2 = true);
    cluster.settle();
    assert_eq!(cluster.members.len(), AHEAD + 3);
    cluster.members.get_mut(&0).unwrap().1 = Fate::Failed;
    for _ in 0..10 {
        cluster.end_all(Fate::Succeeded);
        cluster.settle();
    }
    assert_eq!(cluster.members.len(), AHEAD + KEPT + 1);
    assert!(cluster.members.contains_key(&0) && !cluster.members.contains_key(&1));
    assert_eq!(cluster.array.status.unwrap().array.unwrap().succeeded, "1-162");
}

#[test]
fn a_taken_name_holds_up_only_its_own_index() {
    let mut cluster = Cluster { strangers: vec!["sweep-0"], ..Cluster::new("0-2%2") };
    cluster.settle();
    assert_eq!(cluster.live(), [1, 2]);
    assert!(
        conditions::find(cluster.array.conditions(), names::WAITING).unwrap().message.contains("sweep-0")
    );
    cluster.strangers.clear();
    cluster.end_all(Fate::Succeeded);
    cluster.settle();
    assert_eq!((cluster.live(), cluster.array.conditions()), (vec![0], &[][..]));
}

#[test]
fn a_skipped_index_is_cancelled_whether_or_not_it_was_made() {
    let mut cluster = Cluster::new("0-3%1");
    cluster.settle();
    cluster.array.annotations_mut().insert(names::ARRAY_SKIP.into(), "0-2,9".into());
    cluster.settle();
    cluster.end_all(Fate::Succeeded);
    cluster.settle();
    assert_eq!(cluster.made, [0, 3]);
    let failure = conditions::find(cluster.array.conditions(), "Failed").unwrap();
    assert_eq!(failure.message, "3 of its 4 members did not succeed: 0-2");
}

#[test]
fn members_go_with_their_array_unless_it_orphans_them() {
    let mut cluster = Cluster::new("0");
    cluster.settle();
    let (mut array, (mut member, ..)) = (cluster.array, cluster.members.remove(&0).unwrap());
    let verb = |member: &AppWrapper, array: Option<&AppWrapper>| stray(member, array).map(|write| write.verb);
    assert_eq!([verb(&member, Some(&array)), verb(&member, None)], [None, Some(Verb::Delete)]);
    array.metadata.deletion_timestamp = Some(time::from_model(at(0)));
    assert_eq!(verb(&member, Some(&array)), Some(Verb::Delete));
    array.finalizers_mut().push("orphan".into());
    assert_eq!(verb(&member, Some(&array)), None);
    member.owner_references_mut().clear();
    assert_eq!(verb(&member, None), Some(Verb::Patch));
}
