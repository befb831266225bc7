//! Who may read the metrics: the bearer of a token that the API server knows, and lets `get` `/metrics`.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use axum::Router;
use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec};
use kube::api::PostParams;
use kube::{Api, Client};
use sha2::{Digest, Sha256};
use tokio::sync::Semaphore;

use super::access;

/// How long a scraper that was let in is not asked about again.
const TRUSTED: Duration = Duration::from_secs(60);
/// How long it stays in while the API server gives no answer, which is when the alerts matter most.
const TRUSTED_IN_AN_OUTAGE: Duration = Duration::from_secs(3600);
/// Well inside Prometheus's 10 s for a scrape.
const REVIEW_DEADLINE: Duration = Duration::from_secs(4);
/// So that strangers cannot flood the API server through muster.
const REVIEWS_AT_ONCE: usize = 4;

struct Scrapers {
    client: Client,
    reviews: Semaphore,
    /// When each was last allowed, by the hash of its token.
    allowed: Mutex<HashMap<[u8; 32], Instant>>,
}

/// Puts `routes` behind the check.
pub fn guard(routes: Router, client: Client) -> Router {
    let scrapers = Scrapers { client, reviews: Semaphore::new(REVIEWS_AT_ONCE), allowed: Mutex::default() };
    routes.route_layer(from_fn_with_state(Arc::new(scrapers), admit))
}

async fn admit(State(scrapers): State<Arc<Scrapers>>, request: Request, next: Next) -> Response {
    let status = match bearer_token(&request) {
        Some(token) => scrapers.judge(token).await,
        None => StatusCode::UNAUTHORIZED,
    };
    let refusal = match status {
        StatusCode::OK => return next.run(request).await,
        StatusCode::UNAUTHORIZED => "send a bearer token that the API server accepts\n",
        StatusCode::FORBIDDEN => "bind the scraper to the ClusterRole muster-metrics-reader\n",
        _ => "the API server did not review the token\n",
    };
    (status, refusal).into_response()
}

fn bearer_token(request: &Request) -> Option<String> {
    let (scheme, token) = request.headers().get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim().to_owned())
}

impl Scrapers {
    async fn judge(&self, token: String) -> StatusCode {
        let key: [u8; 32] = Sha256::digest(&token).into();
        let allowed_at = self.allowed().get(&key).copied();
        let was_allowed_within = |span| allowed_at.is_some_and(|at| at.elapsed() < span);
        if was_allowed_within(TRUSTED) {
            return StatusCode::OK;
        }
        let review = tokio::time::timeout(REVIEW_DEADLINE, self.review(token)).await;
        match review.context("the API server did not answer").flatten() {
            Ok(status) => {
                let mut allowed = self.allowed();
                allowed.retain(|other, at| *other != key && at.elapsed() < TRUSTED_IN_AN_OUTAGE);
                allowed.extend((status == StatusCode::OK).then(|| (key, Instant::now())));
                status
            }
            Err(_) if was_allowed_within(TRUSTED_IN_AN_OUTAGE) => StatusCode::OK,
            Err(error) => {
                tracing::warn!("cannot check a scraper of the metrics: {error:#}");
                StatusCode::SERVICE_UNAVAILABLE
            }
        }
    }

    async fn review(&self, token: String) -> Result<StatusCode> {
        let _turn = self.reviews.acquire().await?;
        let spec = TokenReviewSpec { token: Some(token), audiences: None };
        let review = TokenReview { spec, ..TokenReview::default() };
        let answer = Api::all(self.client.clone()).create(&PostParams::default(), &review).await?;
        let known = answer.status.filter(|status| status.authenticated == Some(true));
        let Some(user) = known.and_then(|status| status.user) else { return Ok(StatusCode::UNAUTHORIZED) };
        let may_read = access::allows_get(&self.client, user, super::probes::METRICS_PATH).await?;
        Ok(if may_read { StatusCode::OK } else { StatusCode::FORBIDDEN })
    }

    fn allowed(&self) -> MutexGuard<'_, HashMap<[u8; 32], Instant>> {
        self.allowed.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
