use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::selector::Written;
use super::*;
use crate::api::config::{Config, DeviceClassMapping};
use crate::model::{Amount, Device, Shape};
use crate::translate::resource_quota::{Demand, ResourceQuota, pod_demands};
use crate::translate::{Environment, workload};

const DRIVER: &str = "gpu.example.com";

fn read<T: DeserializeOwned>(value: Value) -> T {
    serde_json::from_str(&value.to_string()).unwrap()
}

fn slice(generation: i64, devices: Value) -> Option<Slice> {
    let pool = json!({"name": "n", "generation": generation});
    Some(read(json!({"spec": {"driver": DRIVER, "nodeName": "n", "pool": pool, "devices": devices}})))
}

fn devices(slices: &Slices) -> Vec<Device> {
    let all = slices.on("n", &Classes::default(), &Config::default());
    all.iter().map(|it| (*it.device).clone()).collect()
}

fn environment(class: Value, request: Value) -> Environment {
    let mut spec = json!({"selectors": [{"cel": {"expression": format!("device.driver == '{DRIVER}'")}}]});
    json_patch::merge(&mut spec, &class);
    let mut environment = Environment::default();
    environment.device_classes.all.insert("gpus".into(), read(json!({"spec": spec})));
    let mut whole = json!({"name": "gpus", "exactly": {"deviceClassName": "gpus", "count": 4}});
    json_patch::merge(&mut whole, &request);
    let template = read(json!({"spec": {"spec": {"devices": {"requests": [whole]}}}}));
    environment.claim_templates.insert(("team".into(), "four".into()), template);
    environment
}

fn shape(claim: Value, environment: &Environment, config: &Config) -> Shape {
    let sets = json!([{"template": {"spec": {"containers": [{}], "resourceClaims": [claim]}}}]);
    let workload = read(json!({"metadata": {"namespace": "team"}, "spec": {"podSets": sets}}));
    (*workload::pod_sets(&workload, environment, config).unwrap()[0].shape).clone()
}

fn four() -> Value {
    json!({"name": "mine", "resourceClaimTemplateName": "four"})
}

#[test]
fn selectors_read_attributes_quantities_and_versions() {
    let mut slices = Slices::default();
    let gpu = |name: &str, memory: &str, driver: &str| {
        let attributes = json!({"model": {"string": name}, "driverVersion": {"version": driver}, "other.io/numa": {"int": 1}});
        json!({"name": name, "attributes": attributes, "capacity": {"memory": {"value": memory}}})
    };
    slices.set(&"s".into(), slice(1, json!([gpu("h100", "80Gi", "570.1.0"), gpu("a100", "40Gi", "99.0.0")])));
    let passes = |expression: &str| {
        let expression = expression.replace("OWN", &format!("['{DRIVER}']"));
        let Written(selector) = read(json!({"cel": {"expression": expression}}));
        devices(&slices).iter().map(|device| (selector.test)(device)).collect::<Result<Vec<_>, _>>()
    };
    for first_only in [
        "device.attributesOWN.model == 'h100'",
        "device.attributesOWN.model.lowerAscii().matches('^h.*')",
        "device.attributesOWN['model'] in ['h100', 'b200']",
        "device.capacityOWN.memory.compareTo(quantity('64Gi')) >= 0",
        "device.capacityOWN.memory.sub(quantity('50Gi')).add(1).isGreaterThan(quantity('0'))",
        "sign(device.capacityOWN.memory.sub(quantity('50Gi'))) == 1",
        "device.attributesOWN.?model.orValue('') == 'h100'",
        "device.capacityOWN.memory == quantity('81920Mi')",
        "device.attributesOWN.driverVersion.isGreaterThan(semver('550.0.0'))",
        "cel.bind(own, device.attributesOWN, own.driverVersion.major() > 100)",
        "device.attributes['other.io'].numa == 1 && device.attributesOWN.model.startsWith('h')",
        "'x' in device.attributes['absent.io'] || device.attributesOWN.model != 'a100'",
        "has(device.attributesOWN.model) && device.attributesOWN.model == 'h100'",
    ] {
        assert_eq!(passes(first_only), Ok(vec![true, false]), "{first_only}");
    }
    for broken in ["device.attributesOWN.colour == 'red'", "device.driver", "device.driver =="] {
        assert!(passes(broken).is_err(), "{broken}");
    }
}

