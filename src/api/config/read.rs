//! Reading configuration files. muster's own format is Kueue's `Configuration` plus the AppWrapper
//! operator's `appwrapper` section plus a few sections more, so one reader serves all three.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Taint;
use serde::Deserialize;
use serde_json::Value;

use super::document::{Document, choose};
use super::{
    AppWrapperConfig, Autopilot, Config, DeviceClassMapping, Dispatcher, HealthLabel, Transformation,
    WaitForPodsReady,
};
use crate::api::syntax::{self, EFFECTS};
use crate::api::{Quantity, duration, quantity};
use crate::model::{Amount, FairStrategy, PlacementMode, Span};
use crate::yaml;

/// Whose file it is. They differ only in what turns a feature on.
#[derive(Clone, Copy, PartialEq)]
enum Dialect {
    Muster,
    KueueV1beta1,
    KueueV1beta2,
}

const DIALECTS: [(&str, Dialect); 3] = [
    ("muster.dev/v1", Dialect::Muster),
    ("config.kueue.x-k8s.io/v1beta1", Dialect::KueueV1beta1),
    ("config.kueue.x-k8s.io/v1beta2", Dialect::KueueV1beta2),
];

impl Config {
    /// The defaults overridden by a file, and a warning for each setting in it that is not honoured.
    pub fn parse(text: &str) -> Result<(Self, Vec<String>), String> {
        let mut config = Self::default();
        let warnings = config.read(text)?;
        Ok((config, warnings))
    }

    /// Overrides these settings with those of one more file, and returns its warnings.
    pub fn read(&mut self, text: &str) -> Result<Vec<String>, String> {
        let mut warnings = Vec::new();
        for value in yaml::documents(text)? {
            if value["kind"] != "ConfigMap" {
                warnings.extend(self.read_document(value)?);
                continue;
            }
            for file in value["data"].as_object().into_iter().flat_map(|data| data.values()) {
                for value in yaml::documents(file.as_str().unwrap_or_default())? {
                    warnings.extend(self.read_document(value)?);
                }
            }
        }
        Ok(warnings)
    }

    fn read_document(&mut self, value: Value) -> Result<Vec<String>, String> {
        if !value.is_object() {
            return Err(format!(
                "expected settings such as `defaultPlacement: nodes`, found {:.60}",
                value.to_string()
            ));
        }
        let mut from = Document::new(value);
        from.choice("kind", &[("Configuration", ())])?;
        let dialect = from.choice("apiVersion", &DIALECTS)?.unwrap_or(Dialect::Muster);
        self.read_jobs(&mut from)?;
        self.read_resources(&mut from)?;
        self.read_sharing(&mut from, dialect)?;
        self.read_wait_for_pods_ready(&mut from, dialect)?;
        self.read_device_classes(&mut from)?;
        self.read_autoscaling(&mut from)?;
        self.read_faults(&mut from)?;
        from.set("history.enabled", &mut self.history.is_kept)?;
        from.set_span("history.retention", &mut self.history.retention)?;
        self.read_multi_kueue(&mut from)?;
        self.read_pytorch(&mut from)?;
        self.read_addresses(&mut from)?;
        self.appwrapper.read(&mut from)?;
        from.finish()
    }

    fn read_jobs(&mut self, from: &mut Document) -> Result<(), String> {
        let modes = [("nodes", PlacementMode::Nodes), ("quota-only", PlacementMode::QuotaOnly)];
        self.default_placement = from.choice("defaultPlacement", &modes)?.unwrap_or(self.default_placement);
        from.set_positive_span("bindDeadline", &mut self.bind_deadline)?;
        from.set_positive_span("claimTimeout", &mut self.nomination_timeout)?;
        from.set("manageJobsWithoutQueueName", &mut self.manage_jobs_without_queue_name)?;
        from.set("managedJobsNamespaceSelector", &mut self.managed_namespaces)?;
        kube::core::Selector::try_from(self.managed_namespaces.clone())
            .map_err(|error| format!("managedJobsNamespaceSelector: {error}"))?;

        self.frameworks = from.take("integrations.frameworks")?;
        let external: Vec<String> = from.take("integrations.externalFrameworks")?.unwrap_or_default();
        warn_of_others(
            from,
            "integrations.externalFrameworks",
            &external,
            &["AppWrapper.v1beta2.workload.codeflare.dev"],
        );
        Ok(())
    }

