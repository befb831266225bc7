//! Where a Workload that holds quota is to run, and whether it still does.

use super::{LONGEST_LAG, Link, Local, Site, offers};
use crate::api::kueue::{AdmissionCheckState, CheckState, Dispatch, Workload, WorkloadStatus};
use crate::api::{conditions, names};
use crate::lifecycle::eviction;
use crate::lifecycle::request::{Clock, Waiting};
use crate::lifecycle::workload::{self, ADMITTED, EVICTED, FINISHED, holds};
use crate::model::{Cause, Time};

/// What its Workload is to store.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Route {
    pub cluster: Option<String>,
    pub nominated: Vec<String>,
    pub dispatch: Dispatch,
    /// That of the admission check, with its message.
    pub state: CheckState,
    pub message: String,
    /// Why no cluster has admitted it.
    pub waiting: Option<Waiting>,
    /// What holds it up although one has.
    pub stall: Option<Waiting>,
    /// Its cluster has stopped it at its time limit.
    pub is_out_of_time: bool,
}

/// `sites` are the clusters that it may go to, the preferred first, or else the one that was chosen.
/// Unless it `may_start`, none is chosen.
pub fn route(
    local: &Local,
    check: Option<&AdmissionCheckState>,
    sites: &[Site],
    may_start: bool,
    clock: &mut Clock,
) -> Route {
    let workload = local.workload;
    let mut route = Route {
        cluster: workload.cluster().map(String::from),
        nominated: workload.nominated_clusters().to_vec(),
        dispatch: workload.dispatch().cloned().unwrap_or_default(),
        state: check.map_or(CheckState::Ready, |check| check.state),
        message: check.map(|check| check.message.clone()).unwrap_or_default(),
        ..Route::default()
    };
    let is_ending =
        holds(workload, EVICTED) || matches!(route.state, CheckState::Retry | CheckState::Rejected);
    match sites.iter().find(|site| local.has_chosen(site)) {
        Some(site) => {
            if let Some(why) = local.outage(site, clock).filter(|_| !local.gives_up(site, clock)) {
                route.stall = Some(unreachable(site, &why));
            } else if site.link == Link::Live && local.copy_in(site).is_some() {
                route.dispatch.server = Some(site.server.into());
            }
            if !is_ending && route.stall.is_none() {
                route.follow(local, site, clock);
            }
        }
        None if is_ending => {}
        None if route.state == CheckState::Ready => route.retry("no cluster is on record for it".into()),
        None => offers::weigh(&mut route, local, sites, may_start, clock),
    }
    route
}

fn unreachable(site: &Site, why: &str) -> Waiting {
    let name = site.name;
    let what = format!("its cluster {name} is unreachable ({why}), and the job may still be running there");
    let advice = format!(
        "nothing, if the cluster returns. If it has gone for good, an admin {} `muster fleet lost {name}`.",
        if site.exists { "runs" } else { "creates its MultiKueueCluster again, and runs" }
    );
    Waiting::new(Cause::Unreachable, &what, &advice)
}

impl Route {
    pub(super) fn retry(&mut self, message: String) {
        (self.state, self.message) = (CheckState::Retry, message);
    }

    fn leave_for_good(&mut self, site: &Site, message: String) {
        self.dispatch.refused_by.retain(|name| name != site.name);
        self.dispatch.refused_by.push(site.name.into());
        self.retry(message);
    }

    fn follow(&mut self, local: &Local, site: &Site, clock: &mut Clock) {
        let (name, job) = (site.name, local.job_in(site));
        if job.is_some_and(|job| job.report.outcome.is_some() && !job.report.is_winding_up) {
            return;
        } else if local.gives_up(site, clock) {
            let why = if site.is_lost { "was declared lost" } else { "has been unreachable for too long" };
            return self.retry(format!("its cluster {name} {why}"));
        } else if site.link != Link::Live {
            return;
        }
        let copy = local.copy_in(site).filter(|copy| copy.metadata.deletion_timestamp.is_none());
        let Some(copy) = copy else { return self.retry(format!("it was deleted in cluster {name}")) };
        let said = |kind| conditions::find(copy.conditions(), kind).filter(|it| it.status == "True");
        if let Some(end) = said(FINISHED) {
            let ended_at = conditions::since(copy.conditions(), FINISHED).unwrap_or(clock.now);
            match end.reason.as_str() {
                "Succeeded" | "Failed" if job.is_some() || !clock.elapsed(ended_at, LONGEST_LAG) => {}
                // To run it again might be to do its work twice.
                reason @ ("Succeeded" | "Failed") => {
                    self.state = CheckState::Rejected;
                    self.message =
                        format!("it ended in cluster {name} as {reason}, and was deleted there unread");
                }
                "OutOfSync" => self.leave_for_good(site, format!("in cluster {name}, {}", end.message)),
                _ => self.retry(format!("in cluster {name}, {}", end.message)),
            }
        } else if eviction::is_out_of_time(copy) {
            self.is_out_of_time = true;
        } else if !workload::may_run(copy) {
            // Another cluster would know nothing of the work that is done, or of the nodes that would not do.
            let has_a_stake =
                job.is_some_and(|it| it.report.succeeded_pods > Some(0)) || eviction::has_strikes(copy);
            let why = said(EVICTED).map_or("it lost its admission", |it| &it.message);
            match has_a_stake && workload::is_active(copy) {
                true => self.stall = offers::answer(copy).map(|it| it.within(&format!("In cluster {name}:"))),
                false => self.retry(format!("it was evicted in cluster {name}: {why}")),
            }
        } else if let Some(refusal) = site.refusal.filter(|_| job.is_none()) {
            let what = format!("cluster {name} refuses the job: {}", refusal.message);
            let advice =
                "correct the job, or have an admin see to that cluster and to the manager's rights in it.";
            self.stall = Some(Waiting::new(Cause::Backoff, &what, advice));
            if refusal.is_certain || clock.elapsed(refusal.since, LONGEST_LAG) {
                self.leave_for_good(site, what);
            }
        } else if let Some(held_up) = said(names::WAITING).and(offers::answer(copy)) {
            self.stall = Some(held_up.within(&format!("In cluster {name}:")));
        }
    }
}

/// Adds the route to `status`, which is to replace that of `stored`. A round ends once the quota has
/// been given back and no pod is left.
pub fn store(
    stored: &Workload,
    status: &mut WorkloadStatus,
    route: Option<&Route>,
    has_pods: bool,
    now: Time,
) {
    if status.admission.is_none() {
        let was_offered = stored.admission().is_some() && !status.nominated_cluster_names.is_empty();
        if !has_pods && (was_offered || status.cluster_name.is_some()) {
            (status.cluster_name, status.nominated_cluster_names) = (None, Vec::new());
            status.dispatch = Some(next_round(status.dispatch.take().unwrap_or_default()));
        }
    } else if let Some(route) = route.filter(|_| !conditions::holds(&status.conditions, FINISHED)) {
        (status.cluster_name, status.nominated_cluster_names) =
            (route.cluster.clone(), route.nominated.clone());
        status.dispatch = Some(route.dispatch.clone()).filter(|it| *it != Dispatch::default());
        if conditions::holds(&status.conditions, ADMITTED) {
            workload::show(&mut status.conditions, route.stall.as_ref(), now);
        }
    }
}

pub(super) fn next_round(last: Dispatch) -> Dispatch {
    let Dispatch { round, refused_by, is_hopeless, .. } = last;
    Dispatch { round: round.wrapping_add(1), refused_by, is_hopeless, ..Dispatch::default() }
}
