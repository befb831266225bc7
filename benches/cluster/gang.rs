//! One large gang: its start, and its restart after one rank has failed.

use std::time::Instant;

use anyhow::Result;

use crate::Bench;
use crate::objects::{self, GANG};
use crate::scale::LONG_QUIET;
use crate::speed::QUIET;
use crate::writes::Writes;

pub async fn gang(bench: &mut Bench) -> Result<()> {
    let pods = bench.options.gang;
    let (name, slots) = (format!("{pods}-pod gang"), pods.div_ceil(GANG));
    objects::grow_pool(&bench.cluster, &bench.run, bench.options.slots..slots).await?;
    let team = bench.team("gang", slots).await?;
    let job = team.job(0);
    let (before, _) = Writes::settled(&bench.cluster, QUIET).await?;

    let submitted = Instant::now();
    bench.cluster.create(&team.wrapper(&job, pods)).await?;
    let first = bench.kubelet.gang(&job, pods, 1).await?;
    team.until_ready(1).await?;
    let (started, _) = Writes::settled(&bench.cluster, LONG_QUIET).await?;
    let since_submitted = |time: Instant| (time - submitted).as_secs_f64();
    bench.record(format!("{name}: submitted to the first pod bound"), since_submitted(first.began_at), "s");
    bench.record(format!("{name}: submitted to all bound"), since_submitted(first.bound_at), "s");
    bench.record_all(started.since(&before).figures(&format!("{name}: writes to start"), 1));

    let failed = bench.kubelet.fail(&first).await?;
    let second = bench.kubelet.gang(&job, pods, 2).await?;
    team.until_ready(1).await?;
    let (restarted, _) = Writes::settled(&bench.cluster, LONG_QUIET).await?;
    let took = (second.bound_at - failed).as_secs_f64();
    bench.record(format!("{name}: one rank fails to all bound again"), took, "s");
    bench.record_all(restarted.since(&started).figures(&format!("{name}: writes a pod to restart"), pods));
    if let Some(usage) = bench.controller.usage()? {
        bench.record(format!("{name}: peak memory"), usage.peak_memory_mib, "MiB");
    }
    bench.kubelet.succeed(&second).await?;
    team.until_succeeded(1).await
}