    fn read_resources(&mut self, from: &mut Document) -> Result<(), String> {
        from.set("resources.excludeResourcePrefixes", &mut self.excluded_resource_prefixes)?;
        let Some(written) = from.take::<Vec<WrittenTransformation>>("resources.transformations")? else {
            return Ok(());
        };
        self.transformations.clear();
        for (index, written) in written.into_iter().enumerate() {
            let path = format!("resources.transformations[{index}]");
            if self.transformations.iter().any(|earlier| earlier.input == written.input) {
                return Err(format!("{path}.input: {:?} is transformed twice", written.input));
            }
            for (name, Quantity(text)) in &written.outputs {
                quantity::parse(text).map_err(|why| format!("{path}.outputs.{name}: {why}"))?;
            }
            let strategy = written.strategy.as_deref().unwrap_or("Retain");
            let strategies = [("Retain", false), ("Replace", true)];
            let replace = choose(&format!("{path}.strategy"), strategy, &strategies)?;
            let WrittenTransformation { input, multiply_by, outputs, .. } = written;
            self.transformations.push(Transformation { input, replace, multiply_by, outputs });
        }
        Ok(())
    }

    fn read_device_classes(&mut self, from: &mut Document) -> Result<(), String> {
        let Some(written) = from.take::<Vec<WrittenMapping>>("resources.deviceClassMappings")? else {
            return Ok(());
        };
        self.device_class_mappings.clear();
        for (index, WrittenMapping { name, device_class_names, sources }) in written.into_iter().enumerate() {
            let path = format!("resources.deviceClassMappings[{index}]");
            syntax::qualified_name(&name).map_err(|why| format!("{path}.name: {why}"))?;
            if !sources.is_empty() {
                from.warnings
                    .push(format!("{path}.sources is not supported, so jobs that claim {name} wait"));
            }
            for class in device_class_names {
                let mapping = DeviceClassMapping { resource: name.clone(), has_sources: !sources.is_empty() };
                if self.device_class_mappings.insert(class.clone(), mapping).is_some() {
                    return Err(format!("{path}.deviceClassNames: {class:?} is mapped twice"));
                }
            }
        }
        Ok(())
    }

    fn read_sharing(&mut self, from: &mut Document, dialect: Dialect) -> Result<(), String> {
        const STRATEGIES: [(&str, FairStrategy); 2] = [
            ("LessThanOrEqualToFinalShare", FairStrategy::LessThanOrEqualToFinalShare),
            ("LessThanInitialShare", FairStrategy::LessThanInitialShare),
        ];
        let enabled = enabled(from, "fairSharing", dialect)?;
        let path = "fairSharing.preemptionStrategies";
        let written: Vec<String> = from.take(path)?.unwrap_or_default();
        let mut strategies =
            written.iter().map(|word| choose(path, word, &STRATEGIES)).collect::<Result<Vec<_>, _>>()?;
        if strategies.is_empty() {
            strategies =
                self.fair_sharing.clone().unwrap_or_else(|| STRATEGIES.map(|(_, strategy)| strategy).into());
        }
        if let Some(enabled) = enabled {
            self.fair_sharing = enabled.then_some(strategies);
        }
        from.set_span("fairSharing.minRuntime", &mut self.fair_min_runtime)?;

        let decay = &mut self.admission_fair_sharing;
        from.set_span("admissionFairSharing.usageHalfLifeTime", &mut decay.half_life)?;
        from.set_positive_span("admissionFairSharing.usageSamplingInterval", &mut decay.sampling_interval)?;
        let path = "admissionFairSharing.resourceWeights";
        for (resource, weight) in from.take::<BTreeMap<String, f64>>(path)?.unwrap_or_default() {
            if weight < 0.0 {
                return Err(format!("{path}.{resource}: {weight} is negative"));
            }
            let millis = (weight * 1000.0).round() as i128;
            if millis == 0 && weight > 0.0 {
                from.warnings.push(format!(
                    "{path}.{resource}: {weight} counts as 0, since weights have three decimals"
                ));
            }
            decay.weights.insert(resource.into(), Amount::from_millis(millis));
        }
        Ok(())
    }

