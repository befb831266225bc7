//! Which requests the API server sends to muster.
//!
//! A job costs one call: its mutating webhook also validates, and is called again if another
//! webhook changes the job afterwards. Status writes, deletions and finalizer edits cost none, so they
//! work while muster is down. A Workload's status is checked if someone else writes it and muster is up.
//! Of muster's own writes, only starting or stopping an applied job costs one.

use anyhow::Context;
use k8s_openapi::api::admissionregistration::v1::{
    MutatingWebhookConfiguration, ValidatingWebhook, ValidatingWebhookConfiguration, WebhookClientConfig,
};
use kube::{Api, Client};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::api::config::Config;
use crate::api::{kueue, names};
use crate::cluster::install;
use crate::jobs::kinds::{self, Hold, KindInfo, Origin};
use crate::webhook::{REQUIRE_QUEUE, needs_wrapper};

/// The name of both configurations.
pub const NAME: &str = "muster";
pub const ADMISSION_PATH: &str = "/admit";
pub const RELEASE_PATH: &str = "/release-fields";
pub const IN_USE_PATH: &str = "/mark-in-use";
pub const PROBE_LABEL: &str = "muster.dev/probe";
pub const PROBE_ANSWER: &str = "muster has received the probe";

/// Every field that the API server would default is set, so that a stored copy compares equal.
pub fn configurations(
    target: &WebhookClientConfig,
    config: &Config,
    username: &str,
) -> (MutatingWebhookConfiguration, ValidatingWebhookConfiguration) {
    let conditions = match_conditions(username);
    let mut mutating = job_webhooks(target, config);
    for webhook in &mut mutating {
        let own = webhook["matchConditions"].as_array().cloned().unwrap_or_default();
        webhook["matchConditions"] = conditions.iter().cloned().chain(own).collect();
        webhook["reinvocationPolicy"] = json!("IfNeeded");
    }
    mutating.extend([field_owners(target, username), in_use(target)]);

    let resources = [
        "admissionchecks",
        "clusterqueues",
        "cohorts",
        "localqueues",
        "multikueueclusters",
        "multikueueconfigs",
        "provisioningrequestconfigs",
        "resourceflavors",
        "topologies",
        "workloads",
    ];
    // The manifests ship these rules too, and Helm would conflict with any others.
    let mut validating = webhook("queues", target, vec![kueues(&resources, &["CREATE", "UPDATE"])]);
    // A new Workload is checked in the call that notes its submitter.
    let is_unchecked = "request.operation != 'CREATE' || request.resource.resource != 'workloads'";
    let is_unchecked = json!({"name": "not-a-new-workload", "expression": is_unchecked});
    validating["matchConditions"] = conditions.iter().cloned().chain([is_unchecked]).collect();

    let mut status =
        optional(webhook("workload-status", target, vec![kueues(&["workloads/status"], &["UPDATE"])]));
    status["matchConditions"] = json!([conditions[0], has_status_to_check()]);

    (
        typed(json!({"metadata": {"name": NAME}, "webhooks": mutating})),
        typed(json!({"metadata": {"name": NAME}, "webhooks": [validating, status]})),
    )
}

fn kueues(resources: &[&str], operations: &[&str]) -> Value {
    rule(kueue::GROUP, &["v1beta1", "v1beta2"], resources, operations)
}

/// A rule for each kind in the registry that is wanted.
fn rules(operations: &[&str], is_wanted: impl Fn(&KindInfo) -> bool) -> Vec<Value> {
    let wanted = kinds::queueable().map(|adapter| adapter.info()).filter(|kind| is_wanted(kind));
    wanted.map(|kind| rule(kind.group(), &["*"], &[&kind.plural()], operations)).collect()
}

