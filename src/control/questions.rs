//! Tells the admission webhook whether a job that is being submitted could ever start.

use super::Controller;
use crate::check::never;
use crate::server::Question;

impl Controller {
    /// A question that is dropped counts as unanswered.
    pub(super) fn answer(&mut self, Question { job, reply }: Question) {
        if self.feeds.are_live()
            && let Some(causes) = never(&job, &self.catalog.environment, &self.config, &mut self.engine)
        {
            let _ = reply.send(causes);
        }
    }
}
