//! The real controller and webhooks in one thread, against a hostile cluster on a virtual clock.
//! A seed replays exactly. docs/testing.md lists what the cluster does and what is checked.

mod admission;
mod api_server;
mod arrays;
mod autoscaler;
mod chains;
mod checker;
mod edits;
mod faults;
mod fleet;
mod gated;
mod history;
mod jobs;
mod kubelet;
mod kubernetes;
mod leader;
mod ledger;
mod limits;
mod maintenance;
mod moments;
mod notices;
mod objects;
mod requests;
mod resizes;
mod rivals;
mod scenarios;
mod services;
mod setup;
mod tests;
mod watches;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use serde_json::Value;

use self::api_server::{ApiServer, Change, Key, Refusal, Verb};
use self::checker::Checker;
use self::edits::Edit;
use self::faults::Fault;
use self::jobs::Plan;
use self::kubelet::{Machine, Process};
use self::leader::{Leader, Signal};
use crate::api::config::Config;
use crate::model::{Span, Time};

/// How long jobs arrive and faults strike.
const STORM: Span = Span::minutes(10);
const MOST_ACTIONS: u64 = 100_000;
const LONGEST_RUN: Span = Span::hours(4);

enum Action {
    /// For the leader of this number.
    Leader(u32, Signal),
    Submit(usize),
    Strike(Fault),
    EditSomeJob,
    Edit(usize, Edit),
    Undo(Key, Value),
    Administer,
    Restore(Key),
    Sync(Duty, Key),
    Exit(String, i32),
    Retire(String),
}

/// What one of Kubernetes' own controllers does with an object.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Duty {
    /// That of kube-scheduler, and then of a kubelet.
    RunPod,
    RunJob,
    MakePods,
    CollectGarbage,
    CountQuota,
    ScaleUp,
}

/// Who made a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Actor {
    /// muster, and the controllers that do what it asks for.
    Muster,
    /// The leader, with a write that it has cancelled.
    Cancelled,
    /// An earlier leader.
    Deposed,
    Others,
}

/// What is rare and hard to get right. The default seeds must meet each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Situation {
    /// muster has taken a pod out of its Job's count, and the delete that follows never arrives.
    DeleteIsLost,
    NodesComeTooLate,
    NoLeaderSeesADrain,
    EvictionMeetsSuccess,
    TwoLeadersWrite,
    NoticeIsAnswered,
    GangGrows,
    GangGivesWay,
    ArrayEnds,
    ChainGoesOn,
    NodeIsCleared,
    ServiceIsKept,
}

impl Situation {
    const ALL: [Self; 12] = [
        Self::ServiceIsKept,
        Self::ArrayEnds,
        Self::ChainGoesOn,
        Self::NodeIsCleared,
        Self::DeleteIsLost,
        Self::NodesComeTooLate,
        Self::NoLeaderSeesADrain,
        Self::EvictionMeetsSuccess,
        Self::TwoLeadersWrite,
        Self::NoticeIsAnswered,
        Self::GangGrows,
        Self::GangGivesWay,
    ];
}

