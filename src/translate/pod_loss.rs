//! What a pod's spec says about losing its node and stopping: how long it waits, and whether it could write on.

use serde::de::IgnoredAny;

use super::fields::{List, OrEmpty, Word, partial};
use super::requests::Container;
use crate::api::kueue::Workload;
use crate::model::{Loss, Name, Span};

partial! {
    pub struct Toleration {
        key: Word,
        effect: Word,
        toleration_seconds: Option<i64>,
    }

    /// Only the sources that no other pod sees, and those that can be read-only, are named.
    pub struct Volume {
        name: Word,
        #[serde(alias = "configMap", alias = "secret", alias = "downwardAPI", alias = "projected")]
        #[serde(alias = "image", alias = "gitRepo")]
        empty_dir: Option<IgnoredAny>,
        ephemeral: Option<IgnoredAny>,
        #[serde(alias = "nfs", alias = "csi", alias = "cephfs", alias = "glusterfs", alias = "azureFile")]
        persistent_volume_claim: Option<Access>,
    }

    struct Access {
        claim_name: Word,
        read_only: OrEmpty<bool>,
    }

    struct Template {
        spec: Spec,
    }

    struct Spec {
        tolerations: List<Toleration>,
        termination_grace_period_seconds: Option<i64>,
    }
}

impl Volume {
    /// The PersistentVolumeClaim that it is in this pod.
    pub fn claim(&self, pod: &str) -> Option<Name> {
        let own = self.ephemeral.map(|_| format!("{pod}-{}", &*self.name).into());
        own.or_else(|| self.persistent_volume_claim.as_ref()?.claim_name.clone().if_set())
    }
}

/// For each `Loss`, the first toleration that matches its taint, as Kubernetes picks it.
pub fn tolerated(tolerations: &[Toleration]) -> [Option<Span>; 3] {
    Loss::ALL.map(|loss| {
        let found = tolerations.iter().find(|each| {
            (each.key.is_empty() || &*each.key == loss.taint()) && matches!(&*each.effect, "" | "NoExecute")
        })?;
        Some(found.toleration_seconds.and_then(Span::try_seconds).unwrap_or(Span::MAX))
    })
}

/// The keys of the other taints that are tolerated only for a time, each with that time.
pub fn tolerated_briefly(tolerations: &[Toleration]) -> Vec<(Name, Span)> {
    let others = tolerations.iter().filter(|each| Loss::ALL.iter().all(|loss| loss.taint() != &*each.key));
    others
        .filter_map(|each| Some((each.key.0.clone(), Span::try_seconds(each.toleration_seconds?)?)))
        .collect()
}

/// A `hostPath` counts, because that is how many clusters mount their parallel file system.
pub fn writes_shared<'a>(volumes: &[Volume], containers: impl Iterator<Item = &'a Container>) -> bool {
    let is_shared = |volume: &&Volume| {
        volume.empty_dir.is_none()
            && volume.ephemeral.is_none()
            && !volume.persistent_volume_claim.as_ref().is_some_and(|it| *it.read_only)
    };
    let shared: std::collections::BTreeSet<&str> =
        volumes.iter().filter(is_shared).map(|it| &*it.name).collect();
    let mut mounts = containers.flat_map(|each| each.volume_mounts.iter().chain(&*each.volume_devices));
    mounts.any(|mount| !*mount.read_only && shared.contains(&*mount.name))
}

/// Whether the job's own templates tolerate a lost node, as opposed to the API server's default.
pub fn has_own_tolerations(workload: &Workload) -> bool {
    specs(workload).any(|spec| tolerated(&spec.tolerations).iter().any(Option::is_some))
}

/// The longest termination grace of its pods.
pub fn stop_grace(workload: &Workload) -> Span {
    let longest = specs(workload).map(|spec| spec.termination_grace_period_seconds.unwrap_or(30)).max();
    Span::seconds(longest.unwrap_or(0).clamp(0, i32::MAX.into()))
}

fn specs(workload: &Workload) -> impl Iterator<Item = Spec> {
    workload.spec.pod_sets.iter().map(|set| set.template.parse::<Template>().unwrap_or_default().spec)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn only_a_writable_mount_of_a_volume_that_outlives_the_pod_is_shared() {
        let writes = |mut volume: Value, mount: Value| {
            volume["name"] = "out".into();
            let container: Container = serde_json::from_value(json!({"volumeMounts": [mount]})).unwrap();
            writes_shared(&[serde_json::from_value(volume).unwrap()], [&container].into_iter())
        };
        let out = json!({"name": "out"});
        for source in ["nfs", "persistentVolumeClaim", "hostPath", "csi", "rbd"] {
            assert!(writes(json!({source: {}}), out.clone()), "{source}");
            assert!(!writes(json!({source: {}}), json!({"name": "out", "readOnly": true})), "{source}");
        }
        for volume in [json!({"emptyDir": {}}), json!({"projected": {}}), json!({"nfs": {"readOnly": true}})]
        {
            assert!(!writes(volume, out.clone()));
        }
        assert!(!writes(json!({"nfs": {}}), json!({"name": "other"})));
    }

    #[test]
    fn a_toleration_without_a_key_or_a_time_covers_every_loss_for_ever() {
        let read = |all: Value| tolerated(&serde_json::from_value::<Vec<_>>(all).unwrap());
        assert_eq!(read(json!([{"operator": "Exists"}])), [Some(Span::MAX); 3]);
        let hour =
            json!({"key": Loss::Unreachable.taint(), "effect": "NoExecute", "tolerationSeconds": 3600});
        assert_eq!(read(json!([{"effect": "NoSchedule"}, hour])), [None, Some(Span::hours(1)), None]);
    }
}
