//! A pool whose GPUs are devices of dynamic resource allocation. No driver runs: kube-scheduler allocates
//! from slices that are written once.

use serde_json::{Value, json};

use super::objects::{self, GPU, Nodes};
use crate::translate::devices::API_VERSION;

const DRIVER: &str = "gpu.nvidia.com";
const LABEL: &str = "sandbox.muster.dev/pool";
const POOL: &str = "dra";
/// Nodes take these in turn.
const MODELS: [(&str, &str); 2] = [("NVIDIA H100 80GB HBM3", "80Gi"), ("NVIDIA A100-SXM4-40GB", "40Gi")];
/// What a ResourceSlice can hold.
const MOST_DEVICES: u32 = 128;

/// `count` nodes like the others, their devices, and the queue that leads to them.
pub fn pool(like: Nodes, count: u32) -> Vec<Value> {
    let selectors = json!([{"cel": {"expression": format!("device.driver == '{DRIVER}'")}}]);
    let class = json!({
        "apiVersion": API_VERSION, "kind": "DeviceClass", "metadata": {"name": DRIVER}, "spec": {"selectors": selectors},
    });
    let taint = json!({"key": LABEL, "value": POOL, "effect": "NoSchedule"});
    let room: Value = like.room(1).into_iter().filter(|(resource, _)| *resource != GPU).collect();
    let nodes = (1..=count).zip(MODELS.iter().cycle()).flat_map(|(number, (model, memory))| {
        let name = format!("{POOL}-{number}");
        let device = |index: u32| {
            json!({
                "name": format!("gpu-{index}"),
                "attributes": {
                    "productName": {"string": model},
                    "resource.kubernetes.io/pcieRoot": {"string": format!("pci0000:{:02x}", index / 4)},
                },
                "capacity": {"memory": {"value": memory}},
            })
        };
        let devices: Value = (0..like.gpus_per_node.min(MOST_DEVICES)).map(device).collect();
        let pool = json!({"name": name, "generation": 1, "resourceSliceCount": 1});
        [
            json!({
                "apiVersion": "v1",
                "kind": "Node",
                "metadata": {"name": name, "labels": {crate::model::HOSTNAME: name, LABEL: POOL}},
                "spec": {"taints": [taint]},
                "status": {"capacity": room, "allocatable": room},
            }),
            json!({
                "apiVersion": API_VERSION,
                "kind": "ResourceSlice",
                "metadata": {"name": name},
                "spec": {"driver": DRIVER, "nodeName": name, "pool": pool, "devices": devices},
            }),
        ]
    });
    nodes.chain([class]).chain(objects::tainted_pool(LABEL, POOL, &like.room(count))).collect()
}
