//! Choosing the pod of a running job that `exec`, `shell` and `port-forward` enter.

use anyhow::bail;

use super::logs;
use super::target::Target;
use crate::model::{Pod, PodPhase};
use crate::view::{State, listed, report};

/// The running pod of this rank, or else the first that runs.
pub fn pod(target: &Target, rank: Option<u32>) -> anyhow::Result<&Pod> {
    let (job, mut pods) = (&target.job, logs::ranked(&target.cache));
    anyhow::ensure!(job.array.is_none(), "{0} is an array; name one of its members, as in {0}-0", job.name);
    pods.retain(|(_, pod)| pod.phase == PodPhase::Running && !pod.is_terminating());
    if let Some((_, pod)) = pods.iter().find(|(own, _)| rank.is_none_or(|wanted| wanted == *own)) {
        return Ok(pod);
    }
    target.require_pods()?;
    match rank {
        Some(rank) if !pods.is_empty() => {
            let ranks: Vec<_> = pods.iter().map(|(rank, _)| rank.to_string()).collect();
            bail!("{} has no running pod of rank {rank}; those that run are {}", job.name, listed(&ranks))
        }
        _ if job.state == State::Running => bail!("{} has no running pod of its own", job.name),
        _ => bail!("{} It has no running pod.", report::headline(job)),
    }
}

/// Says what is missing if the API server has refused to let the caller in.
pub fn explain(error: anyhow::Error, pod: &str) -> anyhow::Error {
    match error.downcast_ref() {
        Some(kube::Error::Api(status)) if status.code == 403 => {
            anyhow::anyhow!("{}; the role muster-user allows it", status.message)
        }
        _ => error.context(format!("cannot enter {pod}")),
    }
}
