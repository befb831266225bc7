//! Who submitted a job, and which admin holds it. Both come from the request, whatever the object says.

use serde_json::{Value, json};

use super::metadata::annotation_path;
use super::syntax::annotation;
use super::{Circumstances, FieldErrors};
use crate::api::names;

fn set(object: &mut Value, key: &str, value: Option<&str>) {
    if annotation(object, key) != value {
        json_patch::merge(object, &json!({"metadata": {"annotations": {key: value}}}));
    }
}

/// `vouched` is the object as it was, if muster saw every change to it. What that says is put back without
/// a word, so that a file can be applied again, or copied from someone else's job.
pub fn stamp(object: &mut Value, vouched: Option<&Value>, submitter: Option<&str>) {
    set(object, names::USER, vouched.map_or(submitter, |old| annotation(old, names::USER)));
}

fn is_held(job: &Value) -> bool {
    annotation(job, names::HOLD).is_some_and(|value| value.eq_ignore_ascii_case("true"))
}

/// Whether the request's fate depends on its coming from an admin.
pub fn changes_hold(job: &Value, old: Option<&Value>) -> bool {
    let differs = |old: &Value| {
        is_held(old) != is_held(job) || annotation(old, names::HELD_BY) != annotation(job, names::HELD_BY)
    };
    old.is_some_and(differs)
}

/// An admin's hold is marked with their name, and only an admin takes it off.
pub fn guard_hold(job: &mut Value, old: Option<&Value>, around: &Circumstances, errors: &mut FieldErrors) {
    match old.filter(|old| is_held(old)).and_then(|old| annotation(old, names::HELD_BY)) {
        _ if around.is_admin && changes_hold(job, old) => {
            let holder = is_held(job).then_some(around.user.as_str());
            set(job, names::HELD_BY, holder);
        }
        Some(admin) if !is_held(job) => errors.refuse(
            annotation_path(names::HOLD),
            format!("the admin {admin:?} put the job on hold, and only an admin can release it"),
        ),
        holder => set(job, names::HELD_BY, holder),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::config::Config;
    use crate::jobs::kinds;
    use crate::webhook::admit_job;

    fn job(is_queued: bool, annotations: Value) -> Value {
        let container = json!({"name": "main", "image": "trainer"});
        let template = json!({"spec": {"restartPolicy": "Never", "containers": [container]}});
        let labels = if is_queued { json!({names::QUEUE: "queue"}) } else { json!({}) };
        json!({
            "apiVersion": "batch/v1", "kind": "Job", "spec": {"suspend": true, "template": template},
            "metadata": {"name": "job", "labels": labels, "annotations": annotations},
        })
    }

    /// The annotations that are stored, or the refusal.
    fn admit(user: &str, mut new: Value, old: Option<&Value>) -> Result<Value, String> {
        let around = Circumstances {
            namespace: "team".into(),
            user: user.into(),
            is_admin: user == "root",
            in_managed_namespace: true,
            ..Circumstances::default()
        };
        let errors =
            admit_job(kinds::find("batch", "Job").unwrap(), &mut new, old, &around, &Config::default());
        errors.refusal().map_or(Ok(new["metadata"]["annotations"].take()), Err)
    }

    #[test]
    fn the_submitter_is_whoever_put_the_job_in_its_queue_whatever_it_claims() {
        let by = |user: &str| json!({names::USER: user});
        let (adas, forged) = (job(true, by("ada")), job(true, by("eve")));
        assert_eq!(admit("ada", forged.clone(), None), Ok(by("ada")));
        assert_eq!(admit("bob", forged.clone(), Some(&adas)), Ok(by("ada")));
        assert_eq!(admit("bob", job(true, json!({})), Some(&adas)), Ok(by("ada")));
        assert_eq!(admit("bob", forged.clone(), Some(&job(false, by("eve")))), Ok(by("bob")));
        assert_eq!(admit("bob", forged, Some(&job(true, json!({})))), Ok(json!({})));
    }

    #[test]
    fn only_an_admin_releases_an_admins_hold() {
        let (own, admins) =
            (json!({names::HOLD: "true"}), json!({names::HOLD: "true", names::HELD_BY: "root"}));
        let edit = |user, from: &Value, to: &Value| {
            admit(user, job(true, to.clone()), Some(&job(true, from.clone())))
        };
        let free = json!({});
        assert_eq!(edit("root", &free, &own), Ok(admins.clone()));
        assert_eq!(edit("ada", &free, &admins), Ok(own.clone()));
        assert_eq!(edit("ada", &own, &free), Ok(free.clone()));
        assert_eq!(
            edit("root", &own, &json!({names::HOLD: "true", names::HELD_BY: "me"})),
            Ok(admins.clone())
        );
        assert_eq!(edit("ada", &admins, &own), Ok(admins.clone()));
        for release in [&free, &json!({names::HOLD: "false", names::HELD_BY: "root"})] {
            assert!(edit("ada", &admins, release).unwrap_err().contains("only an admin"));
        }
        assert_eq!(edit("root", &admins, &json!({names::HELD_BY: "root"})), Ok(free));
    }
}
