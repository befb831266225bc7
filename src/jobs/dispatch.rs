//! What a job that runs in another cluster needs of its adapter.

use serde_json::Value;

use super::kinds::{self, Origin};
use super::{Job, items, section, templates};
use crate::api::config::Config;
use crate::api::write::Write;
use crate::api::{Json, indexes, names};
use crate::model::Span;

const CONTAINERS: [&str; 2] = ["containers", "initContainers"];
/// An object's annotations may take 256 KiB in all.
const LONGEST_LIST: usize = 64 << 10;
const MOST_COMPLETED: usize = 100_000;

impl Job {
    /// The template of each pod set, for the Workload that another cluster is offered.
    ///
    /// Its containers are as Kueue would make them of the job, since a Kueue worker compares the two.
    pub fn whole_templates(&self, config: &Config) -> Result<Vec<Json>, String> {
        let job = self.value();
        let written = templates("spec", &job["spec"]).into_iter();
        let written: Vec<&Value> = written
            .flat_map(|(_, it)| CONTAINERS.into_iter().flat_map(|key| items(&it["spec"][key])))
            .collect();
        let as_written = |made: &Value| {
            let has = |it: &Value| {
                let mut fields = made.as_object().into_iter().flatten();
                fields.all(|(key, value)| key == "ports" || it[key] == *value)
            };
            let found =
                written.iter().copied().find(|it| *it == made).or(written.iter().copied().find(|it| has(it)));
            let found = found.or((made["name"] != names::INIT_CONTAINER).then_some(made));
            found.map(|it| self.adapter.as_kueue_records(it.clone()))
        };
        let whole = |mut template: Value| {
            for key in CONTAINERS {
                let all: Vec<Value> = items(&template["spec"][key]).iter().filter_map(&as_written).collect();
                match all.is_empty() {
                    true => section(&mut template, &["spec"]).remove(key),
                    false => section(&mut template, &["spec"]).insert(key.into(), all.into()),
                };
            }
            // A wrapped Pod is its own template.
            section(&mut template, &[]).retain(|key, _| key == "metadata" || key == "spec");
            Json::new(&template)
        };
        Ok(self.drafts(config)?.into_iter().map(|draft| whole(draft.template)).collect())
    }

    /// Hands a copy of it to the operator of another cluster, which must not delete it before its end is read.
    pub fn hand_over(&self, copy: &mut Value) {
        self.info().set_manager(copy, None);
        self.info().ttl.into_iter().for_each(|path| kinds::set(copy, path, Value::Null));
        let own = self.value();
        if let Some(done) =
            self.adapter.completed_indexes(&own["status"]).filter(|it| it.len() <= LONGEST_LIST)
        {
            section(copy, &["metadata", "annotations"]).insert(names::COMPLETED.into(), done.into());
        }
    }

    /// The indexes that it completed before its manager sent it here.
    pub fn completed_elsewhere(&self) -> impl Iterator<Item = u32> {
        let listed = self.meta().annotations.as_ref().and_then(|all| all.get(names::COMPLETED));
        listed.into_iter().flat_map(|text| indexes::parse(text)).flatten().take(MOST_COMPLETED)
    }

    /// An update of a built-in kind's status would also replace its labels and annotations.
    pub fn replace_status(&self, mut status: Value) -> Write {
        if self.info().origin != Origin::Kubernetes {
            return self.target().put_status(&status);
        }
        status["$patch"] = "replace".into();
        self.target().patch_status(status)
    }

    /// How long after its end it is to be deleted, if nothing in this cluster would see to that.
    pub fn unattended_ttl(&self) -> Option<Span> {
        let path = self.info().ttl.filter(|_| self.info().origin != Origin::Kubernetes)?;
        Span::try_seconds(kinds::at(&self.value(), path).as_i64()?)
    }
}
