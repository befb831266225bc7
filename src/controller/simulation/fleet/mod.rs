//! A manager and two workers, each a whole simulated cluster, on one clock. Leaders are killed in all
//! three, and the links between them lag, fall silent and deliver requests late.

mod links;
mod rules;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use self::links::{Line, LineId, Traffic};
use super::api_server::{Change, Verb};
use super::checker::Record;
use super::faults::Fault;
use super::objects::object;
use super::setup::{TEAMS, cluster_key, kueue, resource_groups};
use super::{Action, LONGEST_RUN, STORM, World};
use crate::api::kueue::{GROUP, MULTIKUEUE};
use crate::api::{crds, names};
use crate::controller::WorkerEffect;
use crate::model::{Span, Time};

const WORKERS: [&str; 2] = ["east", "west"];

/// What a cluster has done that its fleet has yet to take.
#[derive(Default)]
pub struct Member {
    pub effects: Vec<(LineId, WorkerEffect)>,
    pub changes: Vec<Change>,
}

enum Event {
    Traffic(LineId, Traffic),
    CutOff(usize),
    Mend(usize),
    /// As lost, or as found.
    Declare(usize, bool),
    Cancel(usize),
}

/// The default seeds must meet each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Situation {
    ManagerDiesInMidDispatch,
    JobOutlastsAnOutage,
    JobLeavesALostCluster,
    JobMoves,
    GateOpens,
}

struct Fleet {
    random: fastrand::Rng,
    manager: World,
    workers: [World; 2],
    is_cut_off: [bool; 2],
    lines: BTreeMap<LineId, Line>,
    timeline: BTreeMap<(Time, u64), Event>,
    planned: u64,
    watched: rules::Watched,
    met: BTreeSet<Situation>,
}

fn member(seed: u64, number: u64) -> World {
    let mut world = World::empty(seed * 3 + number, false);
    (world.has_gated_kinds, world.has_notices, world.has_elastic_gangs) = Default::default();
    (world.is_autoscaled, world.has_rivals, world.member) = (false, false, Some(Member::default()));
    world.set_up();
    for _ in 0..world.random.u32(..3) {
        world.after(0..STORM.num_milliseconds(), Action::Strike(Fault::KillLeader));
    }
    world
}

fn join(manager: &mut World) {
    for name in WORKERS {
        let kubeconfig = json!({
            "current-context": name,
            "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
            "clusters": [{"name": name, "cluster": {"server": format!("https://{name}")}}],
            "users": [{"name": name, "user": {"token": "token"}}],
        });
        let mut secret = object("v1", "Secret", Some(crds::DEFAULT_NAMESPACE), name, Value::Null);
        secret["data"] = json!({"kubeconfig": BASE64_STANDARD.encode(kubeconfig.to_string())});
        manager.create(secret);
        let source = json!({"kubeConfig": {"locationType": "Secret", "location": name}});
        manager.create(kueue("MultiKueueCluster", None, name, json!({"clusterSource": source})));
    }
    let parameters = json!({"apiGroup": GROUP, "kind": "MultiKueueConfig", "name": "all"});
    manager.create(kueue("MultiKueueConfig", None, "all", json!({"clusters": WORKERS})));
    manager.create(kueue(
        "AdmissionCheck",
        None,
        "all",
        json!({"controllerName": MULTIKUEUE, "parameters": parameters}),
    ));
    for team in TEAMS {
        let (checks, groups) =
            (json!({"admissionChecks": [{"name": "all"}]}), resource_groups(manager.random.u32(24..80)));
        let spec = json!({"admissionChecksStrategy": checks, "resourceGroups": groups});
        manager.act(Verb::Patch, &cluster_key("ClusterQueue", team), json!({"spec": spec}));
    }
}

impl Fleet {
    fn new(seed: u64) -> Self {
        let (mut manager, mut workers) = (member(seed, 0), [member(seed, 1), member(seed, 2)]);
        join(&mut manager);
        manager.plan_jobs();
        manager.plans.iter_mut().for_each(|plan| (plan.stalls, plan.seconds) = (0, plan.seconds * 2));
        for worker in &mut workers {
            (worker.plans, worker.checker.jobs) =
                (manager.plans.clone(), manager.plans.iter().map(Record::new).collect());
            worker.elect();
        }
        manager.elect();
        let (random, (is_cut_off, lines, timeline, watched, met)) =
            (manager.random.fork(), Default::default());
        let mut fleet =
            Self { random, manager, workers, is_cut_off, lines, timeline, planned: 0, watched, met };
        fleet.plan_troubles();
        fleet
    }

