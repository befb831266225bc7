//! muster's own part of the aggregated API: past jobs, and their usage.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Context;
use axum::extract::{Path, RawQuery, State};
use axum::http::StatusCode;
use axum::routing::get;
use axum::{Extension, Json, Router};
use clap::ValueEnum;
use k8s_openapi::api::authentication::v1::UserInfo;
use k8s_openapi::api::authorization::v1::ResourceAttributes;
use k8s_openapi::api::core::v1::Namespace;
use kube::Api;
use serde::Deserialize;
use serde_json::Value;

use super::{GROUP, Refusal, VERSIONS, Visibility, not_found};
use crate::api::history::{Filter, Group, JOBS, PAGE, Page, USAGE};
use crate::api::time;
use crate::history::Call;
use crate::model::Time;
use crate::server::access;
use crate::validation::syntax;

const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Deserialize)]
struct Scope {
    version: String,
    namespace: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Shape {
    limit: Option<usize>,
    #[serde(rename = "continue")]
    after: Option<String>,
    by: String,
}

struct Question {
    filter: Filter,
    shape: Shape,
    /// When the namespace was made. An earlier one of the same name may have been another team's.
    made_at: Option<Time>,
}

pub(super) fn routes(root: &str) -> Router<Arc<Visibility>> {
    let scopes = [root.to_owned(), format!("{root}/namespaces/{{namespace}}")];
    scopes.iter().fold(Router::new(), |routes, scope| {
        routes.route(&format!("{scope}/{JOBS}"), get(jobs)).route(&format!("{scope}/{USAGE}"), get(usage))
    })
}

fn bad(why: impl std::fmt::Display) -> Refusal {
    Refusal(StatusCode::BAD_REQUEST, format!("cannot read the query: {why}"))
}

impl Visibility {
    async fn question(
        &self,
        user: UserInfo,
        resource: &str,
        Scope { version, namespace }: Scope,
        query: Option<String>,
    ) -> Result<Question, Refusal> {
        let refusal = format!("user {:?} may not list {resource}", user.username.as_deref().unwrap_or(""));
        let action =
            ResourceAttributes { namespace: namespace.clone(), ..access::action("list", GROUP, resource) };
        if !access::allows(&self.client, user, action).await? {
            return Err(Refusal(StatusCode::FORBIDDEN, refusal));
        }
        if !VERSIONS.contains(&&*version) {
            return Err(not_found("such resource"));
        } else if let Some(name) = namespace.as_ref().filter(|name| syntax::object_name(name).is_err()) {
            return Err(bad(format!("{name:?} is no name of a namespace")));
        }
        let found = match &namespace {
            Some(name) => Api::<Namespace>::all(self.client.clone()).get_metadata_opt(name).await?,
            None => None,
        };
        let query = query.unwrap_or_default();
        Ok(Question {
            filter: Filter { namespace, ..serde_urlencoded::from_str(&query).map_err(bad)? },
            shape: serde_urlencoded::from_str(&query).map_err(bad)?,
            made_at: found.and_then(|it| it.metadata.creation_timestamp).as_ref().map(time::to_model),
        })
    }

    async fn ask(&self, call: Call) -> Result<Value, Refusal> {
        let store =
            self.history.as_ref().context("this cluster keeps none; the setting is history.enabled")?;
        let answer = tokio::time::timeout(PATIENCE, store.call(call)).await;
        let answer = answer.context("no answer").flatten();
        let away = |why| format!("its database is away, and new records wait until it is back: {why:#}");
        answer.map_err(|why| Refusal(StatusCode::BAD_GATEWAY, away(why)))
    }
}

async fn jobs(
    State(api): State<Arc<Visibility>>,
    Extension(user): Extension<UserInfo>,
    Path(scope): Path<Scope>,
    RawQuery(query): RawQuery,
) -> Result<Json<Page>, Refusal> {
    let Question { filter, shape, made_at } = api.question(user, JOBS, scope, query).await?;
    let place = |token: String| {
        let parts = token.split_once('/').and_then(|(time, id)| Some((time.parse().ok()?, id.to_owned())));
        parts.ok_or_else(|| bad("continue is not from an earlier answer"))
    };
    let (after, most) = (shape.after.map(place).transpose()?, shape.limit.unwrap_or(PAGE));
    let mut page: Page =
        serde_json::from_value(api.ask(Call::Jobs { filter, submitted_since: made_at, after, most }).await?)?;
    let now = SystemTime::now().into();
    page.items.iter_mut().for_each(|job| job.doubt_stale(now));
    Ok(Json(page))
}

async fn usage(
    State(api): State<Arc<Visibility>>,
    Extension(user): Extension<UserInfo>,
    Path(scope): Path<Scope>,
    RawQuery(query): RawQuery,
) -> Result<Json<Value>, Refusal> {
    let Question { mut filter, shape, made_at } = api.question(user, USAGE, scope, query).await?;
    let words = shape.by.split_terminator(',').map(|word| Group::from_str(word, true));
    let by = words.collect::<Result<Vec<_>, _>>().map_err(bad)?;
    if by.len() > Group::value_variants().len() {
        return Err(bad("by repeats itself"));
    }
    filter.since = filter.since.max(made_at);
    Ok(Json(api.ask(Call::Usage { filter, by }).await?))
}
