//! What keeps a job out of its queue as a hold does, and whose doing that is.

use super::Reconciler;
use crate::api::names;
use crate::controller::Controller;
use crate::controller::entry::Objects;
use crate::jobs::Job;
use crate::lifecycle::job::is_flagged;
use crate::lifecycle::request::Waiting;
use crate::model::Cause;
use crate::sweeps::array;

impl Controller {
    /// A namespace that is being deleted loses its pods first. That is no fault of its jobs, and no time to retry.
    pub(in crate::controller) fn is_held(&self, objects: &Objects) -> bool {
        self.cache.is_held(objects) || self.setup_cache.terminating.contains(&objects.namespace)
    }
}

impl Reconciler<'_> {
    /// The reason of a hold that its user cannot take off this job.
    pub(super) fn others_hold(&self, job: &Job) -> Option<Waiting> {
        let annotations = job.meta().annotations.as_ref().filter(|_| self.is_held)?;
        let (what, advice) = if self.setup_cache.terminating.contains(&self.objects.namespace) {
            ("its namespace is being deleted".into(), "nothing.".into())
        } else if is_flagged(Some(annotations), names::HOLD) {
            let what = format!("the job is on hold, by the admin {}", annotations.get(names::HELD_BY)?);
            (what, "an admin releases it with `muster release`.".into())
        } else {
            let array = &array::membership(job.meta())?.0.name;
            (format!("its array {array} is on hold"), format!("release that with `muster release {array}`."))
        };
        Some(Waiting::new(Cause::Held, &what, &advice))
    }
}