    fn read_wait_for_pods_ready(&mut self, from: &mut Document, dialect: Dialect) -> Result<(), String> {
        let mut enabled = enabled(from, "waitForPodsReady", dialect)?;
        let mut wait = self.wait_for_pods_ready.clone().unwrap_or_default();
        match dialect {
            Dialect::KueueV1beta1 => {
                (wait.timeout, wait.recovery_timeout, wait.blocks_admission) = (Span::minutes(5), None, true)
            }
            Dialect::KueueV1beta2 => enabled = enabled.or(Some(true)),
            Dialect::Muster => {}
        }
        if from.has("waitForPodsReady.timeout") && dialect != Dialect::KueueV1beta1 {
            wait.recovery_timeout = from.span("waitForPodsReady.timeout")?;
            wait.timeout = wait.recovery_timeout.unwrap_or_default();
        }
        from.set_positive_span("waitForPodsReady.timeout", &mut wait.timeout)?;
        if let Some(timeout) = from.span("waitForPodsReady.recoveryTimeout")? {
            wait.recovery_timeout = Some(timeout).filter(|timeout| !timeout.is_zero());
        }
        from.set("waitForPodsReady.blockAdmission", &mut wait.blocks_admission)?;
        wait.read_requeuing(from)?;
        if let Some(enabled) = enabled {
            self.wait_for_pods_ready = enabled.then_some(wait);
        }
        Ok(())
    }

    fn read_autoscaling(&mut self, from: &mut Document) -> Result<(), String> {
        from.set_positive_span("autoscaling.timeout", &mut self.autoscaling.timeout)?;
        from.set("autoscaling.placeholderImage", &mut self.autoscaling.image)?;
        match self.autoscaling.image.trim() {
            "" => Err("autoscaling.placeholderImage: must name an image".to_owned()),
            _ => Ok(()),
        }
    }

    fn read_faults(&mut self, from: &mut Document) -> Result<(), String> {
        let faults = &mut self.faults;
        faults.force_delete_on_lost_nodes =
            from.take("faults.forceDeleteOnLostNodes")?.or(faults.force_delete_on_lost_nodes);
        faults.success_grace = from.span("faults.successGracePeriod")?.or(faults.success_grace);
        from.set("faults.keepLogs", &mut faults.keep_logs)?;
        from.set("faults.logTailLines", &mut faults.log_tail_lines)?;
        from.set("faults.setAside.afterJobs", &mut faults.set_aside.after_jobs)?;
        from.set_positive_span("faults.setAside.within", &mut faults.set_aside.within)?;
        from.set_positive_span("faults.setAside.duration", &mut faults.set_aside.duration)?;
        from.set("faults.setAside.maxPercent", &mut faults.set_aside.max_percent)?;
        match faults.set_aside.max_percent {
            0..=100 => Ok(()),
            percent => Err(format!("faults.setAside.maxPercent: {percent} is above 100")),
        }
    }

