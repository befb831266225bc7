//! What a job runs after.

use serde::Serialize;

use super::JobView;
use crate::lifecycle::chains::DEAD_END;
use crate::model::{Fate, Labels};
use crate::sweeps::chain::{self, Need};

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Dependency {
    /// `NAME` or `KIND/NAME`.
    pub job: String,
    pub needs: &'static str,
    /// A `Fate`, once such a job has been seen.
    pub seen: Option<&'static str>,
    pub is_met: bool,
    #[serde(skip)]
    read: chain::Dependency,
}

impl Dependency {
    pub(super) fn all(annotations: Option<&Labels>) -> Vec<Self> {
        let shown = |read: chain::Dependency| Self {
            job: read.job.clone(),
            needs: match read.need {
                Need::Success => "success",
                Need::AnyEnd => "any end",
                Need::Failure => "failure",
            },
            seen: read.seen.map(Fate::word),
            is_met: read.is_met(),
            read,
        };
        chain::dependencies(annotations).unwrap_or_default().into_iter().map(shown).collect()
    }

    pub fn name(&self) -> &str {
        self.read.name()
    }

    /// `prepare, which is to succeed and has not ended`.
    pub fn sentence(&self) -> String {
        let seen = self.read.seen.map_or("has not been seen", Fate::phrase);
        match self.is_met {
            true => format!("{}, which {seen}", self.job),
            false => format!("{}, which is to {} and {seen}", self.job, self.read.need.verb()),
        }
    }
}

impl JobView {
    /// Whether it waits for a job that has ended the wrong way, directly or through others.
    pub fn has_dead_chain(&self) -> bool {
        self.why.as_ref().is_some_and(|why| why.message.starts_with(DEAD_END))
    }
}
