//! What the rules need to know about the cluster. It is read live, and only when the answer matters,
//! so that a queue or an owner made a moment ago is seen.

use anyhow::{Context as _, Result};
use k8s_openapi::api::authorization::v1::ResourceAttributes;
use k8s_openapi::api::core::v1::Namespace;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use kube::api::{ApiResource, DynamicObject, GetParams, ListParams};
use kube::core::{Selector, SelectorExt};
use kube::{Api, ResourceExt};
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::admission::Request;
use super::{Context, access, slim};
use crate::api::appwrapper::AppWrapper;
use crate::api::kueue::{AdmissionCheck, ClusterQueue, LocalQueue};
use crate::api::names;
use crate::jobs::kinds::{self, Adapter, Hold, KindInfo, Origin};
use crate::jobs::{Job, ownership};
use crate::model::Span;
use crate::translate::limits;
use crate::validation::syntax::{object_name, to_label_value};
use crate::webhook::{Chained, Circumstances, REQUIRE_QUEUE};

const NAME_LABEL: &str = "kubernetes.io/metadata.name";
/// The LocalQueue that takes a namespace's unlabelled jobs.
const DEFAULT_QUEUE: &str = "default";

pub async fn is_managed_namespace(context: &Context, name: &str) -> Result<bool> {
    let selector = &context.config.managed_namespaces;
    let tested = selector.match_expressions.iter().flatten().map(|expression| &expression.key);
    let mut keys = tested.chain(selector.match_labels.iter().flat_map(|labels| labels.keys()));
    let labels = if keys.all(|key| key == NAME_LABEL) {
        [(NAME_LABEL.to_owned(), name.to_owned())].into()
    } else {
        let namespace = Api::<Namespace>::all(context.client.clone()).get_metadata(name).await;
        namespace
            .with_context(|| format!("cannot read the namespace {name}"))?
            .metadata
            .labels
            .unwrap_or_default()
    };
    Ok(Selector::try_from(selector.clone())?.matches(&labels))
}

/// Whether the namespace lets no job of this kind run outside a queue.
pub async fn requires_queue(context: &Context, kind: &KindInfo, job: &Circumstances) -> Result<bool> {
    let gets_one_anyway = kind.is_wrapper() && !context.config.appwrapper.default_queue_name.is_empty();
    if !job.in_managed_namespace || gets_one_anyway {
        return Ok(false);
    }
    let namespace = Api::<Namespace>::all(context.client.clone()).get_metadata_opt(&job.namespace).await;
    let namespace = namespace.with_context(|| format!("cannot read the namespace {}", job.namespace))?;
    Ok(namespace.is_some_and(|it| it.labels().get(REQUIRE_QUEUE).is_some_and(|value| value == "true")))
}

/// False if that cannot be told: only a warning depends on it.
pub async fn has_queue(context: &Context, namespace: &str) -> bool {
    let queues = Api::<LocalQueue>::namespaced(context.client.clone(), namespace);
    queues.list_metadata(&ListParams::default().limit(1)).await.is_ok_and(|list| !list.items.is_empty())
}

/// The queue of a job that names none. For an AppWrapper, and for any job where a queue is required,
/// that is the configured default, unless the namespace lacks that queue and has one named `default`.
pub async fn default_queue(
    context: &Context,
    kind: &KindInfo,
    job: &Circumstances,
) -> Result<Option<String>> {
    let queues = Api::<LocalQueue>::namespaced(context.client.clone(), &job.namespace);
    let exists = async |name: &str| -> Result<bool> {
        Ok(queues.get_metadata_opt(name).await.context("cannot read the namespace's LocalQueues")?.is_some())
    };
    let configured = Some(context.config.appwrapper.default_queue_name.clone())
        .filter(|name| (kind.is_wrapper() || job.requires_queue) && !name.is_empty())
        .or(job.requires_queue.then(|| DEFAULT_QUEUE.to_owned()));
    if !job.in_managed_namespace || !exists(DEFAULT_QUEUE).await? {
        return Ok(configured);
    }
    Ok(Some(match configured {
        Some(name) if exists(&name).await? => name,
        _ => DEFAULT_QUEUE.to_owned(),
    }))
}

async fn local_queue(context: &Context, namespace: &str, name: &str) -> Result<Option<LocalQueue>> {
    // Queues' names are users' text, and go into URLs.
    if object_name(name).is_err() {
        return Ok(None);
    }
    let found = Api::<LocalQueue>::namespaced(context.client.clone(), namespace).get_opt(name).await;
    found.with_context(|| format!("cannot read the LocalQueue {name}"))
}

