//! An array, whose members are jobs like any other once muster has made them.

use serde_json::{Value, json};

use super::api_server::{Change, Key, Verb};
use super::checker::{Reason, Record};
use super::faults::Fault;
use super::jobs::Plan;
use super::objects::{OWNER_UID, Object};
use super::{Action, Actor, STORM, Situation, World};
use crate::api::{indexes, names};

const NAME: &str = "job-ar";
const SIZE: usize = 6;

pub struct Array {
    /// The number of its first member's plan. The others follow.
    first: usize,
    width: usize,
    key: Key,
    /// The UIDs of members that a write made again after its leader had given up on it.
    surplus: Vec<String>,
}

impl World {
    pub(super) fn plan_array(&mut self) {
        let plan = Plan { is_wrapped: true, time_limit: None, ..self.random_plan(NAME.into(), true) };
        let array = Array {
            first: self.plans.len(),
            width: self.random.usize(1..4),
            key: plan.key(),
            surplus: Vec::new(),
        };
        self.after(0..STORM.num_milliseconds() / 3, Action::Submit(array.first));
        if self.random.u8(..4) == 0 {
            self.after(0..STORM.num_milliseconds(), Action::Strike(Fault::CancelArray));
        }
        for index in 0..SIZE {
            self.checker.jobs.push(Record::new(&plan));
            let crashes = if self.random.u8(..8) == 0 { 5 } else { 0 };
            self.plans.push(Plan { name: format!("{NAME}-{index}"), crashes, ..plan.clone() });
        }
        self.array = Some(array);
    }

    pub(super) fn is_member(&self, job: usize) -> bool {
        self.array.as_ref().is_some_and(|array| (array.first..array.first + SIZE).contains(&job))
    }

    /// `wrapper` is the first member, as it would be submitted by itself.
    pub(super) fn submit_array(&mut self, mut wrapper: Value) {
        let width = self.array.as_ref().map_or(0, |array| array.width);
        wrapper["spec"]["components"][0]["template"]["metadata"]["name"] = NAME.into();
        wrapper["metadata"]["name"] = NAME.into();
        wrapper["metadata"]["annotations"][names::ARRAY] = format!("0-{}%{width}", SIZE - 1).into();
        self.create(wrapper);
    }

    pub(super) fn cancel_array(&mut self) {
        let Some(array) = self.array.as_ref().filter(|array| self.api.get(&array.key).is_some()) else {
            return;
        };
        let (key, members) = (array.key.clone(), array.first..array.first + SIZE);
        for job in members {
            self.excuse(job, Reason::Asked);
            if self.plans[job].uid.is_empty() {
                self.checker.jobs[job].ended = Some(self.api.now);
            }
        }
        self.act(Verb::Delete, &key, json!({}));
    }

    /// An array that has yet to say that it has ended.
    pub(super) fn unfinished_array(&self) -> Option<String> {
        let array = self.api.get(&self.array.as_ref()?.key)?;
        (!matches!(array.phase(), "Succeeded" | "Failed")).then(|| NAME.into())
    }

    pub(super) fn follow_array(&mut self, actor: Actor, Change { key, before, after, .. }: &Change) {
        let is_surplus =
            |uid: &str| self.array.as_ref().is_some_and(|it| it.surplus.iter().any(|it| it == uid));
        if let Some(workload) =
            after.as_ref().filter(|it| key.0 == "Workload" && is_surplus(it.text(OWNER_UID)))
        {
            self.checker.breaks(format!("a member is queued twice: {}", workload.name()));
        }
        let (Some(array), Some(new), "AppWrapper") = (&self.array, after, &*key.0) else { return };
        let (members, width) = (array.first..array.first + SIZE, array.width);
        if *key == array.key {
            let said = |field: &str| {
                Vec::from_iter(
                    indexes::parse(new["status"]["array"][field].as_str().unwrap_or_default()).flatten(),
                )
            };
            let [succeeded, failed, cancelled] = ["succeeded", "failed", "cancelled"].map(said);
            for (index, job) in (0..).zip(members) {
                let phase = self.job_object(job).filter(|it| !it.is_terminating()).map(|it| it.phase());
                let is_wrong = (succeeded.contains(&index) && !self.is_work_done(job))
                    || (failed.contains(&index) && phase.is_some_and(|phase| phase != "Failed"))
                    || (cancelled.contains(&index) && phase.is_some())
                    || (new.phase() == "Succeeded" && !succeeded.contains(&index));
                if is_wrong {
                    self.checker.breaks(format!("{NAME} has the wrong record of member {index}"));
                }
            }
            self.met.extend(
                (new.phase() == "Succeeded" || new.phase() == "Failed").then_some(Situation::ArrayEnds),
            );
        } else if let Some(job) =
            members.clone().find(|job| before.is_none() && self.plans[*job].key() == *key)
        {
            let is_live = |it: &std::rc::Rc<Value>| {
                !it.is_terminating() && !matches!(it.phase(), "Succeeded" | "Failed")
            };
            let live = members.filter(|job| self.job_object(*job).is_some_and(is_live)).count();
            if !self.plans[job].uid.is_empty() && matches!(actor, Actor::Deposed | Actor::Cancelled) {
                return self.array.iter_mut().for_each(|array| array.surplus.push(new.uid().into()));
            } else if !self.plans[job].uid.is_empty() {
                self.checker.breaks(format!("{} is made twice", new.name()));
            } else if live >= width && actor == Actor::Muster {
                self.checker.breaks(format!("{NAME} is wider than {width}"));
            }
            (self.plans[job].uid, self.checker.jobs[job].submitted) = (new.uid().into(), Some(self.api.now));
        }
    }
}
