//! A real node for a sandbox: containerd, a kubelet and CoreDNS. It runs only under isolate.sh.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use sha2::{Digest, Sha256};

use crate::harness::*;

/// BusyBox and this machine's C library. A job mounts whatever else it needs.
pub const IMAGE: &str = "localhost/base:1";
const SUBNET: &str = "10.88.0.0/24";
/// The node's address on the pods' bridge, where CoreDNS listens.
pub const GATEWAY: &str = "10.88.0.1";
const SOCKET: &str = "/run/containerd/containerd.sock";

/// Has the control plane's programs too, since nothing can be fetched under isolate.sh.
pub fn kubernetes() -> PathBuf {
    tools::conda("kubelet", &["kubernetes=1.34.3", "etcd", "coredns"])
}

pub fn runtime() -> PathBuf {
    tools::debian("containerd", &["containerd", "runc", "containernetworking-plugins", "busybox-static"])
}

pub struct Node {
    _daemons: Vec<Background>,
}

impl Node {
    /// Joins `w` as a node with this many GPUs, which nothing backs.
    pub fn start(w: &World, folder: &Path, gpus: u32) -> Self {
        for words in
            ["link add cni0 type bridge", &format!("addr add {GATEWAY}/24 dev cni0"), "link set cni0 up"]
        {
            run(command("busybox").arg("ip").args(words.split(' ')), "").ok();
        }
        let start =
            |name: &str, program| Background::start(program, &w.folder.join(format!("logs/{name}.log")));
        let mut daemons = vec![start("containerd", containerd(folder))];
        import(&image(folder));

        // The sandbox's certificate is for loopback, so that is where the API server must ask for logs.
        let addresses = json!({"status": {"addresses": [{"type": "InternalIP", "address": "127.0.0.1"}]}});
        w.create(
            object("Node", "node", json!({})).label("world", &w.name).label("pool", &w.name).with(addresses),
        );
        daemons.extend([
            start("kubelet", kubelet(w)),
            start("endpoints", endpoints(w)),
            start("dns", dns(w)),
        ]);
        until("the node is ready", || w.get("Node", "node").holds("Ready"));
        w.patch(
            "Node",
            "node/status",
            json!({"status": {"capacity": {GPU: gpus}, "allocatable": {GPU: gpus}}}),
        );
        Self { _daemons: daemons }
    }
}

pub fn import(archive: &Path) {
    until("containerd has the image", || {
        run(command("ctr").args(["--namespace=k8s.io", "images", "import"]).arg(archive), "").code == Some(0)
    });
}

