//! A job that runs in another cluster. `route` says what its Workload is to store, and `copies` what each
//! cluster is to have, given what is stored.
//!
//! A job never runs twice because of three rules. It is made only in the cluster that its stored Workload
//! names. It can run there only on the admission of its Workload's copy. And that name stays until the
//! cluster has been seen to have neither, or someone has said that it may be given up.

pub mod copies;
mod offers;
mod route;
#[cfg(test)]
mod tests;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::ResourceExt;
use serde_json::{Value, json};

pub use self::route::{Route, route, store};
use super::request::{Clock, Waiting};
use super::workload::{FINISHED, holds};
use crate::api::config::Config;
use crate::api::kueue::Workload;
use crate::api::write::{Kind, Target};
use crate::api::{Json, duration, names, time};
use crate::jobs::kinds::{Origin, Report};
use crate::jobs::{Job, items, section};
use crate::model::{Span, Time};

/// A watch that is down for less is only being renewed.
pub const HICCUP: Span = Span::seconds(3);
/// A live watch is never so far behind.
const LONGEST_LAG: Span = Span::seconds(25);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Link {
    /// What the cluster has is known.
    Live,
    Connecting,
    Down {
        since: Time,
        why: String,
    },
}

/// A job in a worker cluster, without its spec.
#[derive(Clone, Debug)]
pub struct RemoteJob {
    pub kind: Kind,
    pub metadata: ObjectMeta,
    pub status: Json,
    pub report: Report,
}

impl RemoteJob {
    fn target(&self) -> Target {
        Target::new(self.kind.clone(), &self.metadata)
    }
}

/// Why a cluster would not create a copy, or the job.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub message: String,
    pub since: Time,
    /// Otherwise the cluster may only be unwell, or have the very object, if an earlier reply was lost.
    pub is_certain: bool,
}

/// One cluster, as far as it concerns one Workload.
#[derive(Clone, Debug)]
pub struct Site<'a> {
    pub name: &'a str,
    pub server: &'a str,
    pub link: Link,
    /// Whether it has a MultiKueueCluster.
    pub exists: bool,
    /// An admin has declared it so.
    pub is_lost: bool,
    /// Whether it has the job's kind.
    pub serves: bool,
    /// What it has under the Workload's name, from whichever round.
    pub copy: Option<&'a Workload>,
    pub jobs: Vec<&'a RemoteJob>,
    pub refusal: Option<&'a Refusal>,
}

/// The manager's own objects.
#[derive(Clone, Copy)]
pub struct Local<'a> {
    pub workload: &'a Workload,
    pub job: Option<&'a Job>,
    pub config: &'a Config,
}

fn annotation<'a>(meta: &'a ObjectMeta, key: &str) -> Option<&'a str> {
    meta.annotations.as_ref()?.get(key).map(String::as_str)
}

/// Whether a job was made for this very copy, as far as either says. One that comes late is for an earlier.
pub fn belong_together(job: &ObjectMeta, copy: &ObjectMeta) -> bool {
    annotation(job, names::TICKET).zip(annotation(copy, names::TICKET)).is_none_or(|(a, b)| a == b)
}

/// Whether it is a manager's copy of a Workload that no job has joined.
pub fn is_offer(workload: &Workload) -> bool {
    workload.labels().contains_key(names::ORIGIN) && workload.owner_references().is_empty()
}

