//! The controllers that muster replaces. While one of them renews its Lease, muster changes nothing.

use std::collections::BTreeMap;

use k8s_openapi::api::coordination::v1::Lease;

use crate::api::config::Config;
use crate::cluster::lease;
use crate::cluster::watch::Change;
use crate::model::{Name, Span, Time, after};

const TRAINING_OPERATOR: &str = "the training operator";
const RIVALS: [(&str, &str); 3] = [
    ("c1f6bfd2.kueue.x-k8s.io", "Kueue"),
    ("f134c674.codeflare.dev", "the AppWrapper controller"),
    ("1ca428e5.training-operator.kubeflow.org", TRAINING_OPERATOR),
];

pub fn leases(config: &Config) -> impl Iterator<Item = &'static str> {
    let replaced =
        RIVALS.into_iter().filter(|(_, rival)| config.pytorch.reconciler || *rival != TRAINING_OPERATOR);
    replaced.map(|(lease, _)| lease)
}

/// By namespace and name: when each Lease runs out, and the renewal time that it states.
#[derive(Default)]
pub struct Rivals(BTreeMap<(Name, Name), (Time, Option<Time>)>);

impl Rivals {
    pub fn observe(&mut self, change: Change<Box<Lease>>, now: Time) {
        let (id, found) = change.split();
        let key = (id.namespace, id.name);
        let held = found.filter(|found| lease::holder(found).is_some());
        let Some(spec) = held.and_then(|held| held.spec) else {
            self.0.remove(&key);
            return;
        };
        let renewed = spec.renew_time.and_then(|time| Time::from_timestamp_micros(time.0.as_microsecond()));
        let lasts = Span::seconds(spec.lease_duration_seconds.unwrap_or(15).into());
        // A renewal that is seen to happen is timed on this clock. Only the first sight trusts theirs.
        let until = match self.0.get(&key) {
            Some((until, before)) if *before == renewed => *until,
            Some(_) => after(now, lasts),
            None => after(renewed.map_or(now, |renewed| renewed.min(now)), lasts),
        };
        self.0.insert(key, (until, renewed));
    }

    /// A controller that still leads, and until when unless it renews.
    pub fn leading(&self, now: Time) -> Option<(String, Time)> {
        let ((namespace, name), (until, _)) = self.0.iter().find(|(_, (until, _))| *until > now)?;
        let (_, rival) = RIVALS.iter().find(|(lease, _)| **lease == **name)?;
        Some((format!("{rival} still renews the Lease {namespace}/{name}"), *until))
    }
}
