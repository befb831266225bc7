//! One seed's nodes, foreign pods, devices, volumes and gang. All its names and label keys are its own.

use std::fmt;

use fastrand::Rng;

use crate::harness::*;

pub const TEAM: &str = "team";
/// Some foreign pods are here.
pub const OTHER: &str = "other";
pub const DEVICE_CLASS: &str = "gpus";
pub const DRIVER: &str = "gpu.example.com";
const HOST: &str = "kubernetes.io/hostname";
const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
const ZONES: [&str; 3] = ["a", "b", "c"];

pub struct Case {
    pub seed: u64,
    pub name: String,
    pub pods: u32,
    random: Rng,
    /// With their zones.
    nodes: Vec<(String, Option<&'static str>)>,
    objects: Vec<Value>,
    template: Value,
}

fn zone_key(case: &str) -> String {
    format!("{case}.example.com/zone")
}

fn disk_driver(case: &str) -> String {
    format!("{case}.disks.example.com")
}

fn within(key: &str, values: &[&str]) -> Value {
    json!({"nodeSelectorTerms": [{"matchExpressions": [{"key": key, "operator": "In", "values": values}]}]})
}

fn in_team(object: Value) -> Value {
    object.with(json!({"metadata": {"namespace": TEAM}}))
}

fn push(list: &mut Value, item: Value) {
    *list = list.items("").iter().cloned().chain([item]).collect();
}

/// A volume of a case's driver, for the nodes with one value of a label.
fn volume(name: &str, case: &str, modes: &Value, (key, value): (&str, &str)) -> Value {
    let spec = json!({
        "capacity": {"storage": "1Gi"}, "accessModes": modes, "storageClassName": case,
        "csi": {"driver": disk_driver(case), "volumeHandle": name}, "nodeAffinity": {"required": within(key, &[value])},
    });
    object("PersistentVolume", name, spec)
}

/// What a provisioner makes for a claim, in the zone of the node that kube-scheduler has chosen.
pub fn provisioned(claim: &Value, node: &Value) -> Value {
    let case = claim.text("/spec/storageClassName");
    let zone = (&*zone_key(case), node["metadata"]["labels"][zone_key(case)].text(""));
    let owner = json!({"namespace": TEAM, "name": claim.name(), "uid": claim.uid()});
    volume(claim.uid(), case, &claim["spec"]["accessModes"], zone).with(json!({"spec": {"claimRef": owner}}))
}

impl Case {
    pub fn new(seed: u64) -> Self {
        let (name, mut random) = (format!("c{seed}"), Rng::with_seed(seed));
        let pods = if random.bool() { 1 } else { random.u32(2..=4) };
        let mut case =
            Self { seed, name, pods, random, nodes: Vec::new(), objects: Vec::new(), template: Value::Null };
        let (has_devices, has_volumes) = (case.one_in(3), case.one_in(3));
        (0..case.random.usize(3..=6)).for_each(|at| case.add_node(at, has_devices, has_volumes));
        (0..case.random.usize(..5)).for_each(|at| case.add_stranger(at, has_devices));
        let gpus = if has_devices { 0 } else { case.pick(&[1, 1, 2, 4, 8]) };
        case.template = case.any_pod("gang", gpus);
        case.constrain();
        if has_devices {
            case.claim_devices();
        }
        if has_volumes {
            case.mount_volumes();
        }
        case
    }

    fn one_in(&mut self, odds: u8) -> bool {
        self.random.u8(..odds) == 0
    }

    fn pick<T: Clone>(&mut self, options: &[T]) -> T {
        options[self.random.usize(..options.len())].clone()
    }

    fn named(&self, suffix: impl fmt::Display) -> String {
        format!("{}-{suffix}", self.name)
    }

    fn rack_key(&self) -> String {
        format!("{}.example.com/rack", self.name)
    }

    fn any_key(&mut self) -> String {
        self.pick(&[HOST.into(), zone_key(&self.name), zone_key(&self.name), self.rack_key()])
    }