impl Local<'_> {
    fn ticket(&self) -> String {
        let round = self.workload.dispatch().map_or(0, |it| it.round);
        format!("{}/{round}", self.workload.metadata.uid.as_deref().unwrap_or_default())
    }

    fn has_chosen(&self, site: &Site) -> bool {
        self.workload.cluster() == Some(site.name)
    }

    /// Whether an object is of the present round. What Kueue made has no ticket.
    fn owns(&self, site: &Site, object: &ObjectMeta) -> bool {
        annotation(object, names::TICKET).map_or(self.has_chosen(site), |it| it == self.ticket())
    }

    fn copy_in<'s>(&self, site: &Site<'s>) -> Option<&'s Workload> {
        site.copy.filter(|copy| self.owns(site, &copy.metadata))
    }

    pub fn job_in<'s>(&self, site: &Site<'s>) -> Option<&'s RemoteJob> {
        site.jobs.iter().copied().find(|job| self.has_chosen(site) && self.owns(site, &job.metadata))
    }

    /// Whether the chosen cluster's kubeconfig has come to name another server.
    fn has_new_server(&self, site: &Site) -> bool {
        let stored = self.workload.dispatch().and_then(|it| it.server.as_deref());
        self.has_chosen(site) && stored.is_some_and(|server| server != site.server)
    }

    /// Why what runs in a cluster cannot be known.
    fn outage(&self, site: &Site, clock: &mut Clock) -> Option<String> {
        match &site.link {
            Link::Down { since, why } if clock.elapsed(*since, HICCUP) => Some(why.clone()),
            Link::Live if self.has_new_server(site) && self.copy_in(site).is_none() => {
                Some("its kubeconfig now leads to another server, which does not have the job".into())
            }
            _ => None,
        }
    }

    /// Whether the job may run elsewhere, whatever this cluster still has.
    fn gives_up(&self, site: &Site, clock: &mut Clock) -> bool {
        let patience = match self.job.and_then(|job| annotation(job.meta(), names::MOVE_IF_UNREACHABLE)) {
            Some("true") => Some(self.config.multi_kueue.worker_lost_timeout),
            other => other.and_then(|text| duration::parse(text).ok()),
        };
        match (&site.link, patience) {
            _ if site.is_lost => true,
            (Link::Down { since, .. }, Some(patience)) => clock.elapsed(*since, patience.max(HICCUP)),
            _ => false,
        }
    }

    /// Whether pods of the job may be running in the chosen cluster.
    pub fn may_have_pods(&self, site: &Site, clock: &mut Clock) -> bool {
        let is_kept = |it: &Workload| it.finalizers().iter().any(|name| name == names::IN_USE);
        // A worker's muster keeps a copy for as long as it has pods.
        let is_busy = site.copy.is_some_and(|copy| !holds(copy, FINISHED) || is_kept(copy));
        let is_out_of_reach = self.outage(site, clock).is_some();
        match holds(self.workload, FINISHED) {
            _ if self.gives_up(site, clock) => false,
            // It will not run again, so its quota need not wait for the cluster to return.
            true => is_kept(self.workload) && !is_out_of_reach && (site.link != Link::Live || is_busy),
            false => is_out_of_reach || site.link != Link::Live || is_busy || !site.jobs.is_empty(),
        }
    }
}

/// The status that shows `copy`'s, and `waiting`, unless the job has it already.
///
/// Without a copy it is that of a job that waits, or if it `has_cluster`, what was last seen.
pub fn mirror(
    job: &Job,
    copy: Option<&RemoteJob>,
    has_cluster: bool,
    waiting: Option<&Waiting>,
    now: Time,
) -> Option<Value> {
    let mut object = job.value();
    let own = plain(object["status"].take());
    let source = copy.filter(|it| it.metadata.deletion_timestamp.is_none() || it.report.outcome.is_some());
    let mut status = match source.map(|it| it.status.value()) {
        Some(theirs) if theirs.is_object() => job.adapter.mirror(&own, Some(theirs)),
        _ if has_cluster || !job.is_suspended() => without_waiting(own.clone()),
        _ if own.is_null() && waiting.is_none() => return None,
        _ => job.adapter.mirror(&own, None),
    };
    let has_a_voice = job.info().origin == Origin::Muster || job.info().shows_waiting();
    if let Some(waiting) =
        waiting.filter(|_| has_a_voice && copy.is_none_or(|it| it.report.outcome.is_none()))
    {
        let shown = items(&own["conditions"]).iter().find(|it| it["type"] == names::WAITING);
        let since = shown.map_or(json!(time::from_model(now)), |it| it["lastTransitionTime"].clone());
        let condition = json!({
            "type": names::WAITING, "status": "True", "reason": waiting.reason(), "message": waiting.message(),
            "lastTransitionTime": since,
        });
        status = without_waiting(status);
        // The last condition of a PyTorchJob is taken for its state.
        crate::jobs::list(&mut status, &[], "conditions").insert(0, condition);
    }
    // As it would come back, without the fields that this cluster's kind lacks.
    object["status"] = status.clone();
    let stored = Job::of_value(&object).map(|it| plain(it.value()["status"].take()));
    (stored != Some(own)).then_some(status)
}

fn without_waiting(mut status: Value) -> Value {
    if let Some(Value::Array(all)) = section(&mut status, &[]).get_mut("conditions") {
        all.retain(|it| it["type"] != names::WAITING);
    }
    status
}

/// Without the empty fields, which an API server may add or drop.
fn plain(value: Value) -> Value {
    match value {
        Value::Object(fields) => {
            let fields = fields.into_iter().map(|(key, it)| (key, plain(it))).filter(|(_, it)| !it.is_null());
            Some(serde_json::Map::from_iter(fields))
                .filter(|all| !all.is_empty())
                .map_or(Value::Null, Value::Object)
        }
        Value::Array(all) if all.is_empty() => Value::Null,
        Value::Array(all) => all.into_iter().map(plain).collect(),
        other => other,
    }
}