/// That of a LocalQueue and its ClusterQueue together.
pub async fn max_time_limit(context: &Context, namespace: &str, queue: &str) -> Result<Option<Span>> {
    let Some(local) = local_queue(context, namespace, queue).await? else { return Ok(None) };
    let outer = match local.spec.cluster_queue.as_deref().filter(|name| object_name(name).is_ok()) {
        Some(name) => Api::<ClusterQueue>::all(context.client.clone()).get_metadata_opt(name).await,
        None => Ok(None),
    };
    let outer = outer.context("cannot read the job's ClusterQueue")?.map(|queue| queue.metadata);
    Ok(outer.iter().chain([&local.metadata]).filter_map(|queue| limits::limits(queue).0.time.max).min())
}

/// The names of the AdmissionChecks that send jobs to other clusters.
pub async fn fleet_checks(context: &Context) -> Result<Vec<String>> {
    let all = match Api::<AdmissionCheck>::all(context.client.clone()).list(&ListParams::default()).await {
        Err(kube::Error::Api(status)) if status.code == 404 => Vec::new(),
        other => other.context("cannot list the AdmissionChecks")?.items,
    };
    Ok(all.iter().filter(|check| check.dispatches()).map(ResourceExt::name_any).collect())
}

/// Whether a LocalQueue leads to other clusters.
pub async fn dispatches(context: &Context, namespace: &str, queue: &str) -> Result<bool> {
    let checks = fleet_checks(context).await?;
    if checks.is_empty() {
        return Ok(false);
    }
    let local = local_queue(context, namespace, queue).await?;
    let Some(name) = local.and_then(|it| it.spec.cluster_queue).filter(|name| object_name(name).is_ok())
    else {
        return Ok(false);
    };
    let outer = Api::<ClusterQueue>::all(context.client.clone()).get_opt(&name).await;
    let outer = outer.context("cannot read the job's ClusterQueue")?;
    Ok(outer.iter().flat_map(ClusterQueue::common_checks).any(|name| checks.iter().any(|it| it == name)))
}

pub struct Served {
    pub plural: String,
    pub namespaced: bool,
    /// Whether every cluster with muster has the kind, and lets muster create it.
    pub is_usual: bool,
}

pub fn group(api_version: &str) -> &str {
    api_version.rsplit_once('/').map_or("", |(group, _)| group)
}

/// `None` if the cluster has no such kind.
pub async fn resource(context: &Context, api_version: &str, kind: &str) -> Result<Option<Served>> {
    // Most jobs wrap only these, and cost no lookup.
    let always =
        kinds::queueable().map(|adapter| adapter.info()).filter(|info| info.origin != Origin::Operator);
    let mut usual =
        always.map(|info| (info.api_version, info.name)).chain([("v1", "Service"), ("v1", "ConfigMap")]);
    if usual.any(|usual| usual == (api_version, kind)) {
        return Ok(Some(Served { plural: kind.to_lowercase() + "s", namespaced: true, is_usual: true }));
    }
    // It becomes part of a URL.
    let is_word = |part: &str| {
        part.starts_with(char::is_alphanumeric)
            && part.chars().all(|c| c.is_ascii_alphanumeric() || ".-".contains(c))
    };
    let listed = match api_version.split_once('/') {
        Some((group, version)) if is_word(group) && is_word(version) => {
            context.client.list_api_group_resources(api_version).await
        }
        None if is_word(api_version) => context.client.list_core_api_resources(api_version).await,
        _ => return Ok(None),
    };
    let resources = match listed {
        Err(kube::Error::Api(status)) if status.code == 404 => return Ok(None),
        other => other.with_context(|| format!("cannot list the kinds of {api_version}"))?.resources,
    };
    let found = resources.into_iter().find(|resource| resource.kind == kind && !resource.name.contains('/'));
    Ok(found.map(|resource| Served {
        plural: resource.name,
        namespaced: resource.namespaced,
        is_usual: false,
    }))
}

/// The AppWrapper or the queued job that really owns the submitted object, directly or through other
/// owners, as the label that says so.
///
/// Anyone can write an owner reference. So every owner must exist, an AppWrapper must be started and
/// list the topmost of them as a component, those between must be kinds whose creation passed this
/// same check, and the requester must be the first owner's controller: someone who may write its status.
pub async fn parent(
    context: &Context,
    request: &Request,
    around: &Circumstances,
) -> Result<Option<(&'static str, String)>> {
    /// An AppWrapper, a RayJob and its RayCluster are as deep as real chains go.
    const MAX_DEPTH: usize = 4;
    let mut kind = request.object["kind"].as_str().unwrap_or_default().to_owned();
    let mut child = ObjectMeta::deserialize(&request.object["metadata"])?;
    let (mut first_owner, mut parent) = (None, None);
    for depth in 0..MAX_DEPTH {
        let Some(owner) = ownership::controller(&child).cloned() else { break };
        let info = ownership::adapter_of(&owner).map(|adapter| adapter.info());
        if info.is_some_and(|info| !info.makes_jobs) || group(&owner.api_version).is_empty() {
            break;
        }
        let Some((resource, found)) = fetch(context, &request.namespace, &owner).await? else { break };
        first_owner.get_or_insert(resource);
        if ownership::is_wrapper(&owner) {
            parent = lists(&found.data, &kind, &child).then(|| (names::WRAPPER, found.name_any()));
            break;
        }
        let is_queued = |info: &KindInfo| {
            let is_ours = info.other_manager(&found.data).is_none();
            ownership::is_queued(info, &found.metadata, is_ours, around.in_managed_namespace, &context.config)
        };
        if depth > 0 && kinds::queueable().all(|adapter| adapter.info().name != kind) {
            break;
        } else if info.is_some_and(is_queued) {
            parent = Some((names::PART_OF, to_label_value(&found.name_any())));
            break;
        }
        (kind, child) = (owner.kind, found.metadata);
    }
    let (Some(parent), Some(owner)) = (parent, first_owner) else { return Ok(None) };
    let write_status = ResourceAttributes {
        subresource: Some("status".into()),
        ..access::action("update", &owner.group, &owner.plural)
    };
    Ok(access::may(context, request, write_status).await?.then_some(parent))
}

