//! Reading and setting status conditions.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;

use super::time;
use crate::model::Time;

pub fn find<'a>(conditions: &'a [Condition], type_: &str) -> Option<&'a Condition> {
    conditions.iter().find(|condition| condition.type_ == type_)
}

pub fn holds(conditions: &[Condition], type_: &str) -> bool {
    find(conditions, type_).is_some_and(|condition| condition.status == "True")
}

/// When the condition took its present status, whichever that is.
pub fn since(conditions: &[Condition], type_: &str) -> Option<Time> {
    find(conditions, type_).map(|condition| time::to_model(&condition.last_transition_time))
}

/// The conditions of a job of any kind. A batch Job's may lack a reason, a message or a time.
pub fn read(status: &serde_json::Value, created: Time) -> Vec<Condition> {
    let read = |condition: &serde_json::Value| {
        let text = |key: &str| condition[key].as_str().unwrap_or_default().to_owned();
        Condition {
            type_: text("type"),
            status: text("status"),
            reason: text("reason"),
            message: text("message"),
            last_transition_time: time::from_model(text("lastTransitionTime").parse().unwrap_or(created)),
            observed_generation: None,
        }
    };
    status["conditions"].as_array().into_iter().flatten().map(read).collect()
}

/// Adds or updates a condition. Its time moves only when its status changes.
pub fn set(
    conditions: &mut Vec<Condition>,
    type_: &str,
    status: bool,
    reason: &str,
    message: &str,
    now: Time,
) {
    let mut new = Condition {
        type_: type_.to_owned(),
        status: if status { "True" } else { "False" }.to_owned(),
        reason: reason.to_owned(),
        message: message.to_owned(),
        last_transition_time: time::from_model(now),
        observed_generation: None,
    };
    let Some(old) = conditions.iter_mut().find(|condition| condition.type_ == type_) else {
        return conditions.push(new);
    };
    if old.status == new.status {
        new.last_transition_time = old.last_transition_time.clone();
        new.observed_generation = old.observed_generation;
    }
    *old = new;
}

/// Marks the conditions that differ from the stored ones as following from this generation of the spec.
/// The others keep theirs, so an edit of the spec alone costs no write.
pub fn observe(conditions: &mut [Condition], stored: &[Condition], generation: Option<i64>) {
    for condition in conditions.iter_mut().filter(|condition| !stored.contains(condition)) {
        condition.observed_generation = generation;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_moves_only_with_the_status() {
        let at = |seconds| Time::from_timestamp(seconds, 0).unwrap();
        let mut conditions = Vec::new();
        set(&mut conditions, "Ready", false, "Starting", "", at(1));
        set(&mut conditions, "Ready", false, "Pulling", "", at(2));
        assert_eq!(since(&conditions, "Ready"), Some(at(1)));
        assert_eq!(conditions[0].reason, "Pulling");

        set(&mut conditions, "Ready", true, "Started", "", at(3));
        assert!(holds(&conditions, "Ready"));
        assert_eq!((conditions.len(), since(&conditions, "Ready")), (1, Some(at(3))));
    }
}