fn job_webhooks(target: &WebhookClientConfig, config: &Config) -> Vec<Value> {
    let label = |key: &str, operator: &str| json!({"matchExpressions": [{"key": key, "operator": operator}]});
    let is_run =
        |kind: &KindInfo| kind.is_wrapper() || kind.origin == Origin::Muster && config.pytorch.reconciler;

    // Nothing else validates these. The manifests ship the AppWrapper's too, so no setting may change its rules.
    let run = kinds::queueable().map(|adapter| adapter.info()).filter(|kind| is_run(kind));
    let run = run.map(|own| webhook(&own.plural(), target, rules(&["CREATE", "UPDATE"], |kind| kind == own)));

    let in_scope = |kind: &KindInfo| {
        !is_run(kind) && !kind.is_pod() && (kind.is_queued(config) || needs_wrapper(kind, config))
    };
    let mut queued = webhook("queued", target, rules(&["CREATE", "UPDATE"], in_scope));
    queued["namespaceSelector"] = json!(config.managed_namespaces);
    if !config.manage_jobs_without_queue_name {
        queued["objectSelector"] = label(names::QUEUE, "Exists");
    }

    let parts = |name, key| {
        let mut parts = webhook(name, target, rules(&["UPDATE"], |kind| !is_run(kind) && !kind.is_pod()));
        parts["objectSelector"] = label(key, "Exists");
        parts
    };

    // In a namespace that asks for it, nothing is let through unseen.
    let mut required = webhook("required", target, rules(&["CREATE"], in_scope));
    required["namespaceSelector"] = json!(config.managed_namespaces);
    required["namespaceSelector"]["matchLabels"][REQUIRE_QUEUE] = json!("true");
    required["objectSelector"] = label(names::QUEUE, "DoesNotExist");

    // No selector can say "in a namespace that has a LocalQueue". So this one sees jobs that are
    // none of muster's business, and must let them through when muster is down.
    let mut unlabelled = optional(webhook("default-queue", target, rules(&["CREATE"], in_scope)));
    unlabelled["namespaceSelector"] = json!(config.managed_namespaces);
    unlabelled["objectSelector"] = label(names::QUEUE, "DoesNotExist");

    // muster only warns of these.
    let mut unqueued =
        optional(webhook("unqueued", target, rules(&["CREATE"], |kind| kind.hold == Hold::Gate)));
    let has_no_owner = json!({"name": "has-no-owner", "expression": "!has(object.metadata.ownerReferences)"});
    let mut with_gpus = unqueued.clone();
    unqueued["rules"] = rules(&["CREATE"], |kind| kind.hold == Hold::Gate && !kind.is_queued(config)).into();
    unqueued["objectSelector"] = label(names::QUEUE, "Exists");
    unqueued["matchConditions"] = json!([has_no_owner]);

    // Without the label, only those that may ask for GPUs are worth a call.
    let asks = "(object.kind == 'Pod' ? object.spec : object.spec.template.spec).containers.exists(c, \
                c.?resources.?limits.orValue({}).exists(name, name.contains('/')))";
    with_gpus["name"] = json!("unqueued-gpus.muster.dev");
    with_gpus["namespaceSelector"] = json!(config.managed_namespaces);
    with_gpus["objectSelector"] = label(names::QUEUE, "DoesNotExist");
    with_gpus["matchConditions"] = json!([has_no_owner, {"name": "asks-for-devices", "expression": asks}]);

    let for_unlabelled =
        [required, unlabelled].into_iter().filter(|_| !config.manage_jobs_without_queue_name);
    let others =
        [queued, parts("wrapped", names::WRAPPER), parts("parts", names::PART_OF), unqueued, with_gpus];
    let all =
        run.chain(others).chain(for_unlabelled).chain(pod_webhooks(target, config)).chain(submitters(target));
    all.filter(|webhook| webhook["rules"] != json!([])).collect()
}

