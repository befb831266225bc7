//! Bounds the requests and the bytes in flight, so that no namespace can use up either.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::time::timeout;

/// Requests that the API server works on at once. The client speaks HTTP/1.1, so each takes a connection.
const ACTIVE: usize = 32;
/// A request that takes longer probably waits for a webhook, and leaves its turn to the next.
const TURN: Duration = Duration::from_secs(1);
/// What an open connection is taken to cost, whatever it carries.
const CONNECTION_BYTES: usize = 64 << 10;
const NAMESPACE_BYTES: usize = 8 << 20;
const ALL_BYTES: usize = 4 * NAMESPACE_BYTES;

pub struct Throttle {
    active: Semaphore,
    bytes: Semaphore,
    namespaces: Mutex<HashMap<String, Weak<Semaphore>>>,
}

impl Default for Throttle {
    fn default() -> Self {
        Self {
            active: Semaphore::new(ACTIVE),
            bytes: Semaphore::new(ALL_BYTES),
            namespaces: Mutex::default(),
        }
    }
}

impl Throttle {
    /// Runs a request of this size when its turn has come.
    pub async fn run<F: Future>(
        &self,
        namespace: &str,
        bytes: usize,
        request: impl FnOnce() -> F,
    ) -> F::Output {
        let cost = bytes.clamp(CONNECTION_BYTES, NAMESPACE_BYTES) as u32;
        let share = self.share_of(namespace);
        let _held = (share.acquire_many(cost).await, self.bytes.acquire_many(cost).await);
        let turn = self.active.acquire().await;
        // Boxed, so that the many requests that wait are small.
        let mut request = pin!(Box::pin(request()));
        if let Ok(answer) = timeout(TURN, &mut request).await {
            return answer;
        }
        drop(turn);
        request.await
    }

    fn share_of(&self, namespace: &str) -> Arc<Semaphore> {
        let mut shares = self.namespaces.lock().unwrap_or_else(PoisonError::into_inner);
        shares.get(namespace).and_then(Weak::upgrade).unwrap_or_else(|| {
            shares.retain(|_, share| share.strong_count() > 0);
            let share = Arc::new(Semaphore::new(NAMESPACE_BYTES));
            shares.insert(namespace.to_owned(), Arc::downgrade(&share));
            share
        })
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use futures::future::{join_all, pending};

    use super::*;

    #[tokio::test]
    async fn a_namespace_whose_large_writes_hang_sends_few_and_holds_up_no_other() {
        let (throttle, sent) = (Throttle::default(), Cell::new(0));
        let hang = || {
            sent.set(sent.get() + 1);
            pending::<()>()
        };
        tokio::select! {
            biased;
            _ = join_all((0..20).map(|_| throttle.run("slow", 1 << 20, hang))) => unreachable!(),
            () = throttle.run("other", 1 << 20, async || ()) => assert_eq!(sent.get(), 8),
        }
    }
}
