//! The fixed facts about a kind: its names, and how a queue holds it.

use serde_json::{Value, json};

use crate::api::config::Config;
use crate::api::kueue::MULTIKUEUE;
use crate::api::names;
use crate::api::write::Kind;
use crate::jobs::templates;
use crate::validation::syntax::{annotation, label};

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct KindInfo {
    /// The version that muster watches and writes.
    pub api_version: &'static str,
    pub name: &'static str,
    pub short_name: Option<&'static str>,
    pub origin: Origin,
    pub hold: Hold,
    /// The path of `managedBy`, and the value that stands for the kind's usual controller.
    pub managed_by: Option<(&'static str, &'static str)>,
    /// The label that has the job's name on its pods.
    pub pod_label: Option<&'static str>,
    /// Its controller makes objects of other kinds in the registry.
    pub makes_jobs: bool,
    /// Each of its pods is a job of its own, so that it scales and rolls within quota.
    pub queues_pod_by_pod: bool,
    /// It grows and shrinks as it runs, even without the annotation.
    pub is_elastic: bool,
    /// The kinds of object from which it may take its pod templates.
    pub refers_to: &'static [KindInfo],
    /// The path of a field without which it runs on another job's pods, and so is not queued.
    pub own_pods: Option<&'static str>,
    /// The path of the time after which it deletes itself once it has ended.
    pub ttl: Option<&'static str>,
}

/// Who defines the kind and makes its pods.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    Muster,
    Kubernetes,
    /// Another project's operator, whose CRD may be absent, or come and go.
    Operator,
}

/// What keeps a bare job from running until it is admitted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Hold {
    /// The boolean at this path.
    Suspend(&'static str),
    /// A scheduling gate on each of its pods.
    Gate,
    /// Nothing, so it is queued only inside an AppWrapper.
    Never,
}

pub fn at<'a>(object: &'a Value, path: &str) -> &'a Value {
    path.split('.').fold(object, |value, key| &value[key])
}

/// Null removes the field.
pub fn set(object: &mut Value, path: &str, value: Value) {
    json_patch::merge(object, &path.rsplit('.').fold(value, |inner, key| json!({key: inner})));
}

impl KindInfo {
    /// A custom resource with `spec.suspend`.
    pub const fn new(api_version: &'static str, name: &'static str) -> Self {
        Self {
            api_version,
            name,
            short_name: None,
            origin: Origin::Operator,
            hold: Hold::Suspend("spec.suspend"),
            managed_by: None,
            pod_label: None,
            makes_jobs: false,
            queues_pod_by_pod: false,
            is_elastic: false,
            refers_to: &[],
            own_pods: None,
            ttl: None,
        }
    }

    pub fn kind(&self) -> Kind {
        Kind::new(self.api_version, self.name)
    }