    fn plan_troubles(&mut self) {
        let storm = STORM.num_milliseconds();
        for worker in 0..WORKERS.len() {
            let from = self.random.i64(1..storm);
            // Longer, at times, than Kueue would wait before it ran the jobs again.
            let length = [2000, 60_000, 300_000, 1_200_000][self.random.usize(..4)];
            self.after(from..from + 1, Event::CutOff(worker));
            self.after(from + length..from + length + 1, Event::Mend(worker));
            if length > 60_000 && self.random.bool() {
                self.after(from..from + 100_000, Event::Declare(worker, true));
                self.after(from + 200_000..from + length + 200_000, Event::Declare(worker, false));
            }
        }
        for job in 0..self.manager.plans.len() {
            let (key, at) = (self.manager.plans[job].key(), self.random.i64(1..storm));
            let annotate = |name: &str, value: Option<&str>| {
                Action::Undo(key.clone(), json!({"metadata": {"annotations": {name: value}}}))
            };
            match self.random.u8(..10) {
                0 => self.after(at..at + 1, Event::Cancel(job)),
                1 | 2 => {
                    self.manager.after(at..at + 1, annotate(names::HOLD, Some("true")));
                    self.manager.after(at + 1..at + 60_000, annotate(names::HOLD, None));
                }
                3 => {
                    self.manager.after(at..at + 1, annotate(names::MOVE_IF_UNREACHABLE, Some("30s")));
                    self.watched.may_run_twice.insert(job);
                }
                _ => {}
            }
        }
    }

    fn now(&self) -> Time {
        self.manager.api.now
    }

    fn after(&mut self, millis: Range<i64>, event: Event) {
        self.planned += 1;
        self.timeline.insert((self.now() + Span::milliseconds(self.random.i64(millis)), self.planned), event);
    }

    fn worlds(&mut self) -> impl Iterator<Item = &mut World> {
        [&mut self.manager].into_iter().chain(&mut self.workers)
    }

    /// Returns the first rule that muster breaks.
    fn run(&mut self) -> Result<(), String> {
        let began = self.now();
        self.run_for(STORM)?;
        self.worlds().for_each(|world| world.is_stormy = false);
        while let Some(job) = self.unfinished() {
            if self.now() - began > LONGEST_RUN {
                return Err(format!("{job} never ends"));
            }
            self.run_for(Span::seconds(30))?;
        }
        self.run_for((began + Span::minutes(40) - self.now()).max(Span::minutes(5)))?;
        self.check_workers_are_empty()?;
        let writes: Vec<_> = self.worlds().map(|world| world.checker.writes).collect();
        self.run_for(Span::minutes(3))?;
        match self.worlds().map(|world| world.checker.writes).eq(writes) {
            true => Ok(()),
            false => Err("muster goes on writing when all is done".into()),
        }
    }

    fn run_for(&mut self, span: Span) -> Result<(), String> {
        let until = self.now() + span;
        while self.now() < until {
            self.collect()?;
            let own = self.timeline.keys().next().map(|(at, _)| *at);
            let next = self.worlds().filter_map(|world| world.timeline.keys().next().map(|(at, _)| *at));
            let next = next.chain(own).fold(until, Time::min);
            self.worlds().try_for_each(|world| world.run_until(next))?;
            while let Some(entry) = self.timeline.first_entry().filter(|entry| entry.key().0 <= next) {
                let event = entry.remove();
                self.collect()?;
                self.handle(event);
            }
        }
        Ok(())
    }

    fn collect(&mut self) -> Result<(), String> {
        let take = |world: &mut World| world.member.replace(Member::default()).unwrap_or_default();
        let Member { effects, changes } = take(&mut self.manager);
        changes.iter().try_for_each(|change| self.check_manager(change))?;
        effects.into_iter().for_each(|(line, effect)| self.carry_out(line, effect));
        for worker in 0..WORKERS.len() {
            for change in take(&mut self.workers[worker]).changes {
                self.check_worker(worker, &change)?;
                self.announce(worker, &change);
            }
        }
        Ok(())
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Traffic(line, traffic) => self.pass(line, traffic),
            Event::CutOff(worker) => self.cut_off(worker),
            Event::Mend(worker) => {
                self.is_cut_off[worker] = false;
                let runs = self.workers[worker].processes.values().any(|it| it.runs());
                self.met.extend(runs.then_some(Situation::JobOutlastsAnOutage));
            }
            Event::Declare(worker, is_lost) => {
                let patch = json!({"metadata": {"annotations": {names::LOST: is_lost.then_some("true")}}});
                self.manager.act(Verb::Patch, &cluster_key("MultiKueueCluster", WORKERS[worker]), patch);
                self.note_declaration(worker, is_lost);
            }
            Event::Cancel(job) => self.manager.act(Verb::Delete, &self.manager.plans[job].key(), json!({})),
        }
    }
}

#[test]
fn no_storm_makes_a_fleet_break_a_rule() {
    let asked = super::tests::asked_seeds();
    let (seeds, mut met) = (asked.clone().unwrap_or(0..8), BTreeSet::new());
    let tells_story = seeds.end == seeds.start + 1;
    let run = |seed| {
        let mut fleet = Fleet::new(seed);
        fleet.watched.story = tells_story.then(Vec::new);
        let outcome = fleet.run();
        met.append(&mut fleet.met);
        let rule = outcome.err()?;
        let job = rule.find("job-").map_or("job-", |at| &rule[at..at + 6]);
        let story = fleet.watched.story.iter().flatten();
        story
            .filter(|line| line.contains(job) || line.contains("MultiKueue"))
            .for_each(|line| println!("{line}"));
        Some(format!("seed {seed}, at {}: {rule}", fleet.now().format("%T")))
    };
    let broken: Vec<String> = seeds.filter_map(run).collect();
    assert!(broken.is_empty(), "MUSTER_SEEDS with one seed tells its story:\n{}", broken.join("\n"));
    assert!(asked.is_some() || met.len() == 5, "the seeds have met only {met:?}");
}
