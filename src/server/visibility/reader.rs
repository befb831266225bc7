//! Reads what waits, for each request and never before it.
//!
//! A consistent list has every Workload that the caller can have seen, gives every replica the same
//! answer, and costs nothing between requests. Requests that come during one list share the next, so
//! however many ask, the API server has one list to serve.

use std::sync::Arc;

use anyhow::{Context, Result};
use kube::api::ListParams;
use kube::core::Request;
use kube::{Client, Resource};
use serde::de::DeserializeOwned;
use tokio::sync::{mpsc, oneshot};

use super::line::Waiting;
use crate::api::config::Config;
use crate::api::kueue::{LocalQueue, Workload};
use crate::cluster::pages::Listing;

/// Finished Workloads mostly keep their admission, so the API server leaves those out too.
const WITHOUT_QUOTA: &str = "status.admission.clusterQueue=";
const MOST_AT_ONCE: usize = 1024;

type Asker = oneshot::Sender<Result<Arc<Waiting>, String>>;

pub struct Reader(mpsc::Sender<Asker>);

impl Reader {
    pub fn spawn(client: Client, config: Arc<Config>) -> Self {
        let (sender, mut requests) = mpsc::channel::<Asker>(MOST_AT_ONCE);
        tokio::spawn(async move {
            let mut askers = Vec::new();
            while requests.recv_many(&mut askers, MOST_AT_ONCE).await > 0 {
                let waiting = read(&client, &config).await.map(Arc::new).map_err(|why| format!("{why:#}"));
                askers.drain(..).for_each(|asker| drop(asker.send(waiting.clone())));
            }
        });
        Self(sender)
    }

    pub async fn waiting(&self) -> Result<Arc<Waiting>> {
        let (asker, answer) = oneshot::channel();
        self.0.send(asker).await.ok().context("muster is stopping")?;
        answer.await?.map_err(anyhow::Error::msg)
    }
}

async fn read(client: &Client, config: &Config) -> Result<Waiting> {
    let (mut waiting, all) = (Waiting::default(), ListParams::default());
    let mut add = |workload: Workload| waiting.add_workload(workload, config);
    match each(client, all.clone().fields(WITHOUT_QUOTA), &mut add).await {
        // Kubernetes 1.30 cannot select custom resources by their fields.
        Err(error) if matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if status.code == 400) => {
            each(client, all.clone(), add).await?
        }
        listed => listed?,
    }
    each(client, all, |queue: LocalQueue| waiting.add_local_queue(&queue, config)).await?;
    Ok(waiting)
}

/// An object that cannot be read is left out, as it is by the scheduler.
async fn each<K>(client: &Client, params: ListParams, mut take: impl FnMut(K)) -> Result<()>
where
    K: Resource<DynamicType = ()> + DeserializeOwned,
{
    let mut listing = Listing::new(client, Request::new(K::url_path(&(), None)), params, false);
    while let Some(item) = listing.next().await.with_context(|| format!("cannot list {}", K::plural(&())))? {
        serde_json::from_slice(&item).into_iter().for_each(&mut take);
    }
    Ok(())
}