    fn read_multi_kueue(&mut self, from: &mut Document) -> Result<(), String> {
        let own = &mut self.multi_kueue;
        from.set("multiKueue.origin", &mut own.origin)?;
        syntax::label_value(&own.origin).map_err(|why| format!("multiKueue.origin: {why}"))?;
        own.dispatcher = match from.take::<String>("multiKueue.dispatcherName")?.as_deref() {
            None => own.dispatcher,
            Some("" | "kueue.x-k8s.io/multikueue-dispatcher-all-at-once") => Dispatcher::AllAtOnce,
            Some("kueue.x-k8s.io/multikueue-dispatcher-incremental") => Dispatcher::Incremental,
            Some(_) => Dispatcher::External,
        };
        from.set("multiKueue.incrementalDispatcherConfig.stepSize", &mut own.step_size)?;
        from.set_span("multiKueue.workerLostTimeout", &mut own.worker_lost_timeout)?;
        from.set_span("multiKueue.keepFinished", &mut own.keep_finished)?;
        if from.span("multiKueue.gcInterval")?.is_some_and(|interval| interval.is_zero()) {
            from.warnings
                .push("multiKueue.gcInterval: 0s is not honoured; stale copies are always deleted".into());
        }
        match own.step_size {
            0 => Err("multiKueue.incrementalDispatcherConfig.stepSize: must be 1 or more".to_owned()),
            _ => Ok(()),
        }
    }

    fn read_pytorch(&mut self, from: &mut Document) -> Result<(), String> {
        from.set("pytorch.reconciler", &mut self.pytorch.reconciler)?;
        set_text(from, "pytorch.initContainerImage", &mut self.pytorch.init_container_image)?;
        from.set("pytorch.initContainerMaxTries", &mut self.pytorch.init_container_max_tries)?;
        match self.pytorch.init_container_max_tries {
            0 => Err("pytorch.initContainerMaxTries: must be 1 or more".to_owned()),
            _ => Ok(()),
        }
    }

    fn read_addresses(&mut self, from: &mut Document) -> Result<(), String> {
        set_text(from, "metrics.bindAddress", &mut self.listen.metrics)?;
        from.fixed("metrics.enableClusterQueueResources", true)?;
        set_text(from, "health.healthProbeBindAddress", &mut self.listen.health)?;
        let host: Option<String> = from.take("webhook.host")?;
        let port: Option<u16> = from.take("webhook.port")?;
        if host.is_some() || port.is_some() {
            self.listen.webhook = Some(format!("{}:{}", host.unwrap_or_default(), port.unwrap_or(9443)));
        }
        Ok(())
    }
}

impl WaitForPodsReady {
    fn read_requeuing(&mut self, from: &mut Document) -> Result<(), String> {
        let path = |name: &str| format!("waitForPodsReady.requeuingStrategy.{name}");
        let by_creation = from.choice(&path("timestamp"), &[("Eviction", false), ("Creation", true)])?;
        self.requeue_by_creation = by_creation.unwrap_or(self.requeue_by_creation);
        self.backoff_limit = from.take(&path("backoffLimitCount"))?.or(self.backoff_limit);
        for (name, setting) in
            [("backoffBaseSeconds", &mut self.backoff_base), ("backoffMaxSeconds", &mut self.backoff_max)]
        {
            *setting =
                from.take::<u32>(&path(name))?.map_or(*setting, |seconds| Span::seconds(seconds.into()));
        }
        Ok(())
    }
}

