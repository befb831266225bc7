//! Selectors, taints and tolerations, from Kubernetes' form to the model's.

use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

use crate::api::syntax::EFFECTS;
use crate::model::{Effect, NodeTerm, Selector, Taint, Test, Toleration};

pub fn selector(selector: &LabelSelector) -> Result<Selector, String> {
    let mut all = selector.match_labels.as_ref().map(Selector::exactly).unwrap_or_default();
    for expression in selector.match_expressions.iter().flatten() {
        all.0
            .push((expression.key.clone(), test(&expression.key, &expression.operator, &expression.values)?));
    }
    Ok(all)
}

/// The terms that can match a node.
pub fn node_terms(selector: &core::NodeSelector) -> Result<Vec<NodeTerm>, String> {
    selector.node_selector_terms.iter().filter_map(|term| node_term(term).transpose()).collect()
}

/// `None` for an empty term, which Kubernetes lets match no node.
pub fn node_term(term: &core::NodeSelectorTerm) -> Result<Option<NodeTerm>, String> {
    let tests = |requirements: &Option<Vec<core::NodeSelectorRequirement>>| {
        let each = requirements.iter().flatten();
        each.map(|r| Ok((r.key.clone(), test(&r.key, &r.operator, &r.values)?)))
            .collect::<Result<Vec<_>, String>>()
    };
    let name = tests(&term.match_fields)?.into_iter().map(|(_, test)| test).collect();
    let term = NodeTerm { labels: Selector(tests(&term.match_expressions)?), name };
    Ok(Some(term).filter(|term| *term != NodeTerm::default()))
}

fn test(key: &str, operator: &str, values: &Option<Vec<String>>) -> Result<Test, String> {
    let values = values.as_deref().unwrap_or_default();
    let bound = || match values {
        [value] => value.parse().map_err(|_| format!("{key} {operator} needs an integer, not {value:?}")),
        _ => Err(format!("{key} {operator} needs exactly one value")),
    };
    match operator {
        "In" | "NotIn" if values.is_empty() => Err(format!("{key} {operator} needs at least one value")),
        "In" => Ok(Test::In(values.to_vec())),
        "NotIn" => Ok(Test::NotIn(values.to_vec())),
        "Exists" => Ok(Test::Exists),
        "DoesNotExist" => Ok(Test::DoesNotExist),
        "Gt" => bound().map(Test::GreaterThan),
        "Lt" => bound().map(Test::LessThan),
        _ => Err(format!("{key} has the unknown operator {operator:?}")),
    }
}

/// `None` for an unknown effect, which keeps no pod away.
pub fn taint(taint: &core::Taint) -> Option<Taint> {
    let value = taint.value.clone().unwrap_or_default();
    Some(Taint { key: taint.key.clone(), value, effect: effect(&taint.effect)? })
}

/// `None` for an unknown operator or effect, which tolerates nothing.
pub fn toleration(toleration: &core::Toleration) -> Option<Toleration> {
    Some(Toleration {
        key: toleration.key.clone().filter(|key| !key.is_empty()),
        value: match toleration.operator.as_deref().unwrap_or_default() {
            "Exists" => None,
            "" | "Equal" => Some(toleration.value.clone().unwrap_or_default()),
            _ => return None,
        },
        effect: match toleration.effect.as_deref().unwrap_or_default() {
            "" => None,
            named => Some(effect(named)?),
        },
    })
}

fn effect(name: &str) -> Option<Effect> {
    EFFECTS.iter().find(|(known, _)| *known == name).map(|(_, effect)| *effect)
}
