//! The cluster at one instant, and the loop that keeps taking it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use kube::Client;
use tokio::sync::watch;
use tokio::time::timeout;

use super::depth::Depth;
use super::palette::Palette;
use crate::model::Time;
use crate::view::budgets::BudgetView;
use crate::view::{
    self, Branch, Cache, Closed, ClusterView, Gap, GpuMap, JobView, Outage, Reach, Scope, Subject, Unqueued,
    Watches, report,
};

const GATHER: Duration = Duration::from_secs(1);
/// With no news, a snapshot is still taken this often, since it holds waits and the chart.
const QUIET: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Snapshot {
    /// The present, or in an outage the time that the data is from.
    pub now: Time,
    /// Set until the cluster has been read for the first time.
    pub is_loading: bool,
    /// With the time at which it was last seen to last.
    pub outage: Option<(Outage, Time)>,
    /// The one namespace that is shown, if not all are.
    pub namespace: Option<String>,
    pub reach: Reach,
    pub gaps: BTreeMap<Subject, Gap>,
    pub jobs: Vec<JobView>,
    pub tree: Vec<Branch>,
    pub budgets: Vec<BudgetView>,
    pub clusters: Vec<ClusterView>,
    pub gpus: GpuMap,
    pub depth: Depth,
    pub palette: Palette,
    pub closed: Vec<Closed>,
    /// For the ClusterQueues whose jobs may be waiting for those nodes.
    pub closed_by_queue: BTreeMap<String, Vec<Closed>>,
    pub unqueued: Vec<Unqueued>,
    /// What a command needs to reach this cluster.
    pub flags: String,
}

impl Snapshot {
    pub fn of(cache: &Cache, outage: Option<Outage>, now: Time) -> Self {
        let as_of = outage.as_ref().and_then(|outage| outage.as_of).unwrap_or(now);
        let (jobs, closed) = (cache.jobs(as_of), cache.closed(None));
        let short = jobs.iter().filter(|job| !closed.is_empty() && report::lacks_nodes(job));
        let short = BTreeSet::from_iter(short.filter_map(|job| job.cluster_queue.as_ref()));
        let is_shown =
            |it: &BudgetView| cache.only.is_none() || it.namespace.is_none() || it.namespace == cache.only;
        Self {
            now: as_of,
            outage: outage.map(|outage| (outage, now)),
            namespace: cache.only.clone(),
            reach: cache.reach.clone(),
            tree: cache.tree_counting(&jobs),
            budgets: cache.budgets(as_of).into_iter().filter(is_shown).collect(),
            clusters: cache.clusters(),
            gpus: gpu_map(cache, as_of),
            closed,
            closed_by_queue: short.into_iter().map(|it| (it.clone(), cache.closed(Some(it)))).collect(),
            unqueued: cache.unqueued(),
            jobs,
            ..Self::default()
        }
    }

    /// The jobs as queues count them.
    pub fn singly(&self) -> impl Iterator<Item = &JobView> {
        self.jobs.iter().flat_map(JobView::singly)
    }

    /// Whether there is nothing to show, not even something old.
    pub fn is_blank(&self) -> bool {
        self.is_loading || self.outage.as_ref().is_some_and(|(outage, _)| outage.as_of.is_none())
    }

    /// Whether the lack of an object of this kind shows that there is none.
    pub fn knows(&self, subject: Subject) -> bool {
        self.outage.is_none()
            && !matches!(self.gaps.get(&subject), Some(Gap::Forbidden(_) | Gap::Unreachable(_)))
    }

    pub fn knows_jobs(&self) -> bool {
        Subject::jobs().into_iter().all(|it| it.is_optional() || self.knows(it))
    }

    pub fn is_forbidden(&self, subject: Subject) -> bool {
        matches!(self.gaps.get(&subject), Some(Gap::Forbidden(_)))
    }
}

/// Maintenance that is over is forgotten, and one that has begun closes its node.
fn gpu_map(cache: &Cache, now: Time) -> GpuMap {
    let mut map = cache.gpu_map();
    for node in &mut map.nodes {
        node.maintenance.take_if(|window| window.end <= now);
        node.closed =
            node.closed.or(node.maintenance.filter(|window| window.start <= now).map(|_| "in maintenance"));
    }
    map
}

pub async fn observe(
    scope: Scope,
    client: Client,
    flags: String,
    snapshots: watch::Sender<Option<Arc<Snapshot>>>,
) {
    use Subject::{Cohort, Node, Pod, ResourceFlavor, Topology};
    let (mut watches, mut cache, mut depth) = (Watches::new(&client), Cache::default(), Depth::default());
    let mut palette = Palette::default();
    cache.gpu_pods_only = true;
    watches.add_jobs(scope);
    watches.add(&[Cohort, Topology, Node, ResourceFlavor, Subject::MultiKueueCluster], scope);
    // A map of nodes with only one namespace's pods on it would show others' GPUs as free.
    watches.add_unfinished_pods(Scope::Widest);
    loop {
        let outage = watches.outage();
        if watches.is_settled() || outage.is_some() {
            let is_confined = scope == Scope::Own || watches.narrowed.contains(&Subject::WRAPPER);
            cache.only = is_confined.then(|| client.default_namespace().into());
            cache.complete(&client, &watches).await;
            let mut snapshot = Snapshot { gaps: watches.gaps(), ..Snapshot::of(&cache, outage, view::now()) };
            if snapshot.outage.is_none() {
                depth.sample(&snapshot.jobs, snapshot.now);
            }
            palette.add(cache.teams());
            palette
                .add(snapshot.gpus.nodes.iter().flat_map(|node| node.users.keys()).map(|(team, _)| &**team));
            palette.add_queues(&snapshot.tree);
            (snapshot.depth, snapshot.palette, snapshot.flags) =
                (depth.clone(), palette.clone(), flags.clone());
            snapshot.gpus.is_partial =
                [Pod, Node].iter().any(|subject| watches.reach(*subject) != Reach::Cluster);
            snapshots.send_replace(Some(Arc::new(snapshot)));
        } else {
            snapshots.send_if_modified(|snapshot| snapshot.take().is_some());
        }
        let take = |subject, change| cache.apply(subject, change);
        if snapshots.borrow().is_none() {
            let _ = timeout(QUIET, watches.step(take)).await;
        } else {
            let _ = timeout(QUIET, watches.gather(GATHER, take)).await;
        }
    }
}
