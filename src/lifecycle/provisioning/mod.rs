//! Kueue's provisioning check: a gang that has quota asks Cluster Autoscaler for all its nodes at once.
//!
//! Each step makes what is missing and deletes whatever no check has claimed. A request is never edited, and
//! serves one reservation of quota only.

mod objects;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::json;

use self::objects::Pods;
use super::{eviction, workload};
use crate::api::conditions;
use crate::api::kueue::{
    AdmissionCheckState, CheckState, PodSetUpdate, ProvisioningRequestConfigSpec as Settings, ResourceFlavor,
    Workload,
};
use crate::api::provisioning_request::{CLASS, CONSUMES, ProvisioningRequest};
use crate::api::write::{Kind, Target, Write};
use crate::jobs::{owner_reference, ownership};
use crate::model::Name;

/// On a request and its templates: how often their Workload had been evicted when they were made.
const STAMP: &str = "muster.dev/evictions";
const MOST_MESSAGE: usize = 1024;

/// The Workload that a check is about.
pub struct Subject<'a> {
    pub workload: &'a Workload,
    pub job: Option<&'a ObjectMeta>,
    pub flavors: &'a BTreeMap<Name, ResourceFlavor>,
    /// Stands in for the job's images.
    pub image: &'a str,
    /// Why the API server last refused an object that was made for it.
    pub refusal: Option<&'a str>,
}

impl Subject<'_> {
    fn name(&self) -> &str {
        self.workload.metadata.name.as_deref().unwrap_or_default()
    }

    fn stamp(&self) -> String {
        eviction::count(self.workload).to_string()
    }

    /// Whether an object was made for the present reservation. Kueue's have no stamp.
    fn owns(&self, object: &ObjectMeta) -> bool {
        let stamp = object.annotations.as_ref().and_then(|all| all.get(STAMP));
        is_controlled_by(object, &self.workload.metadata) && stamp.is_none_or(|stamp| *stamp == self.stamp())
    }
}

fn is_controlled_by(object: &ObjectMeta, owner: &ObjectMeta) -> bool {
    ownership::controller(object).is_some_and(|it| Some(&it.uid) == owner.uid.as_ref())
}

/// What has been made for a Workload of one name, each by its own name.
#[derive(Default)]
pub struct Made {
    pub requests: BTreeMap<Name, ProvisioningRequest>,
    pub templates: BTreeMap<Name, ObjectMeta>,
}

pub fn template_kind() -> Kind {
    Kind::new("v1", "PodTemplate")
}

/// The request whose nodes a check has given to a pod set, or to any.
pub fn consumed<'a>(check: &'a AdmissionCheckState, pod_set: Option<&str>) -> Option<&'a String> {
    let mut updates = check.pod_set_updates.iter().filter(|it| pod_set.is_none_or(|name| it.name == name));
    updates.find_map(|update| update.annotations.get(CONSUMES))
}

pub struct Step<'a> {
    subject: &'a Subject<'a>,
    made: &'a Made,
    /// The objects that a check has claimed.
    kept: Vec<&'a ObjectMeta>,
    writes: Vec<Write>,
}

impl<'a> Step<'a> {
    pub fn new(subject: &'a Subject<'a>, made: &'a Made) -> Self {
        Self { subject, made, kept: Vec::new(), writes: Vec::new() }
    }

    /// Brings one check of a Workload that holds quota up to date. `settings` is an error if it has none.
    pub fn answer(&mut self, state: &mut AdmissionCheckState, settings: Result<&Settings, String>) {
        let (subject, is_admitted) =
            (self.subject, workload::holds(self.subject.workload, workload::ADMITTED));
        let attempt = state.retry_count.unwrap_or(0).max(0).saturating_add(1);
        let name = consumed(state, None).cloned();
        let name = name.unwrap_or_else(|| objects::request_name(subject, &state.name, attempt));
        let is_pending = state.state == CheckState::Pending;
        let request = self.made.requests.get(&*name).filter(|request| {
            let is_outdated = settings.as_ref().is_ok_and(|it| is_pending && !self.follows(request, it));
            subject.owns(&request.metadata) && request.metadata.deletion_timestamp.is_none() && !is_outdated
        });
        request.into_iter().for_each(|request| self.keep(request));
        match (state.state, request, settings) {
            (CheckState::Retry | CheckState::Rejected, ..) => {}
            (CheckState::Pending, _, Err(flaw)) => set(state, CheckState::Pending, &flaw),
            (CheckState::Pending, _, Ok(settings))
                if is_admitted || objects::needed(subject, settings).is_empty() =>
            {
                self.kept.retain(|kept| request.is_none_or(|it| kept.uid != it.metadata.uid));
                set(state, CheckState::Ready, "it needs no ProvisioningRequest");
            }
            (_, Some(request), settings) => {
                let usual = Settings::default();
                judge(subject, state, request, settings.unwrap_or(&usual), attempt)
            }
            (CheckState::Pending, None, Ok(settings)) => {
                self.ask(settings, &name);
                let refused = subject.refusal.map(|why| format!("its ProvisioningRequest is refused: {why}"));
                set(state, CheckState::Pending, &refused.unwrap_or_default());
            }
            (CheckState::Ready, None, _) if !is_admitted && consumed(state, None).is_some() => {
                set(state, CheckState::Pending, &format!("ProvisioningRequest {name} was deleted"))
            }
            (CheckState::Ready, None, _) => {}
        }
    }

    /// Whether the settings would still make this request.
    fn follows(&self, request: &ProvisioningRequest, settings: &Settings) -> bool {
        request.spec.provisioning_class_name == settings.provisioning_class_name
            && request.spec.parameters == objects::parameters(self.subject, settings)
    }

