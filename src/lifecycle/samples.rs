//! Pods and times for the lifecycles' tests.

use super::gang::{NodeHealth, Nodes};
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
        containers: vec!["pytorch".into()],
        ..Pod::default()
    }
}

pub fn failed(name: &str, node: &str, code: i32, second: i64) -> Pod {
    let exit = Exit { container: "pytorch".into(), code, at: Some(at(second)), ..Exit::default() };
    Pod { phase: PodPhase::Failed, exits: vec![exit], ..running(name, node) }
}