impl AppWrapperConfig {
    fn read(&mut self, from: &mut Document) -> Result<(), String> {
        from.set("appwrapper.defaultQueueName", &mut self.default_queue_name)?;
        set_text(from, "appwrapper.schedulerName", &mut self.scheduler_name)?;
        from.set("appwrapper.userRBACAdmissionCheck", &mut self.user_rbac_admission_check)?;
        from.set("appwrapper.wrappableKinds", &mut self.wrappable_kinds)?;
        from.fixed("appwrapper.enableKueueIntegrations", true)?;
        self.autopilot.read(from)?;

        let path = |name: &str| format!("appwrapper.faultTolerance.{name}");
        let policy = &mut self.policy;
        from.set(&path("retryLimit"), &mut policy.retry_limit)?;
        from.set(&path("terminalExitCodes"), &mut policy.terminal_exit_codes)?;
        from.set(&path("retryableExitCodes"), &mut policy.retryable_exit_codes)?;
        from.set_positive_span(&path("successTTLCeiling"), &mut policy.success_ttl)?;
        if let Some(timeout) = from.span(&path("hangTimeout"))? {
            policy.hang_timeout = Some(timeout).filter(|timeout| !timeout.is_zero());
        }
        from.set_span(&path("gracePeriodCeiling"), &mut self.grace_maximum)?;
        let most = self.grace_maximum;
        let mut period = |name| match from.span(&path(name))? {
            Some(span) if span > most => {
                let [span, most] = [span, most].map(duration::format);
                Err(format!("{}: {span} is above gracePeriodCeiling, which is {most}", path(name)))
            }
            span => Ok(span),
        };
        let failure_grace = period("failureGracePeriod")?;
        policy.retry_pause = period("resetPause")?.or(policy.retry_pause).map(|pause| pause.min(most));
        for (given, setting) in [
            (period("admissionGracePeriod")?, &mut policy.admission_grace),
            (period("warmupGracePeriod")?, &mut policy.warmup_grace),
            (failure_grace, &mut policy.failure_grace),
            (failure_grace, &mut policy.node_grace),
            (period("deletionGracePeriod")?, &mut policy.forceful_deletion_grace),
            (period("deletionOnFailureGracePeriod")?, &mut policy.deletion_on_failure_grace),
        ] {
            *setting = given.unwrap_or(*setting).min(most);
        }
        Ok(())
    }
}

impl Autopilot {
    fn read(&mut self, from: &mut Document) -> Result<(), String> {
        from.set("appwrapper.autopilot.injectAntiAffinities", &mut self.inject_affinities)?;
        from.set("appwrapper.autopilot.monitorNodes", &mut self.monitor_nodes)?;
        let path = "appwrapper.autopilot.preferNoScheduleWeight";
        from.set(path, &mut self.prefer_no_schedule_weight)?;
        if !(1..=100).contains(&self.prefer_no_schedule_weight) {
            return Err(format!("{path}: {} is not between 1 and 100", self.prefer_no_schedule_weight));
        }

        let path = "appwrapper.autopilot.resourceTaints";
        for (resource, taints) in from.take::<BTreeMap<String, Vec<Taint>>>(path)?.unwrap_or_default() {
            let label = |taint: Taint| {
                let effect = choose(&format!("{path}.{resource}"), &taint.effect, &EFFECTS)?;
                Ok(HealthLabel { key: taint.key, value: taint.value.unwrap_or_default(), effect })
            };
            let labels = taints.into_iter().map(label).collect::<Result<_, String>>()?;
            self.resources.insert(resource, labels);
        }
        Ok(())
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct WrittenTransformation {
    input: String,
    strategy: Option<String>,
    multiply_by: Option<String>,
    #[serde(default)]
    outputs: BTreeMap<String, Quantity>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct WrittenMapping {
    name: String,
    device_class_names: Vec<String>,
    #[serde(default)]
    sources: Vec<Value>,
}

/// What the document says of a feature, if anything. Its section turns it on unless `enable` says
/// otherwise, except in v1beta1, where only `enable` does.
fn enabled(from: &mut Document, section: &str, dialect: Dialect) -> Result<Option<bool>, String> {
    let implied = from.has(section).then_some(dialect != Dialect::KueueV1beta1);
    Ok(from.take(&format!("{section}.enable"))?.or(implied))
}

/// The empty string turns the setting off.
fn set_text(from: &mut Document, path: &str, setting: &mut Option<String>) -> Result<(), String> {
    if let Some(text) = from.take::<String>(path)? {
        *setting = Some(text).filter(|text| !text.is_empty());
    }
    Ok(())
}

fn warn_of_others(from: &mut Document, path: &str, listed: &[String], queued: &[&str]) {
    let others: Vec<_> = listed.iter().map(String::as_str).filter(|name| !queued.contains(name)).collect();
    if !others.is_empty() {
        from.warnings
            .push(format!("{path}: muster queues these only inside an AppWrapper: {}", others.join(", ")));
    }
}