/// The API server itself tells which pods ask for a queue, so no other pod needs muster to be up.
fn pod_webhooks(target: &WebhookClientConfig, config: &Config) -> [Value; 2] {
    let rules = |operation| rules(&[operation], |kind| kind.is_pod() && kind.is_queued(config));
    let has = |field: &str, key: &str| format!("{} in object.metadata.?{field}.orValue({{}})", json!(key));
    let asks = format!(
        "{} || {} && !(has(object.metadata.ownerReferences) && ({} || {}))",
        has("annotations", names::GATED_BY_PARENT),
        has("labels", names::QUEUE),
        has("labels", names::POD_SET),
        has("labels", names::WRAPPER),
    );
    let mut new = webhook("pods", target, rules("CREATE"));
    new["namespaceSelector"] = json!(config.managed_namespaces);
    new["matchConditions"] = json!([
        {"name": "not-in-a-system-namespace", "expression": "!request.namespace.startsWith('kube-')"},
        {"name": "asks-for-a-queue", "expression": asks},
    ]);
    let mut queued = webhook("queued-pods", target, rules("UPDATE"));
    queued["objectSelector"] = json!({"matchLabels": {names::MANAGED: "true"}});
    [new, queued]
}

/// Notes the submitter of what is no job: a Workload that someone makes, and a CronJob whose Jobs are queued.
fn submitters(target: &WebhookClientConfig) -> [Value; 2] {
    let said = |object: &str| format!("{object}.metadata.?annotations[?{}].orValue('')", json!(names::USER));
    let edits_it = format!("oldObject != null && {} != {}", said("object"), said("oldObject"));
    let when = |expression: String| json!([{"name": "needs-a-submitter", "expression": expression}]);
    let mut workloads =
        webhook("workload-submitters", target, vec![kueues(&["workloads"], &["CREATE", "UPDATE"])]);
    workloads["matchConditions"] = when(format!("oldObject == null || {edits_it}"));
    let rules = vec![rule("batch", &["v1"], &["cronjobs"], &["CREATE", "UPDATE"])];
    let mut cron_jobs = webhook("cronjob-submitters", target, rules);
    let is_queued =
        format!("object.spec.?jobTemplate.?metadata.?labels[?{}].hasValue()", json!(names::QUEUE));
    let has_none = format!("{} == ''", said("object"));
    cron_jobs["matchConditions"] =
        when(format!("({has_none} ? {is_queued} : oldObject == null) || {edits_it}"));
    [workloads, cron_jobs]
}

/// For muster's own changes to the spec of a job that someone applies server-side.
fn field_owners(target: &WebhookClientConfig, username: &str) -> Value {
    let rules = rules(&["UPDATE"], |kind| matches!(kind.hold, Hold::Suspend(_)));
    let mut webhook = optional(webhook("field-owners", target, rules));
    // An applier that has lost its every field has no entry left.
    let entries = "oldObject.metadata.?managedFields.orValue([])";
    let is_applied = format!(
        "{entries}.exists(it, it.operation == 'Apply') || {entries}.all(it, it.manager == {} || has(it.subresource))",
        json!(install::MANAGER)
    );
    webhook["clientConfig"] = json!(install::at_path(target, RELEASE_PATH));
    webhook["reinvocationPolicy"] = json!("Never");
    webhook["matchConditions"] = json!([
        {"name": "musters-own", "expression": format!("!({})", is_not_own(username))},
        {"name": "is-applied", "expression": is_applied},
        {"name": "changes-the-spec", "expression": "object.?spec != oldObject.?spec"},
    ]);
    webhook
}

fn in_use(target: &WebhookClientConfig) -> Value {
    let rule = kueues(&["clusterqueues", "resourceflavors", "topologies"], &["CREATE"]);
    let mut webhook = optional(webhook("in-use", target, vec![rule]));
    webhook["clientConfig"] = json!(install::at_path(target, IN_USE_PATH));
    webhook["reinvocationPolicy"] = json!("Never");
    webhook
}

/// Lets the request through when muster does not answer.
fn optional(mut webhook: Value) -> Value {
    webhook["failurePolicy"] = json!("Ignore");
    webhook["timeoutSeconds"] = json!(2);
    webhook
}

/// Under --local, people share muster's user name; and anyone can claim a field manager.
fn is_not_own(username: &str) -> String {
    format!(
        "request.userInfo.username != {} || !has(request.options.fieldManager) || request.options.fieldManager != {}",
        json!(username),
        json!(install::MANAGER)
    )
}