fn jobs_in(context: &Context, kind: &KindInfo, namespace: &str) -> Result<Api<DynamicObject>> {
    let version: kube::core::GroupVersion = kind.api_version.parse()?;
    Ok(Api::namespaced_with(
        context.client.clone(),
        namespace,
        &ApiResource::from_gvk(&version.with_kind(kind.name)),
    ))
}

/// The jobs of a namespace that name others to wait for.
pub async fn chained(context: &Context, namespace: &str) -> Result<Vec<Chained>> {
    let of_kind = async |kind: &'static KindInfo| {
        let labelled = ListParams::default().labels(names::CHAINED);
        let found = match jobs_in(context, kind, namespace)?.list_metadata(&labelled).await {
            Err(kube::Error::Api(status)) if matches!(status.code, 403 | 404) => Vec::new(),
            other => other.with_context(|| format!("cannot list the namespace's {}", kind.plural()))?.items,
        };
        let live = found.into_iter().filter(|it| it.metadata.deletion_timestamp.is_none());
        anyhow::Ok(Vec::from_iter(live.map(|it| Chained {
            kind,
            name: it.name_any(),
            annotations: it.annotations().clone(),
        })))
    };
    let mut lists = Vec::new();
    for kind in kinds::queueable().map(|adapter| adapter.info()) {
        lists.extend(matches!(kind.hold, Hold::Suspend(_)).then(|| of_kind(kind)));
    }
    Ok(futures::future::try_join_all(lists).await?.concat())
}

pub async fn job(
    context: &Context,
    adapter: &'static dyn Adapter,
    namespace: &str,
    name: &str,
) -> Result<Option<Job>> {
    let kind = adapter.info();
    let api = jobs_in(context, kind, namespace)?;
    // The name is a user's text, and goes into a URL.
    let found = if object_name(name).is_ok() { api.get_opt(name).await } else { Ok(None) };
    let found = found.with_context(|| format!("cannot read the {} {name}", kind.name))?;
    Ok(found.map(|found| Job::read(adapter, &serde_json::to_string(&found)?)).transpose()?)
}

/// `None` if it does not exist, or muster may not read its kind and so cannot have created it.
pub async fn fetch(
    context: &Context,
    namespace: &str,
    owner: &OwnerReference,
) -> Result<Option<(ApiResource, DynamicObject)>> {
    let Some(served) = resource(context, &owner.api_version, &owner.kind).await? else { return Ok(None) };
    let gvk = owner.api_version.parse::<kube::core::GroupVersion>()?.with_kind(&owner.kind);
    let resource = ApiResource::from_gvk_with_plural(&gvk, &served.plural);
    let api = Api::<DynamicObject>::namespaced_with(context.client.clone(), namespace, &resource);
    let get = kube::core::Request::new(api.resource_url()).get(&owner.name, &GetParams::default())?;
    match context.client.request::<Box<RawValue>>(get).await {
        Ok(found) => {
            let found: DynamicObject = slim::read(&found)?;
            Ok((found.metadata.uid.as_ref() == Some(&owner.uid)).then_some((resource, found)))
        }
        Err(kube::Error::Api(status)) if matches!(status.code, 403 | 404) => Ok(None),
        Err(error) => {
            Err(error).with_context(|| format!("cannot read the owner {} {}", owner.kind, owner.name))
        }
    }
}

fn lists(wrapper: &Value, kind: &str, child: &ObjectMeta) -> bool {
    let Ok(AppWrapper { spec, .. }) = AppWrapper::deserialize(wrapper) else { return false };
    let is_child = |template: Value| {
        let [name, prefix] = ["name", "generateName"].map(|field| template["metadata"][field].as_str());
        let same_name = if name.is_some() {
            name == child.name.as_deref()
        } else {
            prefix == child.generate_name.as_deref()
        };
        template["kind"] == kind && same_name
    };
    spec.suspend != Some(true)
        && spec.components.iter().map(|component| component.template.value()).any(is_child)
}
