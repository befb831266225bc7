//! How far simulated containers had come when they saved on notice, so that they resume from there.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use crate::api::names;

/// The namespace, the Workload, and the index that a Job gave the pod.
type Key = [Option<String>; 3];

#[derive(Default)]
pub struct Checkpoints(Mutex<HashMap<Key, Duration>>);

fn key(pod: &Pod) -> Key {
    let said = |name| pod.annotations().get(name).cloned();
    [pod.namespace(), said(names::WORKLOAD), said("batch.kubernetes.io/job-completion-index")]
}

impl Checkpoints {
    pub fn save(&self, pod: &Pod, done: Duration) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).insert(key(pod), done);
    }

    pub fn load(&self, pod: &Pod) -> Option<Duration> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).get(&key(pod)).copied()
    }
}