    /// The request takes its templates over, so that they go with it.
    fn keep(&mut self, request: &'a ProvisioningRequest) {
        self.kept.push(&request.metadata);
        let named =
            request.spec.pod_sets.iter().filter_map(|it| self.made.templates.get(&*it.pod_template_ref.name));
        for template in named {
            self.kept.push(template);
            if !is_controlled_by(template, &request.metadata) {
                let mut owner = owner_reference(Kind::of::<ProvisioningRequest>(), &request.metadata);
                owner.block_owner_deletion = None;
                let patch = json!({"metadata": {"ownerReferences": [owner]}});
                self.writes.push(Target::new(template_kind(), template).patch(patch));
            }
        }
    }

    /// Makes the templates, and once they are all seen, the request. Outdated ones of the same names go first.
    fn ask(&mut self, settings: &Settings, name: &str) {
        let (subject, needed) = (self.subject, objects::needed(self.subject, settings));
        let namespace = subject.workload.metadata.namespace.as_deref().unwrap_or_default();
        let mut is_ready = !self.made.requests.contains_key(name);
        for pods in &needed {
            match self.made.templates.get(&*pods.template_name(name)) {
                Some(template) if subject.owns(template) => self.kept.push(template),
                Some(_) => is_ready = false,
                None => {
                    is_ready = false;
                    self.writes.push(Write::create(namespace, pods.template(subject, name)));
                }
            }
        }
        if is_ready {
            self.writes.push(Write::create(namespace, objects::request(subject, settings, name, &needed)));
        }
    }

    pub fn finish(mut self) -> Vec<Write> {
        let requests =
            self.made.requests.values().map(|it| (Kind::of::<ProvisioningRequest>(), &it.metadata));
        for (kind, object) in requests.chain(self.made.templates.values().map(|it| (template_kind(), it))) {
            if object.deletion_timestamp.is_none() && self.kept.iter().all(|kept| kept.uid != object.uid) {
                self.writes.push(Target::new(kind, object).any_version().delete());
            }
        }
        self.writes
    }
}

fn set(check: &mut AdmissionCheckState, state: CheckState, message: &str) {
    (check.state, check.message) = (state, message.chars().take(MOST_MESSAGE).collect());
    if state == CheckState::Pending {
        check.pod_set_updates.clear();
    }
}

/// Reads the autoscaler's answer.
fn judge(
    subject: &Subject,
    state: &mut AdmissionCheckState,
    request: &ProvisioningRequest,
    settings: &Settings,
    attempt: i32,
) {
    let all = request.status.as_ref().map_or(&[][..], |status| &status.conditions);
    let said = |kind: &str| conditions::find(all, kind).map(|condition| condition.message.as_str());
    let holds = |kind: &str| conditions::holds(all, kind);
    // Once its pods have the nodes, a gang needs no booking.
    let has_lost_booking = holds("BookingExpired") && !workload::holds(subject.workload, workload::ADMITTED);
    let name = request.metadata.name.as_deref().unwrap_or_default();
    let tell = |what: &str, kind: &str| match said(kind).filter(|message| !message.is_empty()) {
        Some(message) => format!("ProvisioningRequest {name} {what}: {message}"),
        None => format!("ProvisioningRequest {name} {what}"),
    };
    if holds("Failed") {
        retry(state, settings, attempt, &tell("failed", "Failed"));
    } else if holds("CapacityRevoked") {
        set(state, CheckState::Rejected, &tell("lost its nodes", "CapacityRevoked"));
    } else if has_lost_booking {
        retry(state, settings, attempt, &tell("lost its booking", "BookingExpired"));
    } else if state.state == CheckState::Pending && holds("Provisioned") {
        state.pod_set_updates = updates(request, settings, &objects::needed(subject, settings));
        set(state, CheckState::Ready, &tell("is met", "Provisioned"));
    } else if state.state == CheckState::Pending {
        let what = if holds("Accepted") { "is accepted" } else { "has no answer yet" };
        set(state, CheckState::Pending, &tell(what, "Provisioned"));
    }
}

fn retry(state: &mut AdmissionCheckState, settings: &Settings, attempt: i32, why: &str) {
    let strategy = settings.retry_strategy.clone().unwrap_or_default();
    if attempt > strategy.backoff_limit_count {
        return set(state, CheckState::Rejected, why);
    }
    let doubled = strategy.backoff_base_seconds.saturating_mul(1 << (attempt - 1).min(30));
    state.requeue_after_seconds = Some(doubled.min(strategy.backoff_max_seconds).max(0));
    set(state, CheckState::Retry, why);
}

/// What ties the pods to the request, and to its nodes.
fn updates(request: &ProvisioningRequest, settings: &Settings, needed: &[Pods]) -> Vec<PodSetUpdate> {
    let name = request.metadata.name.clone().unwrap_or_default();
    let selectors = settings.pod_set_updates.iter().flat_map(|updates| &updates.node_selector);
    let node_selector = selectors.filter_map(|selector| {
        let details = &request.status.as_ref()?.provisioning_class_details;
        Some((selector.key.clone(), details.get(&selector.value_from_provisioning_class_detail)?.clone()))
    });
    let update = PodSetUpdate {
        annotations: [(CONSUMES.into(), name), (CLASS.into(), request.spec.provisioning_class_name.clone())]
            .into(),
        node_selector: node_selector.collect(),
        ..PodSetUpdate::default()
    };
    let pod_sets = needed.iter().flat_map(|pods| &pods.pod_sets);
    pod_sets.map(|name| PodSetUpdate { name: name.clone(), ..update.clone() }).collect()
}