fn containerd(folder: &Path) -> Command {
    let addresses = json!({"type": "host-local", "ranges": [[{"subnet": SUBNET}]]});
    let bridge = json!({"type": "bridge", "bridge": "cni0", "isGateway": true, "ipam": addresses});
    let network = json!({"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]});
    let networks = folder.join("cni");
    fs::create_dir(&networks).unwrap();
    fs::write(networks.join("pods.conflist"), network.to_string()).unwrap();
    let (root, plugins) = (folder.join("containerd"), runtime().join("usr/lib/cni"));
    let config = format!(
        r#"version = 2
        root = {root:?}
        disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{IMAGE}"
        restrict_oom_score_adj = true
        disable_apparmor = true
        cni = {{ bin_dir = {plugins:?}, conf_dir = {networks:?} }}"#
    );
    fs::write(folder.join("containerd.toml"), config).unwrap();
    let mut containerd = command("containerd");
    containerd.arg("--config").arg(folder.join("containerd.toml")).args(["--address", SOCKET]);
    containerd
}

/// Writes [`IMAGE`] as an archive that containerd imports.
fn image(folder: &Path) -> PathBuf {
    let root = folder.join("image");
    for name in ["bin", "etc", "lib", "lib64", "tmp"] {
        fs::create_dir_all(root.join(name)).unwrap();
    }
    fs::copy(runtime().join("bin/busybox"), root.join("bin/busybox")).unwrap();
    for applet in ["sh", "sleep", "nslookup", "grep"] {
        std::os::unix::fs::symlink("busybox", root.join("bin").join(applet)).unwrap();
    }
    fs::write(root.join("etc/passwd"), "root:x:0:0::/tmp:/bin/sh\n").unwrap();
    fs::copy("/lib64/ld-linux-x86-64.so.2", root.join("lib64/ld-linux-x86-64.so.2")).unwrap();
    for library in ["c.so.6", "m.so.6", "dl.so.2", "pthread.so.0", "rt.so.1", "util.so.1", "resolv.so.2"] {
        fs::copy(format!("/lib/x86_64-linux-gnu/lib{library}"), root.join(format!("lib/lib{library}")))
            .unwrap();
    }
    run(command("tar").current_dir(&root).args(["-cf", "../layer.tar", "."]), "").ok();

    let digest = Sha256::digest(fs::read(folder.join("layer.tar")).unwrap());
    let digest: String = digest.iter().map(|byte| format!("{byte:02x}")).collect();
    let config = json!({
        "os": "linux",
        "architecture": "amd64",
        "config": {"Cmd": ["sleep", "1d"], "Env": [format!("PATH={}:/bin", tools::pytorch().display())]},
        "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{digest}")]},
    });
    let manifest = json!([{"Config": "config.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"]}]);
    fs::write(folder.join("config.json"), config.to_string()).unwrap();
    fs::write(folder.join("manifest.json"), manifest.to_string()).unwrap();
    let files = ["image.tar", "manifest.json", "config.json", "layer.tar"];
    run(command("tar").current_dir(folder).arg("-cf").args(files), "").ok();
    folder.join("image.tar")
}

fn kubelet(w: &World) -> Command {
    let state = w.folder.join("state");
    let config = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": format!("unix://{SOCKET}"),
        "address": "127.0.0.1",
        "tlsCertFile": state.join("server.crt"),
        "tlsPrivateKeyFile": state.join("server.key"),
        "authentication": {"x509": {"clientCAFile": state.join("ca.crt")}},
        "clusterDNS": [GATEWAY],
        "clusterDomain": "cluster.local",
        "resolvConf": "",
        // It is a guest: it tunes nothing, reserves nothing, and leaves the machine's disk alone.
        "protectKernelDefaults": true,
        "makeIPTablesUtilChains": false,
        "cgroupsPerQOS": false,
        "enforceNodeAllocatable": [],
        "failSwapOn": false,
        "oomScoreAdj": 0,
        "maxOpenFiles": 1024,
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"memory.available": "100Mi"},
        "volumePluginDir": "/var/lib/kubelet/volume-plugins",
    });
    let mut kubelet = command(kubernetes().join("kubelet"));
    kubelet.args(["--config", &w.file("kubelet.json", config.to_string())]);
    // This provider's kubelet leaves the node's addresses as they are.
    kubelet.args(["--cloud-provider=external", "--kubeconfig"]).arg(w.folder.join("kubeconfig"));
    kubelet
}

/// The sandbox's controller manager keeps no EndpointSlices, and CoreDNS reads them.
fn endpoints(w: &World) -> Command {
    let mut manager = command(kubernetes().join("kube-controller-manager"));
    manager.args(["--controllers=endpointslice", "--leader-elect=false", "--secure-port=0", "--kubeconfig"]);
    manager.arg(w.folder.join("kubeconfig"));
    manager
}

fn dns(w: &World) -> Command {
    let kubeconfig = w.folder.join("kubeconfig");
    let zones = format!(
        "kubernetes cluster.local in-addr.arpa {{\n kubeconfig {kubeconfig:?} muster-sandbox\n ttl 1\n}}"
    );
    let mut dns = command(kubernetes().join("coredns"));
    dns.args(["-conf", &w.file("Corefile", format!(".:53 {{\n bind {GATEWAY}\n {zones}\n}}\n"))]);
    dns
}
