//! Pods and times for the lifecycles' tests.

use super::group::Group;
use super::loss::{LossPolicy, NodeHealth, Nodes};
use super::pods::JobPods;
use crate::api::config::Config;
use crate::api::policy::Policy;
use crate::jobs::kinds::{Completion, Coupling, Report, Traits};
use crate::model::{Exit, Pod, PodPhase, Span, Time};

pub fn at(seconds: i64) -> Time {
    Time::UNIX_EPOCH + Span::days(20_000) + Span::seconds(seconds)
}

pub fn healthy(names: &[&str]) -> Nodes {
    names.iter().map(|name| ((*name).into(), NodeHealth::default())).collect()
}

pub fn running(name: &str, node: &str) -> Pod {
    Pod {
        uid: name.into(),
        name: name.into(),
        pod_set: Some("main".into()),
        node: Some(node.into()),
        pinned_to: Some(node.into()),
        phase: PodPhase::Running,
        started: Some(at(0)),
        containers: vec!["pytorch".into()],
        ..Pod::default()
    }
}

pub fn succeeded(name: &str, node: &str) -> Pod {
    Pod { phase: PodPhase::Succeeded, ..running(name, node) }
}

pub fn failed(name: &str, node: &str, code: i32, second: i64) -> Pod {
    let exit = Exit { container: "pytorch".into(), code, at: Some(at(second)), ..Exit::default() };
    Pod { phase: PodPhase::Failed, exits: vec![exit], ..running(name, node) }
}

/// With the default policy.
pub fn gang<'a>(pods: &'a [Pod], nodes: &'a Nodes) -> JobPods<'a> {
    let policy = LossPolicy::new(&Policy::default(), &Config::default(), false);
    JobPods { all: pods.iter().collect(), departed: Vec::new(), nodes, policy }
}

/// The pods of a PyTorchJob of this size.
pub fn ranks<'a>(size: u32, pods: &'a [Pod], nodes: &'a Nodes) -> Group<'a> {
    Group {
        traits: Traits::new(Coupling::Gang, Completion::EveryRank),
        size,
        early: size,
        due: size,
        report: Report { succeeded_pods: Some(0), ..Report::default() },
        is_done: false,
        pods: gang(pods, nodes),
    }
}
