//! A job's fault-tolerance policy: the cluster's defaults, overridden by its annotations.

use std::collections::BTreeMap;

use super::config::Config;
use super::{duration, names};
use crate::model::{Checkpoints, Span};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Policy {
    pub admission_grace: Span,
    pub warmup_grace: Span,
    pub failure_grace: Span,
    /// How long a lost node is put up with. It is the failure grace, if anyone has set that.
    pub node_grace: Span,
    /// `None` backs off only when faults follow each other quickly.
    pub retry_pause: Option<Span>,
    pub forceful_deletion_grace: Span,
    pub deletion_on_failure_grace: Span,
    pub success_ttl: Span,
    pub retry_limit: u32,
    pub terminal_exit_codes: Vec<i32>,
    pub retryable_exit_codes: Vec<i32>,
    pub hang_timeout: Option<Span>,
    /// How long pods may run on once their job's first rank has succeeded, if anyone has set a limit.
    pub success_grace: Option<Span>,
    /// Pods are forced off a node that is out of reach even if they may still be writing.
    pub forces_unfenced: bool,
    /// How long an elastic gang runs at one size before it may grow.
    pub resize_interval: Span,
    pub checkpoints: Checkpoints,
    pub requeues_at_limit: bool,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            admission_grace: Span::minutes(1),
            warmup_grace: Span::minutes(5),
            failure_grace: Span::minutes(1),
            node_grace: Span::seconds(15),
            retry_pause: None,
            forceful_deletion_grace: Span::minutes(10),
            deletion_on_failure_grace: Span::zero(),
            success_ttl: Span::days(7),
            retry_limit: 3,
            terminal_exit_codes: Vec::new(),
            retryable_exit_codes: Vec::new(),
            hang_timeout: None,
            success_grace: None,
            forces_unfenced: false,
            resize_interval: crate::model::RESIZE_INTERVAL,
            checkpoints: Checkpoints::default(),
            requeues_at_limit: false,
        }
    }
}

/// What may follow `names::POLICY_PREFIX`.
pub const KEYS: [&str; 10] = [
    "admissionGracePeriodDuration",
    "warmupGracePeriodDuration",
    "failureGracePeriodDuration",
    "retryPausePeriodDuration",
    "forcefulDeletionGracePeriodDuration",
    "deletionOnFailureGracePeriodDuration",
    "successTTLDuration",
    "retryLimit",
    "terminalExitCodes",
    "retryableExitCodes",
];

impl Policy {
    /// A malformed value leaves the default in place, and adds `ANNOTATION: what is wrong` to the list.
    pub fn of(annotations: &BTreeMap<String, String>, config: &Config) -> (Self, Vec<String>) {
        let mut policy = Self {
            success_grace: config.faults.success_grace,
            forces_unfenced: config.faults.force_delete_on_lost_nodes == Some(true),
            ..config.appwrapper.policy.clone()
        };
        let problems = annotations
            .iter()
            .filter_map(|(key, value)| Some(format!("{key}: {}", policy.set(key, value, config).err()?)))
            .collect();
        (policy, problems)
    }

    /// Whether this exit code is never retried.
    pub fn is_terminal(&self, code: i32) -> bool {
        self.terminal_exit_codes.contains(&code)
            || !(self.retryable_exit_codes.is_empty() || self.retryable_exit_codes.contains(&code))
    }

    /// Applies one annotation. One that is not about policy changes nothing.
    pub fn set(&mut self, key: &str, value: &str, config: &Config) -> Result<(), String> {
        let positive = || duration::parse(value).map(|span| Some(span).filter(|span| *span > Span::zero()));
        match key {
            names::HANG_TIMEOUT => self.hang_timeout = positive()?,
            names::SUCCESS_GRACE => self.success_grace = Some(duration::parse(value)?),
            names::NOTICE => self.checkpoints.notice = positive()?,
            names::CHECKPOINT_INTERVAL => self.checkpoints.interval = positive()?,
            names::RESIZE_INTERVAL => self.resize_interval = positive()?.unwrap_or_default(),
            names::REQUEUE_AT_LIMIT => self.requeues_at_limit = value == "true",
            _ => {}
        }
        let grace =
            || duration::parse(value).map(|span| span.min(config.appwrapper.grace_maximum).max(Span::zero()));
        match key.strip_prefix(names::POLICY_PREFIX).unwrap_or_default() {
            "admissionGracePeriodDuration" => self.admission_grace = grace()?,
            "warmupGracePeriodDuration" => self.warmup_grace = grace()?,
            "failureGracePeriodDuration" => (self.failure_grace, self.node_grace) = (grace()?, grace()?),
            "retryPausePeriodDuration" => self.retry_pause = Some(grace()?),
            "forcefulDeletionGracePeriodDuration" => {
                (self.forceful_deletion_grace, self.forces_unfenced) = (grace()?, true)
            }
            "deletionOnFailureGracePeriodDuration" => self.deletion_on_failure_grace = grace()?,
            "successTTLDuration" => {
                let ttl = duration::parse(value)?;
                if ttl > Span::zero() {
                    self.success_ttl = self.success_ttl.min(ttl);
                }
            }
            "retryLimit" => {
                let limit = value.trim().parse();
                self.retry_limit =
                    limit.map_err(|_| format!("{value:?} is not a whole number of 0 or more"))?;
            }
            "terminalExitCodes" => self.terminal_exit_codes = exit_codes(value)?,
            "retryableExitCodes" => self.retryable_exit_codes = exit_codes(value)?,
            _ => {}
        }
        Ok(())
    }
}

fn exit_codes(list: &str) -> Result<Vec<i32>, String> {
    list.split(|c: char| c == ',' || c.is_whitespace())
        .filter(|code| !code.is_empty())
        .map(|code| {
            code.parse().map_err(|_| format!("{list:?} is not a list of exit codes such as \"1, 137\""))
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn policy(annotations: &[(&str, &str)]) -> (Policy, Vec<String>) {
        let prefixed =
            |(key, value): &(&str, &str)| (format!("{}{key}", names::POLICY_PREFIX), value.to_string());
        Policy::of(&annotations.iter().map(prefixed).collect(), &Config::default())
    }

    #[test]
    fn grace_periods_stay_between_zero_and_the_maximum() {
        let (policy, problems) =
            policy(&[("warmupGracePeriodDuration", "3d"), ("retryPausePeriodDuration", "-1s")]);
        assert_eq!((policy.warmup_grace, policy.retry_pause), (Span::hours(24), Some(Span::zero())));
        assert!(problems.is_empty());
    }

    #[test]
    fn the_success_ttl_can_only_be_shortened() {
        for (value, days) in [("2d", 2), ("30d", 7), ("0s", 7)] {
            assert_eq!(policy(&[("successTTLDuration", value)]).0.success_ttl, Span::days(days));
        }
    }

    #[test]
    fn exit_code_lists_may_have_spaces() {
        assert_eq!(policy(&[("terminalExitCodes", "3, 4 ,5")]).0.terminal_exit_codes, [3, 4, 5]);
    }

    #[test]
    fn every_malformed_value_is_named_and_leaves_the_default() {
        let (policy, problems) = policy(&KEYS.map(|key| (key, "soon")));
        assert_eq!(policy, Policy::default());
        for key in KEYS {
            assert!(
                problems.iter().any(|problem| problem.contains(key) && problem.contains("soon")),
                "{key}"
            );
        }
    }
}
