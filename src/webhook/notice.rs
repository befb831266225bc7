//! Gives a bare job that asks for notice its stop file. That is done as it is created, because most
//! kinds let nobody change their containers afterwards. An AppWrapper's components get it as they are made.

use serde_json::Value;

use super::FieldErrors;
use super::metadata::annotation_path;
use crate::api::names;
use crate::jobs::kinds::{Adapter, Origin};
use crate::jobs::stop_file;
use crate::validation::syntax::annotation;

pub fn provide(adapter: &dyn Adapter, job: &mut Value, old: Option<&Value>, errors: &mut FieldErrors) {
    let (kind, asks) = (adapter.info(), |job: &Value| annotation(job, names::NOTICE).is_some());
    let may_change = old.is_none() || kind.origin == Origin::Muster || kind.queues_pod_by_pod;
    // A file that is applied again knows nothing of what was added.
    let had_it = old.is_some_and(|old| asks(old) && stop_file::is_in(&old["spec"]));
    if had_it || (asks(job) && may_change) {
        adapter.add_stop_file(job);
    } else if asks(job) && !old.is_some_and(asks) && !stop_file::is_in(&job["spec"]) {
        let concern = format!(
            "the pods will get the annotation {}, but only a {} that is created with this gets {}",
            names::STOP_AT,
            kind.name,
            names::STOP_FILE
        );
        errors.warn(annotation_path(names::NOTICE), concern);
    }
}
