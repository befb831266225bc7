//! The Dockerfile's image, built by buildah, and the shipped Deployment running it.
//!
//! No registry is needed. This machine's /usr stands in for the Rust image, and a script that copies the tests'
//! binary for cargo.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;

use super::node::{self, GATEWAY, Node};
use crate::harness::*;
use crate::monitoring::scraper::Scraper;
use crate::training::succeeds;

const API_SERVER: &str = "kubernetes.default.svc";

#[test]
#[ignore = "needs root, Debian, buildah, binutils and cgroup v1; installs PyTorch, a kubelet and containerd"]
fn the_shipped_deployment_runs_the_image_and_a_job() {
    super::isolated(deploy);
}

fn deploy(folder: &Path) {
    let w = World::custom(|sandbox| _ = sandbox.arg("--no-kubelet"));
    let _node = Node::start(&w, folder, 2);
    let deployment = w.kustomize("base").into_iter().find(|it| it["kind"] == "Deployment").unwrap();
    node::import(&build(&folder.join("buildah"), deployment.text("/spec/template/spec/containers/0/image")));
    w.install();
    let system = w.in_namespace(MUSTER_NAMESPACE);

    // No kube-proxy runs, so the test joins the pods to the API server, and that to the webhooks' Service.
    let proxy = Runtime::new().unwrap();
    let server = w.kubectl(&["config", "view", "-o=jsonpath={.clusters[0].cluster.server}"]).ok();
    forward(&proxy, &format!("{GATEWAY}:443"), server.replace("https://", ""));
    system.create(with_account(&w, deployment));
    let pods = within(300, "both replicas are ready", || {
        Some(system.list("Pod")).filter(|pods| pods.len() == 2 && pods.iter().all(|pod| pod.holds("Ready")))
    });
    let address = |pod: &Value, port: u16| format!("{}:{port}", pod.text("/status/podIP"));
    let service = system.get("Service", "muster-webhook");
    let webhooks = format!("{}:{}", service.text("/spec/clusterIP"), service.number("/spec/ports/0/port"));
    forward(&proxy, &webhooks, address(&pods[0], 9443));
    w.webhooks_answer();

    let team = w.team("a", 2);
    let container = json!({"image": node::IMAGE, "command": ["sh", "-c", "echo rank $RANK of $WORLD_SIZE"]});
    team.create(job("job", 1, 2).containers(container));
    succeeds(&team, "job");
    assert_eq!(team.logs("job-master-0"), "rank 0 of 1\n");

    let scraper = Scraper::new(&w);
    let metrics = pods.iter().map(|pod| scraper.scrape(&address(pod, 8443), &scraper.token).ok());
    assert_eq!(metrics.filter(|text| text.contains("\nmuster_leader 1")).count(), 1);
    assert!(system.list("Pod").iter().all(|pod| pod["status"]["containerStatuses"][0]["restartCount"] == 0));
}

/// Returns an archive that containerd imports.
fn build(folder: &Path, name: &str) -> PathBuf {
    let base = folder.join("base");
    fs::create_dir_all(base.join("tools")).unwrap();
    for name in ["bin", "lib", "lib64"] {
        symlink(format!("usr/{name}"), base.join(name)).unwrap();
    }
    fs::write(base.join("tools/cargo"), "#!/bin/sh\ninstall -D /built/muster target/release/muster\n")
        .unwrap();
    fs::set_permissions(base.join("tools/cargo"), fs::Permissions::from_mode(0o755)).unwrap();
    fs::write(base.join("Dockerfile"), "FROM scratch\nCOPY . /\nENV PATH=/tools:/usr/bin\n").unwrap();

    let buildah = |action: &str, arguments: &[&str]| {
        let mut command = command("buildah");
        command.current_dir(folder).env("TMPDIR", folder).args(["--storage-driver=vfs", action]);
        run(command.args(arguments), "").ok();
    };
    buildah("build", &["--tag=localhost/tools", "base"]);
    let binary = format!("--volume={MUSTER}:/built/muster:ro");
    let stand_ins = ["--from=localhost/tools", "--volume=/usr:/usr:ro", &binary];
    let flags = ["--isolation=chroot", "--pull-never", "--tag=localhost/muster", env!("CARGO_MANIFEST_DIR")];
    buildah("build", &[&stand_ins[..], &flags].concat());
    buildah("push", &["localhost/muster", &format!("docker-archive:image.tar:{name}")]);
    folder.join("image.tar")
}

/// Adds what the sandbox leaves out: the service account's files, and a way to the API server.
fn with_account(w: &World, mut deployment: Value) -> Value {
    let ca = fs::read_to_string(w.folder.join("state/ca.crt")).unwrap();
    let files = json!({"data": {"ca.crt": ca, "namespace": MUSTER_NAMESPACE}});
    w.in_namespace(MUSTER_NAMESPACE).create(object("ConfigMap", "account", Value::Null).with(files));
    let sources = json!([{"serviceAccountToken": {"path": "token"}}, {"configMap": {"name": "account"}}]);
    let pod = &mut deployment["spec"]["template"]["spec"];
    pod["hostAliases"] = json!([{"ip": GATEWAY, "hostnames": [API_SERVER]}]);
    pod["volumes"]
        .as_array_mut()
        .unwrap()
        .push(json!({"name": "account", "projected": {"sources": sources}}));
    let container = &mut pod["containers"][0];
    container["env"] = json!([{"name": "KUBERNETES_SERVICE_HOST", "value": API_SERVER}]);
    let mount = json!({"name": "account", "mountPath": "/var/run/secrets/kubernetes.io/serviceaccount"});
    container["volumeMounts"].as_array_mut().unwrap().push(mount);
    deployment
}

fn forward(runtime: &Runtime, from: &str, to: String) {
    let listener = runtime.block_on(TcpListener::bind(from)).unwrap();
    runtime.spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            let to = to.clone();
            tokio::spawn(async move {
                tokio::io::copy_bidirectional(&mut client, &mut TcpStream::connect(to).await?).await
            });
        }
    });
}