    fn any_app(&mut self) -> String {
        self.pick(&["red", "red", "red", "blue"].map(|colour| self.named(colour)))
    }

    fn any_node(&mut self) -> (String, Option<&'static str>) {
        self.pick(&self.nodes.clone())
    }

    fn add_node(&mut self, at: usize, has_devices: bool, has_volumes: bool) {
        let name = self.named(at);
        // A CSI driver labels every node that it runs on.
        let zone = (has_volumes || !self.one_in(8)).then(|| self.pick(&ZONES));
        let gpus = self.pick(&[4, 8, 8]);
        let room = json!({"cpu": "64", "memory": "512Gi", "pods": self.pick(&[3, 110, 110]), GPU: if has_devices { 0 } else { gpus }});
        let labels = json!({HOST: name, "case": self.name})
            .with(json!({zone_key(&self.name): zone, self.rack_key(): self.pick(&["1", "2"])}));
        let taints = self.one_in(6).then(|| json!([{"key": "special", "effect": "NoSchedule"}]));
        let status = json!({"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]});
        let node = object("Node", &name, json!({"taints": taints, "unschedulable": self.one_in(12)}));
        self.objects.push(node.with(json!({"metadata": {"labels": labels}, "status": status})));
        if has_devices {
            let (usual, is_mixed) = (self.pick(&["h100", "a100"]), self.one_in(3));
            let device = |at: u32| {
                let model = if is_mixed && at % 4 == 3 { "mig" } else { usual };
                let attributes = json!({"model": {"string": model}, "root": {"int": at / 4}});
                let memory = json!({"memory": {"value": if model == "h100" { "80Gi" } else { "40Gi" }}});
                json!({"name": format!("gpu-{at}"), "attributes": attributes, "capacity": memory})
            };
            let pool = json!({"name": name, "generation": 1, "resourceSliceCount": 1});
            let spec = json!({"driver": DRIVER, "nodeName": name, "pool": pool, "devices": (0..gpus).map(device).collect::<Value>()});
            self.objects.push(object("ResourceSlice", &name, spec));
            let taken = Vec::from_iter((0..gpus).filter(|_| self.one_in(5)));
            self.objects.extend((!taken.is_empty()).then(|| foreign_claim(&name, &taken)));
        }
        if has_volumes {
            let limit =
                self.pick(&[None, Some(1), Some(2), Some(3), Some(4)]).map(|count| json!({"count": count}));
            let driver = json!({"name": disk_driver(&self.name), "nodeID": name, "topologyKeys": [zone_key(&self.name)], "allocatable": limit});
            self.objects.push(object("CSINode", &name, json!({"drivers": [driver]})));
        }
        self.nodes.push((name, zone));
    }

    /// With a label, and perhaps a host port and anti-affinity.
    fn any_pod(&mut self, name: impl fmt::Display, gpus: u32) -> Value {
        let ports = self.one_in(8).then(|| json!([{"containerPort": 80, "hostPort": 80}]));
        let apart = self.one_in(6).then(|| json!({"podAntiAffinity": {REQUIRED: [self.any_term()]}}));
        (pod(&self.named(name), gpus).label("app", &self.any_app()))
            .containers(json!({"name": "pytorch", "ports": ports}))
            .pod_specs(json!({"affinity": apart, "terminationGracePeriodSeconds": 0}))
    }

    fn any_term(&mut self) -> Value {
        let term =
            json!({"topologyKey": self.any_key(), "labelSelector": {"matchLabels": {"app": self.any_app()}}});
        match self.random.u8(..6) {
            0 => term.with(json!({"namespaceSelector": {}})),
            1 => term.with(json!({"namespaces": [self.pick(&[TEAM, OTHER])]})),
            _ => term,
        }
    }

    fn add_stranger(&mut self, at: usize, has_devices: bool) {
        let gpus = if has_devices { 0 } else { self.pick(&[0, 1, 2, 4]) };
        let class = self.one_in(5).then_some("spare");
        let spec = json!({"nodeName": self.any_node().0, "priorityClassName": class});
        let namespace = json!({"metadata": {"namespace": self.pick(&[TEAM, TEAM, OTHER])}});
        let pod = self.any_pod(format!("stranger-{at}"), gpus);
        self.objects.push(pod.pod_specs(spec).with(namespace));
    }

    fn constrain(&mut self) {
        let mut spec = json!({"nodeSelector": {"case": self.name}});
        if self.one_in(3) {
            spec["tolerations"] = json!([{"key": "special", "operator": "Exists"}]);
        }
        if self.one_in(5) {
            let zones = [self.pick(&ZONES), self.pick(&ZONES)];
            spec["affinity"]["nodeAffinity"] = json!({REQUIRED: within(&zone_key(&self.name), &zones)});
        }
        for _ in 0..self.pick(&[0, 0, 0, 0, 0, 0, 1, 1, 2]) {
            push(&mut spec["affinity"]["podAffinity"][REQUIRED], self.any_term());
        }
        let mut keys = Vec::from_iter((0..self.pick(&[0, 0, 0, 1, 1, 2])).map(|_| self.any_key()));
        keys.dedup();
        for key in keys {
            let app = if self.one_in(4) {
                self.any_app()
            } else {
                self.template.text("/metadata/labels/app").into()
            };
            let spread = json!({
                "topologyKey": key, "whenUnsatisfiable": "DoNotSchedule", "labelSelector": {"matchLabels": {"app": app}},
                "maxSkew": self.pick(&[1, 1, 2]), "minDomains": self.one_in(5).then(|| self.random.u32(2..=3)),
                "nodeAffinityPolicy": self.pick(&["Honor", "Honor", "Ignore"]), "nodeTaintsPolicy": self.pick(&["Honor", "Ignore"]),
            });
            push(&mut spec["topologySpreadConstraints"], spread);
        }
        self.template = self.template.take().pod_specs(spec);
    }

    fn claim_devices(&mut self) {
        let tests = [
            "true".to_owned(),
            format!("device.attributes['{DRIVER}'].model != 'mig'"),
            format!("device.attributes['{DRIVER}'].model in ['a100', 'mig']"),
            format!("device.capacity['{DRIVER}'].memory.compareTo(quantity('64Gi')) > 0"),
        ];
        let mut devices = json!({});
        for at in 0..self.pick(&[1, 1, 2]) {
            let selectors = json!([{"cel": {"expression": self.pick(&tests)}}]);
            let exactly = json!({"deviceClassName": DEVICE_CLASS, "count": self.pick(&[1, 2, 2, 4]), "selectors": selectors});
            push(&mut devices["requests"], json!({"name": format!("r{at}"), "exactly": exactly}));
        }
        if self.one_in(3) {
            devices["constraints"] =
                json!([{"matchAttribute": format!("{DRIVER}/{}", self.pick(&["root", "model"]))}]);
        }
        self.objects.push(in_team(object(
            "ResourceClaimTemplate",
            &self.name,
            json!({"spec": {"devices": devices}}),
        )));
        self.template["spec"]["resourceClaims"] =
            json!([{"name": "gpus", "resourceClaimTemplateName": self.name}]);
    }

    fn mount_volumes(&mut self) {
        let (case, is_static) = (self.name.clone(), self.one_in(4));
        let zones = json!([{"matchLabelExpressions": [{"key": zone_key(&case), "values": &ZONES[..self.random.usize(1..3)]}]}]);
        let zones = (!is_static && self.one_in(2)).then_some(zones);
        self.objects.push(object("CSIDriver", &disk_driver(&case), json!({})));
        self.objects.push(object("StorageClass", &case, Value::Null).with(json!({
            "provisioner": if is_static { "kubernetes.io/no-provisioner".into() } else { disk_driver(&case) },
            "volumeBindingMode": "WaitForFirstConsumer",
            "allowedTopologies": zones,
        })));
        let claim = |mode: &str| json!({"storageClassName": case, "accessModes": [mode], "resources": {"requests": {"storage": "1Gi"}}});
        for at in 0..if is_static { self.random.u32(1..9) } else { 0 } {
            let node = self.any_node().0;
            self.objects.push(volume(
                &self.named(format!("disk-{at}")),
                &case,
                &json!(["ReadWriteOnce"]),
                (HOST, &node),
            ));
        }
        let has_own = is_static || self.random.bool();
        if has_own {
            let own = json!({"name": "own", "ephemeral": {"volumeClaimTemplate": {"spec": claim("ReadWriteOnce")}}});
            push(&mut self.template["spec"]["volumes"], own);
        }
        if has_own && self.random.bool() {
            return;
        }
        let mode = self.pick(&["ReadWriteMany", "ReadWriteMany", "ReadWriteOnce", "ReadWriteOncePod"]);
        let (mut shared, mount) =
            (claim(mode), json!({"name": "data", "persistentVolumeClaim": {"claimName": case}}));
        if is_static || self.random.bool() {
            let (node, zone) = self.any_node();
            let owner = json!({"spec": {"claimRef": {"namespace": TEAM, "name": case}}});
            self.objects
                .push(volume(&case, &case, &json!([mode]), (&zone_key(&case), zone.unwrap())).with(owner));
            shared["volumeName"] = case.as_str().into();
            if self.one_in(3) {
                self.objects.push(in_team(
                    pod(&self.named("reader"), 0).pod_specs(json!({"nodeName": node, "volumes": [mount]})),
                ));
            }
        }
        self.objects.push(in_team(object("PersistentVolumeClaim", &case, shared)));
        push(&mut self.template["spec"]["volumes"], mount);
    }

    pub fn create(&self, api: &Api) {
        for object in &self.objects {
            api.create(object.clone());
            if object["kind"] == "ResourceClaim" {
                let status = json!({"status": object["status"]});
                api.in_namespace(TEAM).patch("ResourceClaim", &format!("{}/status", object.name()), status);
            }
        }
    }

    pub fn job(&self) -> Value {
        let template = json!({"metadata": {"labels": self.template["metadata"]["labels"]}, "spec": self.template["spec"]});
        pytorch(&self.name, self.pods, 0).templates(template).queued()
    }

    /// One of the gang's pods, in no queue.
    pub fn pod(&self, pinned_to: Option<&str>) -> Value {
        let Some(node) = pinned_to else {
            return self.template.clone().with(json!({"metadata": {"name": self.name}}));
        };
        let mut pod = self.template.clone();
        let term = &mut pod["spec"]["affinity"]["nodeAffinity"][REQUIRED];
        let pin = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]});
        *term = json!({"nodeSelectorTerms": [pin]});
        pod
    }

    pub fn has_min_domains(&self) -> bool {
        self.template.items("/spec/topologySpreadConstraints").iter().any(|it| it.number("/minDomains") > 1)
    }
}

/// A claim that holds these devices of a node for something other than a pod.
fn foreign_claim(node: &str, taken: &[u32]) -> Value {
    let request = json!({"name": "gpus", "exactly": {"deviceClassName": DEVICE_CLASS, "count": taken.len()}});
    let result =
        |at| json!({"request": "gpus", "driver": DRIVER, "pool": node, "device": format!("gpu-{at}")});
    let status = json!({
        "allocation": {"devices": {"results": taken.iter().map(result).collect::<Value>()}},
        "reservedFor": [{"apiGroup": "example.com", "resource": "machines", "name": node, "uid": node}],
    });
    in_team(
        object("ResourceClaim", node, json!({"devices": {"requests": [request]}}))
            .with(json!({"status": status})),
    )
}

impl fmt::Display for Case {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        writeln!(out, "--- seed {}: {} of {}", self.seed, self.pods, self.template)?;
        self.objects.iter().try_for_each(|object| writeln!(out, "    {object}"))
    }
}
