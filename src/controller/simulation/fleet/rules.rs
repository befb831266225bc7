//! What must hold across clusters.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::super::api_server::Change;
use super::super::jobs::rank_of;
use super::super::objects::Object;
use super::super::tests::describe;
use super::{Fleet, Situation, WORKERS};
use crate::api::{indexes, names};

#[derive(Default)]
pub struct Watched {
    /// Those that have opted in, and those of a cluster that was declared lost.
    pub may_run_twice: BTreeSet<usize>,
    is_lost: [bool; 2],
    /// Those that a worker has stored as having succeeded.
    done: BTreeSet<usize>,
    /// For each round of each Workload, the worker in which it might preempt before it had a job.
    open: BTreeMap<String, usize>,
    pub story: Option<Vec<String>>,
}

fn has_succeeded(job: &Value) -> bool {
    job.phase() == "Succeeded" || job.holds("Succeeded") || job.holds("Complete")
}

impl Fleet {
    fn narrate(&mut self, place: &str, Change { at, key, after, .. }: &Change) {
        let Some(story) = &mut self.watched.story else { return };
        let state = after.as_deref().map_or("gone".into(), |it| {
            let route = ["clusterName", "nominatedClusterNames", "dispatch"].map(|key| &it["status"][key]);
            let route = route.iter().filter(|it| !it.is_null()).map(|it| format!(" {it}"));
            describe(it) + &route.collect::<String>()
        });
        story.push(format!("{} {place} {} {} {state}", at.format("%T%.3f"), key.0, key.2));
    }

    pub(super) fn note_declaration(&mut self, worker: usize, is_lost: bool) {
        self.watched.is_lost[worker] = is_lost;
        self.excuse_lost_jobs();
    }

    fn excuse_lost_jobs(&mut self) {
        for job in 0..self.manager.plans.len() {
            let cluster = self.manager.workload_of(job).map(|it| it.text("/status/clusterName"));
            if WORKERS
                .iter()
                .zip(self.watched.is_lost)
                .any(|(name, is_lost)| is_lost && cluster == Some(name))
            {
                self.watched.may_run_twice.insert(job);
                self.met.insert(Situation::JobLeavesALostCluster);
            }
        }
    }

    pub(super) fn check_manager(&mut self, change: &Change) -> Result<(), String> {
        self.narrate("manager", change);
        let (kind, _, name) = &change.key;
        let job = self.manager.plans.iter().position(|plan| plan.key() == change.key);
        if kind == "Pod" {
            return Err(format!("the manager has pod {name}"));
        } else if kind == "Workload" && self.watched.is_lost.contains(&true) {
            self.excuse_lost_jobs();
        }
        match job.filter(|_| change.after.as_deref().is_some_and(has_succeeded)) {
            Some(job) if !self.watched.done.contains(&job) => {
                Err(format!("{name} has succeeded in no worker"))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn check_worker(&mut self, worker: usize, change: &Change) -> Result<(), String> {
        self.narrate(WORKERS[worker], change);
        let (Some(object), (kind, _, name)) = (change.after.as_deref(), &change.key) else { return Ok(()) };
        let job = self.manager.plans.iter().position(|plan| plan.key() == change.key);
        self.watched.done.extend(job.filter(|_| has_succeeded(object)));
        let is_offer = kind == "Workload" && object.items("/metadata/ownerReferences").is_empty();
        if let Some(ticket) = object["metadata"]["annotations"][names::TICKET].as_str()
            && is_offer
            && object.items("/spec/preemptionGates").is_empty()
            && self
                .manager
                .api
                .list("Workload")
                .all(|it| it.name() != name || it.text("/status/clusterName").is_empty())
        {
            self.met.insert(Situation::GateOpens);
            if *self.watched.open.entry(ticket.into()).or_insert(worker) != worker {
                return Err(format!("{name} may preempt in two clusters"));
            }
        }
        let starts = kind == "Pod"
            && object.phase() == "Running"
            && change.before.as_ref().is_some_and(|it| it.phase() == "Pending");
        let Some((job, rank)) = rank_of(object).filter(|_| starts) else { return Ok(()) };
        let completed = self.manager.job_object(job).map_or("", |it| it.text("/status/completedIndexes"));
        let is_repeated = indexes::parse(completed).any(|run| run.contains(&rank));
        let elsewhere = || self.workers[1 - worker].processes.values().filter(|it| it.job == job);
        self.met.extend(elsewhere().next().map(|_| Situation::JobMoves));
        match elsewhere().any(|it| it.runs()) {
            _ if self.watched.may_run_twice.contains(&job) => Ok(()),
            true => Err(format!("{name} starts while its job runs in the other cluster")),
            false if is_repeated => Err(format!("{name} starts after the manager has counted its index")),
            false if self.watched.done.contains(&job) => {
                Err(format!("{name} starts after its job has succeeded"))
            }
            false => Ok(()),
        }
    }

    pub(super) fn unfinished(&self) -> Option<String> {
        let is_over = |job: usize| {
            let has_ended = |it: &std::rc::Rc<Value>| it.holds("Finished") || it["spec"]["active"] == false;
            self.manager.job_object(job).is_none() || self.manager.workload_of(job).is_some_and(has_ended)
        };
        (0..self.manager.plans.len())
            .find(|job| !is_over(*job))
            .map(|job| self.manager.plans[job].name.clone())
    }

    pub(super) fn check_workers_are_empty(&self) -> Result<(), String> {
        let holds_quota = |it: &&std::rc::Rc<Value>| {
            it.is_terminating() || (it.holds("QuotaReserved") && !it.holds("Finished"))
        };
        if let Some(workload) = self.manager.api.list("Workload").find(holds_quota) {
            return Err(format!("{} keeps its quota", workload.name()));
        }
        for (name, worker) in WORKERS.iter().zip(&self.workers) {
            let kinds = ["AppWrapper", "PyTorchJob", "Job", "Workload", "Pod"];
            if let Some(left) = kinds.iter().flat_map(|kind| worker.api.list(kind)).next() {
                return Err(format!("{} {} is left in {name}", left.text("/kind"), left.name()));
            }
        }
        Ok(())
    }
}
