//! Answers that no watch delivers. Each is asked for once for all tabs, and a slow one holds up no page.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, timeout};

/// How long a page waits before it makes do with the answer before.
const PATIENCE: Duration = Duration::from_secs(3);
/// Answers that are slow are dear, so one also serves for this many times as long as it took.
const RESTRAINT: u32 = 10;
/// No answer is shown that was asked for longer ago.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(90);

/// An answer, and until when it serves.
type Answer<V> = Option<(Arc<V>, Instant)>;

struct Slot<V> {
    asked: Instant,
    answer: watch::Receiver<Answer<V>>,
    earlier: Option<Arc<V>>,
}

pub struct Memo<V> {
    fresh_for: Duration,
    slots: Mutex<HashMap<String, Slot<V>>>,
}

impl<V: Send + Sync + 'static> Memo<V> {
    pub fn new(fresh_for: Duration) -> Self {
        Self { fresh_for, slots: Mutex::default() }
    }

    /// `None` while the first answer is on its way.
    pub async fn get(&self, key: &str, ask: impl Future<Output = V> + Send + 'static) -> Option<Arc<V>> {
        let (mut answer, earlier) = self.slot(key, ask);
        let _ = timeout(PATIENCE, answer.wait_for(Option::is_some)).await;
        answer.borrow().clone().map(|(value, _)| value).or(earlier)
    }

    fn slot(
        &self,
        key: &str,
        ask: impl Future<Output = V> + Send + 'static,
    ) -> (watch::Receiver<Answer<V>>, Option<Arc<V>>) {
        let (mut slots, asked) = (self.slots.lock().unwrap_or_else(PoisonError::into_inner), Instant::now());
        slots.retain(|_, slot| asked - slot.asked < FORGOTTEN_AFTER);
        let earlier = match slots.get(key).map(|slot| (slot, slot.answer.borrow().clone())) {
            Some((_, Some((value, until)))) if until <= asked => Some(value),
            Some((slot, _)) => return (slot.answer.clone(), slot.earlier.clone()),
            None => None,
        };
        let ((sender, answer), fresh_for) = (watch::channel(None), self.fresh_for);
        tokio::spawn(async move {
            let value = Arc::new(ask.await);
            sender.send_replace(Some((value, asked + fresh_for.max(asked.elapsed() * RESTRAINT))));
        });
        slots.insert(key.into(), Slot { asked, answer: answer.clone(), earlier: earlier.clone() });
        (answer, earlier)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_answer_is_shared_while_it_is_fresh() {
        let memo = Memo::new(FORGOTTEN_AFTER);
        for (key, offered, expected) in [("a", 1, 1), ("a", 2, 1), ("b", 3, 3)] {
            assert_eq!(memo.get(key, async move { offered }).await.as_deref(), Some(&expected));
        }
    }
}