#[test]
fn only_sound_devices_of_a_pools_newest_generation_count() {
    let mut slices = Slices::default();
    let names = |slices: &Slices| Vec::from_iter(devices(slices).iter().map(|it| it.name.to_string()));
    slices.set(&"old".into(), slice(1, json!([{"name": "a"}])));
    slices.set(
        &"new".into(),
        slice(2, json!([{"name": "b"}, {"name": "c", "taints": [{"effect": "NoSchedule"}]}])),
    );
    assert_eq!(names(&slices), ["b"]);
    slices.set(&"twin".into(), slice(2, json!([{"name": "b"}])));
    assert!(names(&slices).is_empty());
}

#[test]
fn devices_are_charged_by_the_mapping_then_the_extended_resource_then_the_vendor() {
    let charge = |environment: &Environment, config: &Config| {
        let shape = shape(four(), environment, config);
        assert_eq!(shape.awaits, None);
        let [(name, amount)] = Vec::from_iter(shape.charge.iter())[..] else { panic!("{shape:?}") };
        assert_eq!(amount, Amount::from_units(4));
        name.to_string()
    };
    let (mut config, mut plain) = (Config::default(), environment(json!({}), json!({})));
    assert!(shape(four(), &plain, &config).awaits.unwrap().message.contains("no quota can count"));
    plain.device_classes.set_covered(["cpu", "example.com/gpu"].into_iter());
    assert_eq!(charge(&plain, &config), "example.com/gpu");
    let extended = environment(json!({"extendedResourceName": "example.com/big"}), json!({}));
    assert_eq!(charge(&extended, &config), "example.com/big");
    let mapping = DeviceClassMapping { resource: "mapped".into(), has_sources: false };
    config.device_class_mappings.insert("gpus".into(), mapping);
    assert_eq!(charge(&extended, &config), "mapped");
}

#[test]
fn a_claim_that_cannot_be_judged_waits_and_says_why() {
    let class = json!({"extendedResourceName": "example.com/gpu"});
    for (claim, request, why) in [
        (json!({"name": "mine", "resourceClaimName": "shared"}), json!({}), "pods share"),
        (
            json!({"name": "mine", "resourceClaimTemplateName": "fuor"}),
            json!({}),
            "\"fuor\", which does not exist",
        ),
        (four(), json!({"exactly": null, "firstAvailable": [{}]}), "firstAvailable"),
        (four(), json!({"exactly": {"allocationMode": "All"}}), "allocationMode All"),
        (four(), json!({"exactly": {"adminAccess": true}}), "adminAccess"),
        (four(), json!({"exactly": {"deviceClassName": "gpsu"}}), "the valid names are gpus"),
        (four(), json!({"exactly": {"count": 4_000_000_000_u32}}), "more than the 32 devices"),
    ] {
        let awaited = shape(claim, &environment(class.clone(), request), &Config::default()).awaits.unwrap();
        assert!(awaited.message.contains(why) && awaited.message.contains("\"mine\""), "{}", awaited.message);
    }
}

#[test]
fn a_class_that_is_mapped_to_an_excluded_name_takes_room_and_no_quota() {
    let mut config = Config { excluded_resource_prefixes: vec!["unlimited/".into()], ..Config::default() };
    let mapping = DeviceClassMapping { resource: "unlimited/channels".into(), has_sources: false };
    config.device_class_mappings.insert("gpus".into(), mapping);
    let shape = shape(four(), &environment(json!({}), json!({})), &config);
    assert!(shape.awaits.is_none() && shape.charge.is_empty() && shape.devices.is_some(), "{shape:?}");
}

#[test]
fn a_resource_quota_counts_the_claims_that_are_made_for_each_pod() {
    let claim = json!({"spec": {"storageClassName": "fast", "resources": {"requests": {"storage": "4"}}}});
    let volumes = json!([{"name": "scratch", "ephemeral": {"volumeClaimTemplate": claim}}]);
    let sets = json!([{"template": {"spec": {"resourceClaims": [four()], "volumes": volumes}}}]);
    let workload = read(json!({"metadata": {"namespace": "team"}, "spec": {"podSets": sets}}));
    let pod = pod_demands(&workload, &|_, _| None, &environment(json!({}), json!({})), &Config::default());
    let gang = [Demand { pod: pod[0].clone(), promised: 2, existing: 0, kept_services: 0 }];
    for (key, needed) in [
        ("gpus.deviceclass.resource.k8s.io/devices", 8),
        ("count/resourceclaims.resource.k8s.io", 2),
        ("persistentvolumeclaims", 2),
        ("requests.storage", 8),
        ("fast.storageclass.storage.k8s.io/requests.storage", 8),
    ] {
        let is_short = |hard: u32| {
            read::<ResourceQuota>(json!({"spec": {"hard": {key: hard}}}))
                .shortage("cap", &gang, &[])
                .is_some()
        };
        assert_eq!([needed - 1, needed].map(is_short), [true, false], "{key}");
    }
}