fn match_conditions(username: &str) -> [Value; 2] {
    let differs = |field: &str| format!("object.{field} != oldObject.{field}");
    let changed = format!(
        "oldObject == null || {} || {} || {} || (has(object.metadata.ownerReferences) && {})",
        differs("?spec"),
        differs("metadata.?labels"),
        differs("metadata.?annotations"),
        differs("metadata.?ownerReferences"),
    );
    [
        json!({"name": "not-musters-own", "expression": is_not_own(username)}),
        json!({"name": "more-than-finalizers", "expression": changed}),
    ]
}

/// Most writes of a Workload's status only set a condition. One that is plainly well formed is not worth a call.
fn has_status_to_check() -> Value {
    let [new, old] = ["object", "oldObject"].map(|object| format!("{object}.?status.orValue({{}})"));
    let differs = |a, b| format!("{a}.exists(key, key != 'conditions' && {a}[?key] != {b}[?key])");
    let is_plain = [
        "it.?type.orValue('').matches('^(muster[.]dev/)?[A-Za-z]{1,63}$')",
        "it.?status.orValue('') in ['True', 'False']",
        "it.?reason.orValue('').matches('^[A-Za-z]{1,99}$')",
        "it.?message.orValue('').size() < 8000",
        "it.?observedGeneration.orValue(0) >= 0",
        "it.?lastTransitionTime.orValue('').matches('^2[-0-9]{9}T[:0-9]{8}Z$')",
        &format!("(it.type != 'QuotaReserved' || it.status != 'True' || 'admission' in {new})"),
    ]
    .join(" && ");
    let is_odd = format!("!{new}.?conditions.orValue([]).all(it, {is_plain})");
    let expression = [differs(&new, &old), differs(&old, &new), is_odd].join(" || ");
    json!({"name": "more-than-plain-conditions", "expression": expression})
}

/// Matches only a Namespace that carries `name` as its probe label.
pub fn probe(target: &WebhookClientConfig, name: &str) -> ValidatingWebhook {
    let mut webhook = webhook("probe", target, vec![rule("", &["v1"], &["namespaces"], &["CREATE"])]);
    webhook["objectSelector"] = json!({"matchLabels": {PROBE_LABEL: name}});
    webhook["timeoutSeconds"] = json!(3);
    typed(webhook)
}

fn webhook(name: &str, target: &WebhookClientConfig, rules: Vec<Value>) -> Value {
    json!({
        "name": format!("{name}.muster.dev"),
        "clientConfig": install::at_path(target, ADMISSION_PATH),
        "rules": rules,
        "admissionReviewVersions": ["v1"],
        "failurePolicy": "Fail",
        "matchPolicy": "Equivalent",
        "namespaceSelector": {},
        "objectSelector": {},
        "sideEffects": "None",
        "timeoutSeconds": 10,
    })
}

fn rule(group: &str, versions: &[&str], resources: &[&str], operations: &[&str]) -> Value {
    json!({"apiGroups": [group], "apiVersions": versions, "resources": resources, "operations": operations, "scope": "*"})
}

fn typed<T: DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).expect("the webhooks are well formed")
}

/// Where the API server now sends its calls, if anywhere.
pub async fn registered(client: &Client) -> anyhow::Result<Option<WebhookClientConfig>> {
    let found = Api::all(client.clone()).get_opt(NAME).await;
    Ok(found.context("cannot read the ValidatingWebhookConfiguration `muster`")?.and_then(target))
}

pub fn target(configuration: ValidatingWebhookConfiguration) -> Option<WebhookClientConfig> {
    Some(configuration.webhooks?.into_iter().next()?.client_config)
}

pub fn host_and_port(url: &str) -> anyhow::Result<(String, u16)> {
    let uri: http::Uri = url.parse().with_context(|| format!("{url:?} is not a URL"))?;
    let host = uri.host().with_context(|| format!("{url:?} names no host"))?;
    Ok((host.trim_matches(['[', ']']).to_owned(), uri.port_u16().unwrap_or(443)))
}
