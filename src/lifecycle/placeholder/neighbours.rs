//! What a gang's pods ask of the pods around them, restated for its placeholders, which have none of their labels.

use serde_json::{Value, json};

use super::{DOMAIN, GANG, Gang, POD_SET, requirement};
use crate::jobs::{PREFERRED, REQUIRED, list};
use crate::model::{HOSTNAME, Level, PodRule, PodSelector, PodSet, PodTerm, Selector, Test, WHOLE_CLUSTER};

const LONGEST_LABEL_VALUE: usize = 63;

fn terms(set: &PodSet) -> &[PodTerm] {
    set.identity.as_ref().map_or(&[], |pod| &pod.terms)
}

/// A selector of namespaces is taken to select the job's own.
fn selects(term: &PodTerm, set: &PodSet) -> bool {
    let Some(pod) = &set.identity else { return false };
    term.pods.iter().all(|it| {
        pod.has_labels(&it.labels)
            && it.claim.as_ref().is_none_or(|claim| pod.claims.contains(claim))
            && (it.namespaces.contains(&pod.namespace) || it.namespace_selector.is_some())
    })
}

/// Whether all the pods of both must be on one node.
pub fn share_a_node(one: &PodSet, other: &PodSet) -> bool {
    let is_on_one =
        |set: &PodSet| matches!(&set.shape.topology.level, Level::Required(key) if key == HOSTNAME);
    let follows = |set: &PodSet, leader: &PodSet| {
        terms(set).iter().any(|term| {
            matches!(&term.rule, PodRule::Near(keys) if keys.iter().any(|key| key == HOSTNAME))
                && selects(term, leader)
                && (selects(term, set) || leader.count == 1)
        })
    };
    (is_on_one(one) && is_one_group(one, other)) || follows(one, other) || follows(other, one)
}

fn is_one_group(one: &PodSet, other: &PodSet) -> bool {
    let group = &one.shape.topology.group;
    one.name == other.name || (group.is_some() && *group == other.shape.topology.group)
}

impl Gang<'_> {
    /// Carries over its pod affinity and spread, and its volumes' access modes. A term about the job's own pods is
    /// about their placeholders.
    pub(super) fn relate(&self, pod: &mut Value, set: &PodSet) {
        for term in terms(set) {
            let (own, is_own) = (self.own(term), self.sets.iter().any(|set| selects(term, set)));
            let others = term.pods.iter().map(|pods| self.others(pods));
            let mut add = |kind: &str, key: &str, term: Option<Value>| {
                let Some(mut term) = term else { return };
                term["topologyKey"] = key.into();
                list(pod, &["spec", "affinity", kind], REQUIRED).push(term);
            };
            match &term.rule {
                PodRule::Apart(key) if key == WHOLE_CLUSTER => {}
                PodRule::Apart(key) => others.chain([own]).for_each(|it| add("podAntiAffinity", key, it)),
                PodRule::Near(keys) if is_own => {
                    keys.iter().for_each(|key| add("podAffinity", key, own.clone()))
                }
                PodRule::Near(keys) => {
                    keys.iter().zip(others).for_each(|(key, it)| add("podAffinity", key, it))
                }
                PodRule::Spread(spread) => {
                    let Some(counted) = own.into_iter().chain(others.flatten()).next() else { continue };
                    let policy = |is_heeded| if is_heeded { "Honor" } else { "Ignore" };
                    list(pod, &["spec"], "topologySpreadConstraints").push(json!({
                        "labelSelector": counted["labelSelector"],
                        "topologyKey": spread.key,
                        "maxSkew": spread.max_skew,
                        "minDomains": spread.min_domains,
                        "whenUnsatisfiable": "DoNotSchedule",
                        "nodeAffinityPolicy": policy(spread.node_affinity.is_some()),
                        "nodeTaintsPolicy": policy(spread.heeds_taints),
                    }));
                }
            }
        }
    }

    /// Selects the placeholders of the pod sets that a term selects, if there are any.
    fn own(&self, term: &PodTerm) -> Option<Value> {
        let selected =
            self.shown.iter().filter(|all| all.iter().any(|pods| selects(term, &self.sets[pods.0])));
        let sets: Vec<&str> = selected.map(|all| &*self.sets[all[0].0].name).collect();
        let selector = json!({
            "matchLabels": {GANG: self.token},
            "matchExpressions": [{"key": POD_SET, "operator": "In", "values": sets}],
        });
        (!sets.is_empty()).then(|| json!({"labelSelector": selector}))
    }

    /// Selects other jobs' pods. `None` if no pod's selector can.
    fn others(
        &self,
        PodSelector { labels, claim, namespaces, namespace_selector }: &PodSelector,
    ) -> Option<Value> {
        if claim.is_some() || (namespaces.is_empty() && namespace_selector.is_none()) {
            return None;
        }
        let mut labels = labels.clone();
        for (_, test) in &mut labels.0 {
            // The Workload's name stands for a value that only its own pods will have, and may be too long for one.
            if let Test::In(values) | Test::NotIn(values) = test {
                let too_long = values.iter_mut().filter(|value| value.len() > LONGEST_LABEL_VALUE);
                too_long.for_each(|value| value.clone_from(&self.token));
            }
        }
        labels.0.push((GANG.into(), Test::NotIn(vec![self.token.clone()])));
        let written = |Selector(tests): &Selector| json!({"matchExpressions": tests.iter().map(|(key, test)| requirement(key, test)).collect::<Value>()});
        Some(json!({
            "labelSelector": written(&labels),
            "namespaces": namespaces.iter().map(|name| &**name).collect::<Value>(),
            "namespaceSelector": namespace_selector.as_ref().map(written),
        }))
    }

    /// Says a topology request as pod affinity, which is the form that autoscalers know.
    pub(super) fn gather(&self, pod: &mut Value, set: &PodSet, rank: u32) {
        let request = &set.shape.topology;
        let whole =
            self.sets.iter().position(|other| is_one_group(set, other)).unwrap_or_default().to_string();
        // kube-scheduler cannot nest domains, so only the widest that is required is asked for.
        let (level, domain, is_required) = match (&request.level, request.slices.first()) {
            (Level::Required(level), _) => (level, whole, true),
            (_, Some((level, size))) => (level, format!("{whole}-{}", rank / (*size).max(1)), true),
            (Level::Preferred(level), None) => (level, whole, false),
            (Level::Unconstrained, None) => return,
        };
        // The placeholder stands for all the pods of its node.
        if is_required && level == HOSTNAME {
            return;
        }
        let term = json!({"topologyKey": level, "labelSelector": {"matchLabels": {GANG: self.token, DOMAIN: domain}}});
        pod["metadata"]["labels"][DOMAIN] = domain.into();
        let (key, term) = match is_required {
            true => (REQUIRED, term),
            false => (PREFERRED, json!({"weight": 100, "podAffinityTerm": term})),
        };
        list(pod, &["spec", "affinity", "podAffinity"], key).push(term);
    }
}
