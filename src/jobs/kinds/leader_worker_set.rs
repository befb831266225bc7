//! A LeaderWorkerSet: replicas that each have a leader and workers, and a Workload of their own.

use serde_json::Value;

use super::field::{self, Field, number};
use super::{Adapter, Hold, KindInfo, Member, PodSetSpec, Report, Traits, Workloads};
use crate::validation::FieldErrors;
use crate::validation::syntax::label;

const NAME_LABEL: &str = "leaderworkerset.sigs.k8s.io/name";
/// Its scale subresource passes no webhook, so further replicas wait at their gates.
const MOST_REPLICAS: u32 = 10_000;

pub struct LeaderWorkerSet;

impl Adapter for LeaderWorkerSet {
    fn info(&self) -> &KindInfo {
        &const {
            KindInfo {
                short_name: Some("lws"),
                hold: Hold::Gate,
                pod_label: Some(NAME_LABEL),
                ..KindInfo::new("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet")
            }
        }
    }

    /// Those of one replica.
    fn pod_sets(&self, object: &Value) -> Result<Vec<PodSetSpec>, String> {
        let replica = Field::spec(object).get("leaderWorkerTemplate");
        let size = replica.count("size")?.unwrap_or(1).max(1);
        let late = if object["spec"]["startupPolicy"] == "LeaderReady" { size - 1 } else { 0 };
        let set = |name, template, replicas, late| PodSetSpec {
            path: replica.get(template).path,
            late,
            ..replica.pod_set(name, replicas, &[(NAME_LABEL, field::name(object))])
        };
        Ok(match replica.value["leaderTemplate"].is_object() {
            true => {
                vec![set("leader", "leaderTemplate", 1, 0), set("worker", "workerTemplate", size - 1, late)]
            }
            false => vec![set("main", "workerTemplate", size, late)],
        })
    }

    fn traits(&self, _: &Value) -> Traits {
        Traits::default()
    }

    fn report(&self, status: &Value) -> Report {
        Report { is_running: number(&status["readyReplicas"]) > Some(0), ..Report::default() }
    }

    /// Its status also counts the replicas that a rollout adds for a while.
    fn workloads(&self, object: &Value) -> Workloads {
        let replicas =
            number(&object["spec"]["replicas"]).or(Some(1)).max(number(&object["status"]["replicas"]));
        Workloads::Numbered(replicas.unwrap_or(1).min(MOST_REPLICAS))
    }

    fn member(&self, pod: &Value) -> Option<Member> {
        let leads = label(pod, "leaderworkerset.sigs.k8s.io/worker-index") == Some("0");
        // A leader gets its group's number from a webhook that may come after muster's.
        let in_its_name = || field::name(pod).rsplit('-').next().filter(|_| leads);
        let workload =
            label(pod, "leaderworkerset.sigs.k8s.io/group-index").or_else(in_its_name)?.parse().ok()?;
        Some(Member { job: label(pod, NAME_LABEL)?.into(), workload: Some(workload), leads })
    }

    fn validate_update(&self, object: &Value, old: &Value, errors: &mut FieldErrors) {
        if self.info().is_held(old) {
            errors.immutable("spec.leaderWorkerTemplate.size", object, old, " in a queued LeaderWorkerSet");
        }
    }
}