struct World {
    random: fastrand::Rng,
    config: Arc<Config>,
    api: ApiServer,
    /// By time, then in the order in which they were planned.
    timeline: BTreeMap<(Time, u64), Action>,
    planned: u64,
    /// The duties in the timeline.
    duties: BTreeSet<(Duty, Key)>,
    /// If the story is to be told: every change, with the number of the leader then, and who made it.
    history: Option<Vec<(Option<u32>, Actor, Change)>>,
    leader: Option<Leader>,
    leaders: u32,
    is_stormy: bool,
    /// Half of its jobs are Deployments and pod groups.
    has_gated_kinds: bool,
    is_autoscaled: bool,
    /// During the storm, its nodes come after a gang has given up on them.
    is_autoscaler_slow: bool,
    /// Half of its jobs keep away from each other.
    has_rivals: bool,
    /// Most of its jobs take notice.
    has_notices: bool,
    /// Half of its PyTorchJobs are elastic gangs.
    has_elastic_gangs: bool,
    /// Its leaders keep waiting jobs as they do in a deep backlog.
    packs_jobs: bool,
    plans: Vec<Plan>,
    array: Option<arrays::Array>,
    /// For each job that runs after another: the annotation, and the other's name.
    chains: BTreeMap<usize, (&'static str, String)>,
    shown: BTreeMap<usize, chains::Shown>,
    /// When each node's latest maintenance was announced.
    announced: BTreeMap<String, Time>,
    /// The objects as the admins want them.
    set_up: BTreeMap<Key, Value>,
    machines: BTreeMap<String, Machine>,
    /// By the pod's UID.
    processes: BTreeMap<String, Process>,
    /// The job of each pod that is or was queued itself, by its UID.
    gated_pods: BTreeMap<String, usize>,
    archive: history::Archive,
    limits: limits::Limits,
    checker: Checker,
    met: BTreeSet<Situation>,
    /// If it is one cluster of a fleet, whose rules are then the only ones.
    member: Option<fleet::Member>,
}

impl World {
    fn empty(seed: u64, keeps_history: bool) -> Self {
        let mut world = Self {
            random: fastrand::Rng::with_seed(seed),
            config: Arc::default(),
            api: ApiServer::default(),
            timeline: BTreeMap::new(),
            planned: 0,
            duties: BTreeSet::new(),
            history: keeps_history.then(Vec::new),
            leader: None,
            leaders: 0,
            is_stormy: true,
            has_gated_kinds: seed % 5 == 2,
            has_notices: seed % 3 == 1,
            has_elastic_gangs: seed % 4 == 3,
            packs_jobs: seed % 17 == 8,
            is_autoscaled: seed % 7 == 5,
            is_autoscaler_slow: seed % 14 == 5,
            has_rivals: seed % 11 == 6,
            plans: Vec::new(),
            array: None,
            chains: BTreeMap::new(),
            shown: BTreeMap::new(),
            announced: BTreeMap::new(),
            set_up: BTreeMap::new(),
            machines: BTreeMap::new(),
            processes: BTreeMap::new(),
            gated_pods: BTreeMap::new(),
            archive: history::Archive::default(),
            limits: limits::Limits::default(),
            checker: Checker::default(),
            met: BTreeSet::new(),
            member: None,
        };
        world.api.now = Time::UNIX_EPOCH + Span::days(20_000);
        world
    }

    fn new(seed: u64, keeps_history: bool) -> Self {
        let mut world = Self::empty(seed, keeps_history);
        world.limits.are_set = seed % 6 == 3;
        world.set_up();
        world.plan_jobs();
        if seed % 11 == 3 {
            world.plan_chains();
            world.plan_array();
        }
        if seed.is_multiple_of(13) {
            world.plan_maintenance();
        }
        world.plan_faults();
        world.elect();
        world
    }

    /// Returns the first rule that muster breaks.
    fn run(&mut self) -> Result<(), String> {
        let began = self.api.now;
        self.run_for(STORM)?;
        self.is_stormy = false;
        while let Some(job) = self.unfinished().or_else(|| self.unfinished_array()) {
            if self.api.now - began > LONGEST_RUN {
                return Err(format!("{job} never ends"));
            }
            self.run_for(Span::seconds(30))?;
        }
        self.run_for(Span::minutes(4))?;
        // The mark on a suspect node is taken off long after its cause.
        let mut is_quiet = false;
        for _ in 0..3 {
            let writes = self.checker.writes;
            self.run_for(Span::minutes(3))?;
            is_quiet = self.checker.writes == writes;
            if is_quiet {
                break;
            }
        }
        if !is_quiet {
            return Err("muster goes on writing when all is done".into());
        }
        self.check_nothing_runs()?;
        self.cancel_array();
        (0..self.plans.len()).for_each(|job| self.delete(&self.plans[job].key()));
        self.run_for(Span::minutes(2))?;
        self.check_nothing_is_left()?;
        self.check_history()
    }

    fn run_for(&mut self, span: Span) -> Result<(), String> {
        self.run_until(self.api.now + span)?;
        self.check_half_gangs();
        if !self.is_stormy {
            self.check_services();
        }
        self.checker.broken.take().map_or(Ok(()), Err)
    }

