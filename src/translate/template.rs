//! A pod template as scheduling reads it, and the pod that the API server will make of it.

use k8s_openapi::api::core::v1::{Affinity, Toleration, TopologySpreadConstraint};

use super::environment::{Environment, unknown};
use super::fields::{List, OrEmpty, Quantities, Word, partial};
use super::limit_range::LimitRange;
use super::requests::{self, Container, Requirements};
use super::storage::Claim;
use crate::model::{Labels, Name, Resources};

partial! {
    pub struct Template {
        pub metadata: OrEmpty<Metadata>,
        pub spec: Spec,
    }

    pub struct Metadata {
        pub labels: OrEmpty<Labels>,
    }

    pub struct Spec {
        pub containers: List<Container>,
        pub init_containers: List<Container>,
        pub resources: OrEmpty<Requirements>,
        pub overhead: Quantities,
        pub runtime_class_name: Word,
        pub active_deadline_seconds: Option<i64>,
        pub scheduler_name: Word,
        pub priority_class_name: Word,
        pub preemption_policy: Word,
        pub node_name: Word,
        pub node_selector: OrEmpty<Labels>,
        pub affinity: OrEmpty<Affinity>,
        pub tolerations: List<Toleration>,
        pub topology_spread_constraints: List<TopologySpreadConstraint>,
        pub host_network: OrEmpty<bool>,
        pub volumes: List<Volume>,
        pub resource_claims: List<PodClaim>,
    }

    pub struct PodClaim {
        pub name: Word,
        pub resource_claim_template_name: Word,
    }

    pub struct Volume {
        pub name: Word,
        pub persistent_volume_claim: Option<ClaimName>,
        pub ephemeral: Option<Ephemeral>,
    }

    pub struct Ephemeral {
        pub volume_claim_template: OrEmpty<Claim>,
    }

    pub struct ClaimName {
        pub claim_name: Word,
    }
}

impl Template {
    /// Reads a template, with limits standing in for the requests that it leaves out.
    pub fn parse(json: &str) -> Result<Self, String> {
        let mut template: Self = serde_json::from_str(json).map_err(|error| {
            // Tracking the path is slow, so only a template that has failed is read that way.
            let value = serde_json::from_str::<serde_json::Value>(json).unwrap_or_default();
            serde_path_to_error::deserialize::<_, Self>(value)
                .err()
                .map_or(error.to_string(), |e| e.to_string())
        })?;
        template.spec.default_requests();
        Ok(template)
    }
}

impl Spec {
    pub fn requests(&self) -> Resources {
        requests::of_pod(self.peak(|asked| &asked.requests), &self.resources.requests, &self.overhead)
    }

    pub fn limits(&self) -> Resources {
        requests::with_pod_level(self.peak(|asked| &asked.limits), &self.resources.limits)
    }

    fn peak(&self, list: fn(&Requirements) -> &Quantities) -> Resources {
        requests::peak(&self.containers, &self.init_containers, |each| list(&each.resources).resources())
    }

    fn each_container(&mut self) -> impl Iterator<Item = &mut Container> {
        self.containers.0.iter_mut().chain(&mut self.init_containers.0)
    }

    fn default_requests(&mut self) {
        for container in self.each_container() {
            let Requirements { requests, limits } = &mut container.resources.0;
            requests.fill(limits.iter());
        }
        if self.resources.limits.iter().next().is_some() {
            let containers = self.peak(|asked| &asked.requests);
            let Requirements { requests, limits } = &mut self.resources.0;
            requests.fill(containers.iter().filter(|(name, _)| matches!(&***name, "cpu" | "memory")));
            requests.fill(limits.iter());
        }
    }

    /// Does what the API server's admission will do to each pod. The error is why it would refuse.
    pub(super) fn admit(&mut self, namespace: &str, environment: &Environment) -> Result<(), String> {
        if !self.node_name.is_empty() {
            let advice = "a queued pod cannot skip the scheduler, so select the node by its hostname label";
            return Err(format!("spec.nodeName is {:?}; {advice}", &*self.node_name));
        }
        self.apply_runtime_class(environment)?;
        let ranges = environment.limit_ranges_in(namespace);
        for Container { name, resources, .. } in self.each_container() {
            let name = &**name;
            ranges.iter().for_each(|(_, range)| range.fill(&mut resources.0));
            let checked = check(&ranges, "Container", resources).and_then(|()| within_limits(resources));
            checked.map_err(|why| format!("container {name:?} {why}"))?;
        }
        let mut whole = Requirements::default();
        whole
            .requests
            .fill(requests::with_pod_level(self.peak(|c| &c.requests), &self.resources.requests).iter());
        whole.limits.fill(self.limits().iter());
        check(&ranges, "Pod", &whole)
            .and_then(|()| within_limits(&self.resources))
            .map_err(|why| format!("the pod {why}"))
    }

    fn apply_runtime_class(&mut self, environment: &Environment) -> Result<(), String> {
        let (name, classes) = (&*self.runtime_class_name, &environment.runtime_classes);
        if name.is_empty() {
            return Ok(());
        }
        let class = classes.get(name).ok_or_else(|| unknown("RuntimeClass", name, classes))?;
        self.overhead.fill(class.overhead.pod_fixed.iter());
        self.tolerations.0.extend(class.scheduling.tolerations.iter().cloned());
        for (key, value) in class.scheduling.node_selector.iter() {
            if let Some(own) =
                self.node_selector.0.insert(key.clone(), value.clone()).filter(|own| own != value)
            {
                return Err(format!(
                    "the node selector has {key}={own}, but RuntimeClass {name:?} needs {value}"
                ));
            }
        }
        Ok(())
    }
}

fn check(ranges: &[(&Name, &LimitRange)], scope: &str, asked: &Requirements) -> Result<(), String> {
    ranges.iter().try_for_each(|(name, range)| {
        range.check(scope, asked).map_err(|why| format!("{why} in LimitRange {name:?}"))
    })
}

fn within_limits(asked: &Requirements) -> Result<(), String> {
    for (resource, request) in asked.requests.iter() {
        if let Some(limit) = asked.limits.get(resource).filter(|limit| *limit < request) {
            let (request, limit) = (request.canonical(resource), limit.canonical(resource));
            return Err(format!(
                "requests {request} of {resource}, above its limit of {limit} (its own or a LimitRange's)"
            ));
        }
    }
    Ok(())
}
