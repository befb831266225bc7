//! Replaces connections that have gone silent.
//!
//! After a load balancer fails over, old connections stay open and carry nothing. TCP cannot tell,
//! so the only evidence is an answer that is overdue. Connections fail together: one that is proven
//! dead ends every request of the client, since the other watches are just as stale.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use axum::body::Body as Streamed;
use futures::{FutureExt, StreamExt, stream};
use http::{Method, Request, Response};
use kube::Client;
use kube::client::Body;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tower::BoxError;

/// A request that is given up after this long casts doubt on the idle connections too.
const SUSPICIOUS: Duration = Duration::from_millis(1500);
/// Leaves time for a second try within the shortest webhook timeout, which is 2 s.
const HEDGE_AFTER: Duration = Duration::from_millis(700);

/// A request's extension: a healthy connection is never silent for this long.
#[derive(Clone, Copy, Debug)]
pub struct SilenceLimit(pub Duration);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reads {
    SentOnce,
    /// A slow read is sent again on a new connection, and the first answer counts.
    Hedged,
}

#[derive(Debug, thiserror::Error)]
#[error("the connections to the API server went silent")]
struct Silence;

type Open = Box<dyn Fn() -> anyhow::Result<Client> + Send + Sync>;

struct Pool {
    open: Open,
    /// Dropping a client closes its idle connections.
    current: Mutex<Option<Arc<Client>>>,
    silences: watch::Sender<()>,
    reads: Reads,
}

/// A client that calls `open` for another whenever its connections are in doubt.
pub fn renewing(open: Open, reads: Reads) -> anyhow::Result<Client> {
    let first = open()?;
    let namespace = first.default_namespace().to_owned();
    let current = Mutex::new(Some(Arc::new(first)));
    let pool = Arc::new(Pool { open, current, silences: watch::Sender::new(()), reads });
    Ok(Client::new(tower::service_fn(move |request| pool.clone().call(request)), namespace))
}

impl Pool {
    fn current(&self) -> MutexGuard<'_, Option<Arc<Client>>> {
        self.current.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn client(&self) -> Result<Arc<Client>, BoxError> {
        let mut current = self.current();
        Ok(match &*current {
            Some(client) => client.clone(),
            None => current.insert(Arc::new((self.open)()?)).clone(),
        })
    }

    fn discard(&self, client: &Arc<Client>) {
        self.current().take_if(|current| Arc::ptr_eq(current, client));
    }

    async fn call(self: Arc<Self>, request: Request<Body>) -> Result<Response<Streamed>, BoxError> {
        let limit = request.extensions().get::<SilenceLimit>().copied();
        let mut silences = self.silences.subscribe();
        let response = self.unless_silent(self.send(request), limit, &mut silences).await??;
        let response = response.map(Streamed::new);
        if limit.is_none() {
            return Ok(response);
        }
        Ok(response.map(|body| {
            let state = (self, body.into_data_stream(), silences);
            Streamed::from_stream(stream::try_unfold(
                state,
                move |(pool, mut body, mut silences)| async move {
                    let chunk = pool.unless_silent(body.next(), limit, &mut silences).await?.transpose()?;
                    Ok::<_, BoxError>(chunk.map(|chunk| (chunk, (pool, body, silences))))
                },
            ))
        }))
    }

    async fn unless_silent<T>(
        &self,
        answer: impl Future<Output = T>,
        limit: Option<SilenceLimit>,
        silences: &mut watch::Receiver<()>,
    ) -> Result<T, Silence> {
        tokio::select! {
            biased;
            answer = answer => return Ok(answer),
            _ = silences.changed() => return Err(Silence),
            () = sleep(limit.map_or(Duration::ZERO, |limit| limit.0)), if limit.is_some() => {}
        }
        *self.current() = None;
        self.silences.send_replace(());
        Err(Silence)
    }

    async fn send(&self, request: Request<Body>) -> Result<Response<Body>, BoxError> {
        // Access reviews are posted, but change nothing.
        let is_read = request.method() == Method::GET || request.uri().path().ends_with("reviews");
        let (head, body) = request.into_parts();
        let copy = body.try_clone().filter(|_| is_read && self.reads == Reads::Hedged);
        let copy = copy.map(|body| Request::from_parts(head.clone(), body));
        let client = self.client()?;
        let first = self.send_on(client.clone(), Request::from_parts(head, body));
        let Some(copy) = copy else { return first.await };
        let second = async {
            sleep(HEDGE_AFTER).await;
            self.discard(&client);
            self.send_on(self.client()?, copy).await
        };
        futures::future::select(first.boxed(), second.boxed()).await.factor_first().0
    }

    async fn send_on(&self, client: Arc<Client>, request: Request<Body>) -> Result<Response<Body>, BoxError> {
        let mut pending = Pending { pool: self, client: &client, since: Some(Instant::now()) };
        let response = client.send(request).await;
        pending.since = None;
        Ok(response?)
    }
}

/// Notices a caller that gives up waiting.
struct Pending<'a> {
    pool: &'a Pool,
    client: &'a Arc<Client>,
    since: Option<Instant>,
}

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        if self.since.is_some_and(|since| since.elapsed() >= SUSPICIOUS) {
            self.pool.discard(self.client);
        }
    }
}