    fn run_until(&mut self, until: Time) -> Result<(), String> {
        while let Some(next) = self.timeline.first_entry().filter(|next| next.key().0 <= until) {
            let ((at, _), action) = next.remove_entry();
            self.api.now = at;
            match action {
                Action::Leader(number, signal) => self.signal(number, signal),
                Action::Submit(job) => self.submit(job),
                Action::Strike(fault) => self.strike(fault),
                Action::EditSomeJob => self.edit_some_job(),
                Action::Edit(job, edit) => self.edit(job, edit),
                Action::Undo(key, patch) => self.act(Verb::Patch, &key, patch),
                Action::Administer => self.administer(),
                Action::Restore(key) => self.restore(key),
                Action::Sync(duty, key) => self.sync(duty, key),
                Action::Exit(uid, code) => self.exit(&uid, code),
                Action::Retire(uid) => self.retire(&uid),
            }
            if self.planned > MOST_ACTIONS {
                return Err("nothing comes to rest".into());
            }
            self.checker.broken.take().filter(|_| self.member.is_none()).map_or(Ok(()), Err)?;
        }
        self.api.now = until;
        Ok(())
    }

    /// Plans an action for some milliseconds from now.
    fn after(&mut self, millis: Range<i64>, action: Action) {
        let at = self.api.now + Span::milliseconds(self.random.i64(millis));
        self.at(at, action);
    }

    fn at(&mut self, time: Time, action: Action) {
        self.planned += 1;
        self.timeline.insert((time.max(self.api.now), self.planned), action);
    }

    /// As in a controller's work queue, an object that waits already is not added again.
    fn enqueue(&mut self, millis: Range<i64>, duty: Duty, key: &Key) {
        if self.duties.insert((duty, key.clone())) {
            self.after(millis, Action::Sync(duty, key.clone()));
        }
    }

    fn sync(&mut self, duty: Duty, key: Key) {
        let entry = (duty, key);
        self.duties.remove(&entry);
        match duty {
            Duty::RunPod => self.sync_pod(&entry.1),
            Duty::RunJob => self.sync_job(&entry.1),
            Duty::MakePods => self.make_pods(&entry.1),
            Duty::CollectGarbage => self.collect_garbage(&entry.1),
            Duty::ScaleUp => self.scale_up(&entry.1),
            Duty::CountQuota => self.count_quota(&entry.1),
        }
    }

    /// True one time in `times`, until the storm is over.
    fn mishap(&mut self, times: u32) -> bool {
        self.is_stormy && self.random.u32(..times) == 0
    }

    fn request(&mut self, actor: Actor, verb: Verb, key: &Key, body: &Value) -> Result<Rc<Value>, Refusal> {
        let config = &self.config;
        // The webhooks do not see muster's own requests.
        let is_seen = actor == Actor::Others || (key.0 == "Pod" && verb != Verb::Patch);
        let admit = |api: &ApiServer, new: &mut Value, old: Option<&Value>| match is_seen {
            true => admission::admit(api, new, old, config),
            false => Ok(()),
        };
        let reply = self.api.request(verb, key, body, &admit);
        if key.0 == "Pod" && matches!(reply, Err((403, _))) {
            self.excuse_refusal(&key.1, body);
        }
        for change in std::mem::take(&mut self.api.changes) {
            if let Some(member) = &mut self.member {
                member.changes.push(change.clone());
            } else {
                self.follow_resizes(&change);
                self.follow_array(actor, &change);
                self.follow_chains(actor, &change);
                self.follow_maintenance(actor, &change);
                self.check(actor, &change);
                self.check_demand(actor, &change);
                self.follow_notices(actor, &change);
                self.note_admissions(actor, &change);
                self.check_limits(actor, &change);
                self.follow_services(actor, &change);
                self.watch_for_moments(&change);
            }
            self.notify_kubernetes(&change);
            self.notify_makers(&change);
            self.notify_autoscaler(&change);
            self.notify_leader(&change);
            if let Some(history) = &mut self.history {
                history.push((self.leader.as_ref().map(|_| self.leaders), actor, change));
            }
        }
        reply
    }

    /// A request by anyone but muster, which may find its object gone.
    fn act(&mut self, verb: Verb, key: &Key, body: Value) {
        if let Err((code @ (403 | 422), why)) = self.request(Actor::Others, verb, key, &body) {
            self.checker.breaks(format!("{verb:?} of {key:?} is refused with {code}: {why}"));
        }
    }

    fn create(&mut self, object: Value) {
        self.act(Verb::Create, &api_server::key_of(&object), object);
    }
}
