//! The leader's watches, which lag, overtake each other, fall silent and expire.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;

use serde_json::Value;

use super::World;
use super::api_server::{self, ApiServer, Key, key_of};
use super::leader::Signal;
use super::objects::Object;
use crate::api::watch::{Change, Health, Identity, News, Update};
use crate::controller::{Input, Subscription};

/// How long a silent connection goes unnoticed, in milliseconds.
const LONGEST_SILENCE: i64 = 21_000;

pub struct Watch {
    subscription: Subscription,
    /// The changes that it has yet to deliver. `None` until it has listed.
    missed: Option<VecDeque<api_server::Change>>,
    known: BTreeMap<Key, Identity>,
    is_live: bool,
    /// A signal is on its way that will lead to a delivery.
    is_due: bool,
}

fn identity(object: &Value) -> Identity {
    Identity {
        namespace: object.text("/metadata/namespace").into(),
        name: object.name().into(),
        uid: object.uid().into(),
        resource_version: object.text("/metadata/resourceVersion").into(),
    }
}

impl Watch {
    pub fn new(subscription: Subscription) -> Self {
        Self { subscription, missed: None, known: BTreeMap::new(), is_live: false, is_due: true }
    }

    pub fn kind(&self) -> &str {
        &self.subscription.source.kind.name
    }

    /// Whether a delivery must be planned for it.
    pub fn note(&mut self, change: &api_server::Change) -> bool {
        let is_its = self.kind() == change.key.0;
        self.missed.iter_mut().filter(|_| is_its).for_each(|missed| missed.push_back(change.clone()));
        is_its && !std::mem::replace(&mut self.is_due, true)
    }

    pub fn expire(&mut self) {
        self.missed = None;
    }

    pub fn end(&mut self) -> Input {
        (self.is_live, self.is_due) = (false, true);
        let status = if self.missed.is_none() { 410 } else { 0 };
        let news = News::Health(Health::Down { status, message: "it has ended".into() });
        Input::Watch(Update { watch: self.subscription.watch, version: 0, news })
    }

    /// What it has missed, or the first half of that.
    pub fn drain(&mut self, api: &ApiServer, is_partial: bool) -> Vec<Input> {
        let mut inputs = Vec::new();
        let mut missed = self.missed.take().unwrap_or_else(|| {
            let listed = api.list(self.kind()).map(|object| key_of(object));
            for key in self.known.keys().cloned().chain(listed).collect::<BTreeSet<_>>() {
                self.follow(&key, api.get(&key), 0, &mut inputs);
            }
            VecDeque::new()
        });
        for change in missed.drain(..if is_partial { missed.len() / 2 } else { missed.len() }) {
            self.follow(&change.key, change.after.as_ref(), change.version, &mut inputs);
        }
        self.is_due = !missed.is_empty();
        self.missed = Some(missed);
        if !self.is_due && !std::mem::replace(&mut self.is_live, true) {
            let news = News::Health(Health::Live);
            inputs.push(Input::Watch(Update { watch: self.subscription.watch, version: api.version, news }));
        }
        inputs
    }

    /// Adds the updates that bring its receiver from what it knew of an object to `object`.
    fn follow(&mut self, key: &Key, object: Option<&Rc<Value>>, version: u64, inputs: &mut Vec<Input>) {
        let Subscription { watch, source, decode } = &self.subscription;
        let label = source.labels.as_ref().and_then(|selector| selector.split('=').next());
        let is_selected = |it: &&Rc<Value>| label.is_none_or(|key| it["metadata"]["labels"][key].is_string());
        let name = source.fields.as_ref().and_then(|fields| fields.strip_prefix("metadata.name="));
        let object = object.filter(|it| name.is_none_or(|name| it.name() == name));
        let new = object.filter(is_selected).map(|object| (identity(object), object));
        let old = match &new {
            Some((identity, _)) => self.known.insert(key.clone(), identity.clone()),
            None => self.known.remove(key),
        };
        let gone = old.filter(|old| new.as_ref().is_none_or(|(new, _)| new.uid != old.uid));
        let set = new.map(|(id, object)| decode(Change::Set(id, &serde_json::to_string(object).unwrap())));
        for change in gone.map(|old| decode(Change::Gone(old))).into_iter().chain(set) {
            inputs.push(Input::Watch(Update { watch: *watch, version, news: News::Change(change.unwrap()) }));
        }
    }
}

impl World {
    fn watches(&mut self) -> impl Iterator<Item = (&usize, &mut Watch)> {
        self.leader.iter_mut().flat_map(|leader| &mut leader.watches)
    }

    pub(super) fn notify_leader(&mut self, change: &api_server::Change) {
        let idle =
            Vec::from_iter(self.watches().filter_map(|(number, it)| it.note(change).then_some(*number)));
        for number in idle {
            let slowest = if self.mishap(300) {
                LONGEST_SILENCE
            } else if self.mishap(20) {
                2000
            } else {
                30
            };
            self.tell_leader(1..slowest, Signal::Deliver(number));
        }
    }

    /// All the watches, or about half of them.
    fn some_watches(&mut self) -> Vec<usize> {
        let (all, mut random) = (self.random.bool(), self.random.fork());
        self.watches().map(|(number, _)| *number).filter(|_| all || random.bool()).collect()
    }

    pub(super) fn silence_watches(&mut self) {
        let chosen = self.some_watches();
        let idle = self.watches().filter(|(number, watch)| chosen.contains(number) && !watch.is_due);
        let silent = idle.map(|(number, watch)| (watch.is_due = true, *number).1).collect();
        self.tell_leader(6000..LONGEST_SILENCE, Signal::Disconnect(silent));
    }

    pub(super) fn expire_watches(&mut self) {
        let expired = self.some_watches();
        self.watches().filter(|(number, _)| expired.contains(number)).for_each(|(_, it)| it.expire());
        self.disconnect(expired);
    }

    pub(super) fn disconnect(&mut self, numbers: Vec<usize>) {
        let ended = self.watches().filter(|(number, _)| numbers.contains(number));
        let inputs = ended.map(|(_, watch)| watch.end()).collect();
        self.step(inputs);
        numbers.into_iter().for_each(|number| self.tell_leader(100..8000, Signal::Deliver(number)));
    }

    pub(super) fn deliver(&mut self, number: usize) {
        let is_partial = self.mishap(10);
        let Some(watch) = self.leader.as_mut().and_then(|leader| leader.watches.get_mut(&number)) else {
            return;
        };
        let lists_pods = watch.missed.is_none() && watch.kind() == "Pod";
        let mut inputs = watch.drain(&self.api, is_partial);
        if watch.is_due {
            self.tell_leader(1..300, Signal::Deliver(number));
        }
        if lists_pods {
            self.excuse_collected_pods();
        }
        // The controller may take a turn between any two of them.
        while !inputs.is_empty() {
            let rest = inputs.split_off(self.random.usize(1..=inputs.len()));
            self.step(std::mem::replace(&mut inputs, rest));
        }
    }
}
