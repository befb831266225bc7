use std::collections::BTreeMap;

use super::*;
use crate::api::names;
use crate::jobs::kinds::appwrapper;
use crate::lifecycle::samples::at;
use crate::model::Labels;

/// Jobs by name, each with its annotations and its fate.
#[derive(Default)]
struct Lab {
    jobs: BTreeMap<String, (Labels, Fate)>,
    chains: Chains,
}

impl Lab {
    fn tell(&mut self, name: &str) {
        let (id, title) = (Name::from(name), (Name::from("lab"), Name::from(name)));
        let Some((annotations, fate)) = self.jobs.get(name) else { return self.chains.remove(&id) };
        if self.chains.job(name).is_none() {
            let job = Job {
                title: title.clone(),
                kind: &appwrapper::INFO,
                fate: *fate,
                is_deleted: false,
                members: None,
            };
            self.chains.add(&id, job);
        }
        self.chains.set_fate(name, *fate, false);
        let all = chain::dependencies(Some(annotations)).unwrap();
        self.chains.set_dependencies(&id, (!fate.has_ended()).then_some((title, all)));
    }

    /// Stores every record.
    fn settle(&mut self) {
        for _ in 0..3 {
            for id in self.chains.settle(at(0)) {
                let Some(record) = self.chains.unstored(&id) else { continue };
                self.jobs.get_mut(&*id).unwrap().0.insert(names::AFTER_SEEN.into(), record);
                self.tell(&id);
            }
        }
    }

    fn submit(&mut self, name: &str, key: &str, jobs: &str) {
        self.jobs.insert(name.into(), ([(key.into(), jobs.into())].into(), Fate::Unfinished));
        self.tell(name);
        self.settle();
    }

    fn end(&mut self, name: &str, fate: Fate) {
        self.jobs.get_mut(name).unwrap().1 = fate;
        self.tell(name);
    }

    fn delete(&mut self, name: &str) {
        self.jobs.remove(name);
        self.tell(name);
        self.settle();
    }

    fn restart(&mut self) {
        self.chains = Chains::default();
        self.jobs.clone().keys().for_each(|name| self.tell(name));
        self.settle();
    }

    fn why(&self, name: &str) -> String {
        self.chains.obstacle(name).map(|it| format!("{:?}: {it}", it.cause())).unwrap_or_default()
    }
}

#[test]
fn an_end_is_remembered_after_its_job_and_the_leader_are_gone() {
    let mut lab = Lab::default();
    lab.submit("a", names::AFTER, "");
    lab.submit("c", names::AFTER, "a,b");
    assert_eq!(
        lab.why("c"),
        "Dependency: It waits for a to succeed, and for b to succeed (there is no such job yet)."
    );
    lab.end("a", Fate::Succeeded);
    lab.delete("a");
    lab.restart();
    lab.submit("b", names::AFTER, "");
    assert_eq!(lab.why("c"), "Dependency: It waits for b to succeed.");

    lab.end("b", Fate::Succeeded);
    lab.chains.settle(at(0));
    assert_eq!(lab.chains.awaited_until("b"), Some(at(10)));
    assert_ne!(lab.why("c"), "", "nothing is stored yet");
    lab.restart();
    assert_eq!((lab.why("c"), lab.chains.awaited_until("b")), (String::new(), None));
}

#[test]
fn a_dead_end_is_named_all_the_way_down_until_its_job_is_submitted_again() {
    let mut lab = Lab::default();
    for (name, after) in [("a", ""), ("b", "a"), ("c", "b")] {
        lab.submit(name, names::AFTER, after);
    }
    lab.submit("tidy", names::AFTER_ANY, "a");
    lab.end("a", Fate::Failed);
    lab.delete("a");
    assert_eq!(
        lab.why("c"),
        "Never: Its chain can never go on: b waits for a to succeed, and that has failed."
    );
    assert_eq!((lab.why("b"), lab.why("tidy")), (lab.why("c"), String::new()));
    lab.submit("a", names::AFTER, "");
    assert_eq!(
        (lab.why("c"), lab.why("tidy")),
        ("Dependency: It waits for b to succeed.".into(), String::new())
    );
}

#[test]
fn a_member_is_found_in_its_array_before_it_is_made_and_after_it_is_gone() {
    let mut lab = Lab::default();
    lab.submit("sweep", names::AFTER, "");
    lab.submit("pick", names::AFTER, "sweep-7");
    for (succeeded, why) in [("", "Dependency: It waits for sweep-7 to succeed."), ("7", "")] {
        let tally = Tally { succeeded: succeeded.parse().unwrap(), ..Tally::default() };
        lab.chains.set_members("sweep", ("0-9".parse().unwrap(), tally));
        lab.settle();
        assert_eq!(lab.why("pick"), why);
    }
}

#[test]
fn after_any_history_exactly_the_jobs_behind_a_wrong_end_or_a_cycle_can_never_start() {
    for seed in 0..300 {
        let (mut lab, mut random) = (Lab::default(), fastrand::Rng::with_seed(seed));
        for _ in 0..40 {
            let [name, first, second] = [(); 3].map(|()| random.char('a'..='f').to_string());
            match random.u8(..8) {
                0..4 => lab.submit(
                    &name,
                    chain::Need::ALL[random.usize(..3)].key(),
                    &[first, second][..random.usize(..3)].join(","),
                ),
                4 | 5 if lab.jobs.contains_key(&name) => lab.end(&name, Fate::of_outcome(random.bool())),
                6 => lab.restart(),
                _ => lab.delete(&name),
            }
            lab.settle();
            let unmet = |name: &str| {
                let waits = lab.jobs.get(name).filter(|(_, fate)| !fate.has_ended());
                let all = chain::dependencies(waits.map(|(annotations, _)| annotations)).unwrap();
                Vec::from_iter(all.into_iter().filter(|it| !it.is_met()))
            };
            let mut can_go_on = BTreeSet::new();
            for name in (0..6).flat_map(|_| 'a'..='f').map(String::from) {
                if unmet(&name).iter().all(|it| it.wrong_end().is_none() && can_go_on.contains(&it.job)) {
                    can_go_on.insert(name);
                }
            }
            for name in lab.jobs.keys() {
                assert_eq!(lab.why(name).is_empty(), unmet(name).is_empty(), "seed {seed}: {name}");
                assert_eq!(
                    lab.why(name).starts_with("Never"),
                    !can_go_on.contains(name),
                    "seed {seed}: {name}"
                );
            }
        }
    }
}
