//! Watching whole objects of one kind.

use std::collections::HashSet;
use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use futures::{Stream, StreamExt};
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;

/// The pause before a failed request is sent again.
pub const RETRY: Duration = Duration::from_millis(300);

pub enum Change<K> {
    Seen(Arc<K>),
    Gone { name: String, uid: String },
}

/// A watch that never ends, and reports what went while it was cut off.
pub fn changes<K>(client: &Client, fields: &str) -> impl Stream<Item = Change<K>> + use<K>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let key = |object: &K| (object.name_any(), object.uid().unwrap_or_default());
    let (mut known, mut listed) = (HashSet::new(), Vec::new());
    let events = watcher::watcher(Api::<K>::all(client.clone()), watcher::Config::default().fields(fields));
    let events = events.filter_map(|event| async {
        if event.is_err() {
            tokio::time::sleep(RETRY).await;
        }
        event.ok()
    });
    events.flat_map(move |event| {
        let (mut gone, mut seen) = (Vec::new(), Vec::new());
        match event {
            Event::Init => listed.clear(),
            Event::InitApply(object) => listed.push(object),
            Event::InitDone => {
                let present: HashSet<_> = listed.iter().map(key).collect();
                gone.extend(known.extract_if(|object| !present.contains(object)));
                seen.append(&mut listed);
            }
            Event::Apply(object) => seen.push(object),
            Event::Delete(object) => gone.extend(known.take(&key(&object))),
        }
        known.extend(seen.iter().map(key));
        let gone = gone.into_iter().map(|(name, uid)| Change::Gone { name, uid });
        futures::stream::iter(gone.chain(seen.into_iter().map(|object| Change::Seen(Arc::new(object)))))
    })
}