    /// Empty for the core group.
    pub fn group(&self) -> &'static str {
        self.api_version.split_once('/').map_or("", |(group, _)| group)
    }

    /// The kind as kubectl spells it.
    pub fn word(&self) -> String {
        self.name.to_lowercase()
    }

    /// Whether this is one of kubectl's names for the kind.
    pub fn is_called(&self, text: &str) -> bool {
        let name = text.split('.').next().unwrap_or_default().to_lowercase();
        name == self.word() || Some(&*name) == self.short_name || name == self.plural()
    }

    pub fn plural(&self) -> String {
        kube::core::ApiResource::from_gvk(&kube::core::GroupVersionKind::gvk("", "", self.name)).plural
    }

    /// Its name in `integrations.frameworks`.
    pub fn framework(&self) -> String {
        match self.group() {
            "" | "apps" => self.word(),
            group => format!("{group}/{}", self.word()),
        }
    }

    /// Whether muster queues it as it is, unwrapped. Its own kinds it always does.
    pub fn is_queued(&self, config: &Config) -> bool {
        let is_listed =
            |kind: &Self| config.frameworks.as_ref().is_none_or(|all| all.contains(&kind.framework()));
        match self.hold {
            Hold::Never => false,
            // The pods of the other kinds that a gate holds are queued with them.
            _ if self.is_pod() => {
                super::queueable().any(|it| it.info().hold == Hold::Gate && is_listed(it.info()))
            }
            _ => self.origin == Origin::Muster || is_listed(self),
        }
    }

    /// Whether the job may grow and shrink as it runs.
    pub fn is_elastic(&self, object: &Value) -> bool {
        let asks = annotation(object, names::ELASTIC).is_some_and(|it| it.eq_ignore_ascii_case("true"));
        self.is_elastic || (asks && !self.is_pod() && !self.is_wrapper())
    }

    pub fn is_pod(&self) -> bool {
        (self.api_version, self.name) == ("v1", "Pod")
    }

    /// Whether its queue can hold it. One whose pods were not gated from their birth cannot be held.
    pub fn is_held(&self, object: &Value) -> bool {
        let is_marked = |(_, template): &(String, &Value)| {
            annotation(template, names::GATED_BY_PARENT) == Some(&self.framework())
        };
        match self.hold {
            Hold::Gate if self.is_pod() => label(object, names::MANAGED) == Some("true"),
            Hold::Gate => templates("spec", &object["spec"]).iter().all(is_marked),
            _ => {
                self.other_manager(object).is_none()
                    && self.own_pods.is_none_or(|path| !at(object, path).is_null())
            }
        }
    }

    /// Whether it is to run in another cluster.
    pub fn is_dispatched(&self, object: &Value) -> bool {
        self.other_manager(object).is_some_and(|(_, manager)| manager == MULTIKUEUE)
            && self.own_pods.is_none_or(|path| !at(object, path).is_null())
    }

    /// Why a job of this kind that is not dispatched cannot be.
    pub fn why_not_dispatched(&self) -> String {
        match self.managed_by {
            Some((path, _)) => format!(
                "a job goes to another cluster only if it is created with {path}: {MULTIKUEUE}; submit it again"
            ),
            None => format!(
                "the kind {} has no managedBy, so it goes to another cluster only inside an AppWrapper",
                self.name
            ),
        }
    }

    /// Sets or removes `managedBy`, if the kind has it.
    pub fn set_manager(&self, object: &mut Value, manager: Option<&str>) {
        self.managed_by.into_iter().for_each(|(path, _)| set(object, path, json!(manager)));
    }

    /// Whether muster adds the reason for waiting to a status that another controller writes.
    pub fn shows_waiting(&self) -> bool {
        self.origin == Origin::Kubernetes && matches!(self.hold, Hold::Suspend(_))
    }

    pub fn is_suspended(&self, object: &Value) -> bool {
        matches!(self.hold, Hold::Suspend(path) if *at(object, path) == true)
    }

    pub fn set_suspended(&self, object: &mut Value, suspended: bool) {
        if let Hold::Suspend(path) = self.hold {
            set(object, path, json!(suspended));
        }
    }

    /// The path and the value of `managedBy`, if it hands the job to another controller.
    pub fn other_manager<'a>(&self, object: &'a Value) -> Option<(&'static str, &'a str)> {
        let (path, usual) = self.managed_by?;
        Some((path, at(object, path).as_str().filter(|manager| *manager != usual)?))
    }

    /// Lets a component run, and keeps it from deleting itself before its outcome is read, which would
    /// look as if someone had deleted it.
    pub fn release(&self, object: &mut Value) {
        const SHORTEST_TTL: u64 = 600;
        if self.is_suspended(object) {
            self.set_suspended(object, false);
        }
        let ttl = self.ttl.and_then(|path| object.pointer_mut(&crate::jobs::template::pointer(path)));
        if let Some(ttl) = ttl.filter(|ttl| ttl.as_u64().is_some_and(|seconds| seconds < SHORTEST_TTL)) {
            *ttl = SHORTEST_TTL.into();
        }
    }
}
