//! Containers' logs, kept in memory and served to the API server as a kubelet serves them.

use std::collections::{HashMap, VecDeque};
use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::response::{IntoResponse, Response};
use futures::{Stream, StreamExt};
use http::StatusCode;
use k8s_openapi::api::core::v1::{Container, Pod};
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use serde::Deserialize;
use tokio::sync::watch;

use crate::sandbox::exec::session::Entrance;

/// Older lines are dropped, as a kubelet rotates them away.
const KEPT_LINES: usize = 20_000;

/// What one run of a container has written.
#[derive(Clone, Default)]
pub struct Log(watch::Sender<Lines>);

#[derive(Default)]
struct Lines {
    kept: VecDeque<(Timestamp, Vec<u8>)>,
    dropped: usize,
    is_closed: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Selection {
    follow: bool,
    previous: bool,
    timestamps: bool,
    tail_lines: Option<usize>,
    limit_bytes: Option<usize>,
    since_seconds: Option<i64>,
    since_time: Option<Timestamp>,
}

impl Log {
    /// Adds a line, given without its line end.
    pub fn write(&self, line: impl Into<Vec<u8>>) {
        self.0.send_modify(|lines| {
            lines.kept.push_back((Timestamp::now(), line.into()));
            if lines.kept.len() > KEPT_LINES {
                lines.kept.pop_front();
                lines.dropped += 1;
            }
        });
    }

    pub fn close(&self) {
        self.0.send_modify(|lines| lines.is_closed = true);
    }

    /// Resolves when the run has ended.
    pub async fn closed(&self) {
        drop(self.0.subscribe().wait_for(|lines| lines.is_closed).await);
    }

    fn read(&self, selection: Selection) -> impl Stream<Item = Vec<u8>> + use<> {
        let Selection { follow, timestamps, .. } = selection;
        let ago = |seconds| Timestamp::now().checked_sub(SignedDuration::from_secs(seconds)).ok();
        let since = selection.since_time.or(selection.since_seconds.and_then(ago)).unwrap_or(Timestamp::MIN);
        let lines = self.0.borrow();
        let first =
            lines.dropped + lines.kept.len().saturating_sub(selection.tail_lines.unwrap_or(usize::MAX));
        let mut log = self.0.subscribe();
        log.mark_changed();
        let start = Some((log, first, selection.limit_bytes.unwrap_or(usize::MAX)));
        futures::stream::unfold(start, move |state| async move {
            let (mut log, next, allowance) = state?;
            log.changed().await.ok()?;
            let lines = log.borrow_and_update();
            let mut text = Vec::new();
            for (time, line) in lines.kept.iter().skip(next.saturating_sub(lines.dropped)) {
                if *time >= since {
                    let stamp = if timestamps { format!("{time:.9} ") } else { String::new() };
                    text.extend([stamp.as_bytes(), line, b"\n"].concat());
                }
            }
            text.truncate(allowance);
            let (next, allowance) = (lines.dropped + lines.kept.len(), allowance - text.len());
            let goes_on = follow && !lines.is_closed && allowance > 0;
            drop(lines);
            Some((text, goes_on.then_some((log, next, allowance))))
        })
    }
}

/// Namespace, pod and container.
type Key = (String, String, String);

/// One run of a container.
#[derive(Clone)]
pub struct Inside {
    pub pod: Arc<Pod>,
    pub container: Arc<Container>,
    pub log: Log,
    /// A simulated container has none.
    pub entrance: Option<Entrance>,
}

struct Runs {
    current: Inside,
    previous: Option<Log>,
}

/// The last run of each container, and the log of the one before.
#[derive(Clone, Default)]
pub struct Store(Arc<Mutex<HashMap<Key, Runs>>>);

impl Store {
    pub fn put(&self, current: Inside) {
        let previous = self.remove(&current.pod, &current.container.name);
        self.lock().insert(key(&current.pod, &current.container.name), Runs { current, previous });
    }

    /// Leaves alone the log of a newer pod with the same name.
    pub fn remove(&self, pod: &Pod, container: &str) -> Option<Log> {
        let (mut store, key) = (self.lock(), key(pod, container));
        store.get(&key).filter(|runs| runs.current.pod.uid() == pod.uid())?;
        store.remove(&key).map(|runs| runs.current.log)
    }

    /// This container of a pod if it runs, or else any that does, and a real one first.
    pub fn running(&self, namespace: &str, pod: &str, container: Option<&str>) -> Option<Inside> {
        let store = self.lock();
        let meant = store.iter().filter(|(key, _)| {
            key.0 == namespace && key.1 == pod && container.is_none_or(|name| key.2 == name)
        });
        let running = meant.map(|(_, runs)| &runs.current).filter(|run| !run.log.0.borrow().is_closed);
        running.max_by_key(|run| run.entrance.is_some()).cloned()
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<Key, Runs>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn key(pod: &Pod, container: &str) -> Key {
    (pod.namespace().unwrap_or_default(), pod.name_any(), container.to_owned())
}

pub async fn container_logs(
    State(store): State<Store>,
    Path(key): Path<Key>,
    Query(selection): Query<Selection>,
) -> Response {
    let log = store.lock().get(&key).and_then(|runs| match selection.previous {
        true => runs.previous.clone(),
        false => Some(runs.current.log.clone()),
    });
    match log {
        Some(log) => Body::from_stream(log.read(selection).map(Ok::<_, Infallible>)).into_response(),
        None => {
            let why = if selection.previous { "has no previous run" } else { "is waiting to start" };
            (StatusCode::BAD_REQUEST, format!("container {:?} in pod {:?} {why}", key.2, key.1))
                .into_response()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_follower_gets_the_tail_and_then_each_new_line_until_the_end() {
        let log = Log::default();
        ["one", "two"].into_iter().for_each(|line| log.write(line));
        let mut text =
            Box::pin(log.read(Selection { follow: true, tail_lines: Some(1), ..Default::default() }));
        assert_eq!(text.next().await.unwrap(), b"two\n");
        log.write("three");
        log.close();
        assert_eq!(text.concat().await, b"three\n");
        assert_eq!(
            log.read(Selection { limit_bytes: Some(5), ..Default::default() }).concat().await,
            b"one\nt"
        );
    }
}
