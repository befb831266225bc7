//! Past jobs and their usage, from muster's aggregated API, with the caller's own rights.

use std::time::Duration;

use kube::Client;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;

use crate::api::history::{self, Filter, Group, JobRecord, PAGE, Page, Usage, UsageRow};
use crate::server::visibility::{GROUP, VERSIONS};

/// Longer than muster takes to give up on its database.
const PATIENCE: Duration = Duration::from_secs(55);

#[derive(Debug, thiserror::Error)]
pub enum Unread {
    #[error("you are not allowed to read the history of {0}; the role muster-user allows it")]
    Forbidden(String),
    #[error("the history cannot be read: {0}")]
    Unavailable(String),
    /// muster answers, and its database does not.
    #[error("the history cannot be read: {0}")]
    Away(String),
}

/// Newest first, with those that still run.
pub async fn jobs(client: &Client, filter: &Filter, most: usize) -> Result<Vec<JobRecord>, Unread> {
    let (mut jobs, mut next) = (Vec::new(), None);
    loop {
        let page = page(client, filter, (most - jobs.len()).min(PAGE), next).await?;
        jobs.extend(page.items);
        next = page.next;
        if next.is_none() || jobs.len() >= most {
            return Ok(jobs);
        }
    }
}

/// `after` is the `next` of the page before.
pub async fn page(
    client: &Client,
    filter: &Filter,
    most: usize,
    after: Option<String>,
) -> Result<Page, Unread> {
    get(client, history::JOBS, filter, &[("limit", Some(most.to_string())), ("continue", after)]).await
}

pub async fn usage(client: &Client, filter: &Filter, by: &[Group]) -> Result<Vec<UsageRow>, Unread> {
    let by = by.iter().map(|group| group.word()).collect::<Vec<_>>().join(",");
    Ok(get::<Usage>(client, history::USAGE, filter, &[("by", Some(by))]).await?.items)
}

async fn get<T: DeserializeOwned>(
    client: &Client,
    resource: &str,
    filter: &Filter,
    more: &[(&str, Option<String>)],
) -> Result<T, Unread> {
    let unavailable = |why: &dyn std::fmt::Display| Unread::Unavailable(why.to_string());
    let escaped = |name: &str| utf8_percent_encode(name, NON_ALPHANUMERIC).to_string();
    let scope = filter.namespace.as_deref().map(|name| format!("namespaces/{}/", escaped(name)));
    let queries = [
        serde_urlencoded::to_string(Filter { namespace: None, ..filter.clone() }),
        serde_urlencoded::to_string(more),
    ];
    let query = queries.into_iter().collect::<Result<Vec<_>, _>>().map_err(|why| unavailable(&why))?;
    let path =
        format!("/apis/{GROUP}/{}/{}{resource}?{}", VERSIONS[0], scope.unwrap_or_default(), query.join("&"));
    let request = http::Request::get(path).body(Vec::new()).map_err(|why| unavailable(&why))?;
    let answer = tokio::time::timeout(PATIENCE, client.request(request)).await;
    answer.map_err(|_| unavailable(&"the cluster did not answer"))?.map_err(|error| match error {
        kube::Error::Api(status) if status.code == 403 => Unread::Forbidden(
            filter.namespace.as_ref().map_or("all namespaces".into(), |name| format!("namespace {name}")),
        ),
        kube::Error::Api(status) if status.code == 404 => {
            unavailable(&"muster is not running, or its visibility API is off")
        }
        kube::Error::Api(status) if status.code == 502 => Unread::Away(status.message),
        kube::Error::Api(status) => unavailable(&status.message.trim()),
        other => unavailable(&other),
    })
}
