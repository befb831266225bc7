use super::*;

const V1BETA1: &str = "apiVersion: config.kueue.x-k8s.io/v1beta1\nkind: Configuration\n";
const V1BETA2: &str = "apiVersion: config.kueue.x-k8s.io/v1beta2\nkind: Configuration\n";

#[track_caller]
fn clean(text: &str) -> Config {
    let (config, warnings) = Config::parse(text).unwrap();
    assert_eq!(warnings, [""; 0]);
    config
}

#[test]
fn the_commented_file_and_the_empty_one_are_the_defaults() {
    assert_eq!(clean(include_str!("../../../config/default.yaml")), Config::default());
    assert_eq!(clean("# nothing\n"), Config::default());
}

#[test]
fn each_kueue_version_turns_features_on_in_its_own_way() {
    let sections =
        "fairSharing: {preemptionStrategies: [LessThanInitialShare]}\nwaitForPodsReady: {timeout: 2m}";
    let old = clean(&format!("{V1BETA1}{sections}"));
    assert_eq!((old.fair_sharing, old.wait_for_pods_ready), (None, None));

    let new = clean(&format!("{V1BETA2}{sections}"));
    assert_eq!(new.fair_sharing, Some(vec![FairStrategy::LessThanInitialShare]));
    assert_eq!(new.wait_for_pods_ready.unwrap().recovery_timeout, Some(Span::minutes(2)));

    assert_eq!(clean(V1BETA2).wait_for_pods_ready, Some(WaitForPodsReady::default()));
    let enabled = clean(&format!("{V1BETA1}waitForPodsReady: {{enable: true}}")).wait_for_pods_ready.unwrap();
    assert_eq!((enabled.timeout, enabled.recovery_timeout), (Span::minutes(5), None));
}

#[test]
fn documents_and_config_maps_are_layered() {
    let config = clean(
        "
fairSharing: {enable: true}
webhook: {port: 9000}
resources: {transformations: [{input: mig, strategy: Replace, outputs: {slices: 2}}]}
---
kind: ConfigMap
data:
  config.yaml: |
    appwrapper:
      userRBACAdmissionCheck: false
      faultTolerance: {resetPause: 5000000000, warmupGracePeriod: 1h}
",
    );
    assert!(config.fair_sharing.is_some() && config.transformations[0].replace);
    assert_eq!(config.listen.webhook.as_deref(), Some(":9000"));
    let AppWrapperConfig { user_rbac_admission_check, policy, .. } = config.appwrapper;
    assert_eq!(
        (user_rbac_admission_check, policy.retry_pause, policy.warmup_grace),
        (false, Some(Span::seconds(5)), Span::hours(1))
    );
}

#[test]
fn a_later_file_keeps_the_settings_that_it_does_not_mention() {
    let mut config =
        Config::parse("faults: {successGracePeriod: 1m, forceDeleteOnLostNodes: true}").unwrap().0;
    let earlier = config.clone();
    config.read("defaultPlacement: nodes").unwrap();
    assert_eq!(config, earlier);
}

#[test]
fn each_setting_that_is_not_honoured_is_named() {
    for (text, part) in [
        ("clientConnection: {qps: 50}", "clientConnection.qps is not honoured"),
        ("multiKueue: {gcInterval: 0s}", "multiKueue.gcInterval: 0s is not honoured"),
        ("appwrapper: {slackQueueName: slack}", "appwrapper.slackQueueName is not honoured"),
        ("webhooksEnabled: true", "webhooksEnabled is not honoured"),
        ("fault: {keepLogs: false}", "did you mean faults.keepLogs?"),
        ("faults: {keeplogs: false}", "did you mean faults.keepLogs?"),
    ] {
        let warnings = Config::parse(text).unwrap().1;
        assert!(warnings.len() == 1 && warnings[0].contains(part), "{text}: {warnings:?}");
    }
}

#[test]
fn each_wrong_value_is_named() {
    for (text, part) in [
        ("defaultPlacement: anywhere", "defaultPlacement: \"anywhere\" is not one of nodes, quota-only"),
        ("bindDeadline: 60", "bindDeadline: \"60\" is not a duration"),
        ("faults: {keepLogs: perhaps}", "faults.keepLogs"),
        ("faults: {setAside: {maxPercent: 101}}", "faults.setAside.maxPercent"),
        ("fairSharing: true", "fairSharing: expected a section"),
        ("managedJobsNamespaceSelector: {team: a}", "managedJobsNamespaceSelector: unknown field team"),
        ("appwrapper: {faultTolerance: {resetPause: 2d}}", "resetPause: 2d is above gracePeriodCeiling"),
        ("appwrapper: {faultTolerance: {resetPause: 90}}", "resetPause: \"90\" is not a duration"),
        ("resources: {transformations: [{input: a, outputs: {b: 5GB}}]}", "transformations[0].outputs.b"),
        ("kind: ClusterQueue", "kind: \"ClusterQueue\""),
        ("just some words", "expected settings"),
    ] {
        let error = Config::parse(text).unwrap_err();
        assert!(error.contains(part), "{text}: {error}");
    }
}
