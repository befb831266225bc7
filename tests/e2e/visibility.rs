//! The visibility API: what it says, to whom, and that it is registered only while it works.

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::cli::squeezed;
use crate::harness::*;

const ROOT: &str = "/apis/visibility.kueue.x-k8s.io";
const SERVICES: [&str; 2] = ["v1beta1.visibility.kueue.x-k8s.io", "v1beta2.visibility.kueue.x-k8s.io"];

fn of_cluster_queue(team: &Team) -> String {
    format!("{ROOT}/v1beta2/clusterqueues/{}/pendingworkloads", team.name)
}

fn of_local_queue(team: &Team) -> String {
    format!("{ROOT}/v1beta2/namespaces/{}/localqueues/default-queue/pendingworkloads", team.name)
}

fn ask(api: &Api, path: &str) -> Reply {
    api.send("GET", path, &Value::Null)
}

/// Each job, with its position in its ClusterQueue and in its LocalQueue.
#[track_caller]
fn line(api: &Api, path: &str) -> String {
    let word = |item: &Value| {
        let job = item.text("/metadata/ownerReferences/0/name");
        format!("{job}:{}:{}", item["positionInClusterQueue"], item["positionInLocalQueue"])
    };
    ask(api, path).object().items("/items").iter().map(word).collect::<Vec<_>>().join(" ")
}

fn is_registered(w: &World) -> bool {
    SERVICES.iter().any(|name| w.exists("APIService", name))
}

#[track_caller]
fn comes_up(w: &World) {
    for version in ["v1beta1", "v1beta2"] {
        until("the API is served", || ask(w, &format!("{ROOT}/{version}")).is_ok());
    }
}

#[track_caller]
fn deletes_a_namespace(w: &World) {
    let name = w.named("doomed");
    w.create(object("Namespace", &name, Value::Null));
    w.kubectl(&["delete", "namespace", &name, "--timeout=90s"]).ok();
}

/// A client of a replica's own port, with a certificate and its key, or with none.
fn directly(w: &World, replica: &Controller, credentials: Option<[String; 2]>) -> Api {
    let user = credentials.map_or(json!({}), |pair| {
        let [certificate, key] = pair.map(|pem| BASE64_STANDARD.encode(pem));
        json!({"client-certificate-data": certificate, "client-key-data": key})
    });
    let server = format!("https://127.0.0.1:{}", replica.webhook_port);
    let config = json!({
        "current-context": "it",
        "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
        "clusters": [{"name": "it", "cluster": {"server": server, "insecure-skip-tls-verify": true}}],
        "users": [{"name": "it", "user": user}],
    });
    Api::connect(w.file("direct", config.to_string()).as_ref())
}

fn api_servers_credentials(w: &World) -> [String; 2] {
    ["server.crt", "server.key"]
        .map(|name| std::fs::read_to_string(w.folder.join("state").join(name)).unwrap())
}

fn claiming_root(api: &Api) -> Api {
    api.with_header("X-Remote-User", "admin").with_header("X-Remote-Group", "system:masters")
}

#[test]
fn both_versions_give_the_order_of_admission_and_a_researcher_sees_only_their_part() {
    let w = World::new();
    w.nodes([8]);
    let (theirs, ours) = (w.team("theirs", 8), w.namespace("ours"));
    ours.create(object("LocalQueue", "default-queue", json!({"clusterQueue": theirs.name})));
    comes_up(&w);
    theirs.start(job("busy", 1, 8));
    let waits = |team: &Team, job: Value| {
        let name = job.name().to_owned();
        team.submit(job);
        assert_contains(line(&w, &of_cluster_queue(&theirs)), &[&name]);
    };
    waits(&theirs, job("huge", 1, 64));
    waits(&theirs, job("old", 1, 8));
    waits(&ours, job("mine", 1, 8));
    waits(&theirs, job("urgent", 1, 8).priority("high"));

    let all = of_cluster_queue(&theirs);
    assert_eq!(line(&w, &all), "urgent:0:0 huge:1:1 old:2:2 mine:3:0");
    assert_eq!(
        line(&w, &format!("{}?offset=1&limit=2", all.replace("v1beta2", "v1beta1"))),
        "huge:1:1 old:2:2"
    );
    assert_eq!(ask(&w, &format!("{all}?limit=many")).code, 400);
    assert_eq!(ask(&w, &of_cluster_queue(&ours)).code, 404);

    let kubeconfig = w.holder_of("muster-user", &ours.name);
    let researcher = Api::connect(kubeconfig.as_ref());
    assert_eq!(line(&researcher, &of_local_queue(&ours)), "mine:3:0");
    assert_eq!([all, of_local_queue(&theirs)].map(|path| ask(&researcher, &path).code), [403; 2]);
    let muster = |arguments: &[&str], parts: &[&str]| {
        until(&format!("{arguments:?} prints {parts:?}"), || {
            let output = w.muster(&[arguments, &["--kubeconfig", &kubeconfig]].concat());
            parts.iter().all(|part| squeezed(&format!("{}{}", output.stdout, output.stderr)).contains(part))
        })
    };
    muster(&["list"], &["mine Waiting default-queue 3 ", &format!("8 of 8 {GPU} in use")]);
    muster(&["why", "mine"], &[&format!("Position: 3 in ClusterQueue {}", theirs.name)]);
    muster(&["queues"], &[&format!("{} ClusterQueue 1 4 {GPU} 8 8", theirs.name)]);

    theirs.finish("busy");
    theirs.runs("urgent", 1);
    assert_eq!(line(&researcher, &of_local_queue(&ours)), "mine:2:0");
    let discovery = w.kubectl(&["api-resources"]);
    assert_eq!(discovery.stderr, "");
    assert_contains(w.kubectl(&["get", "clusterqueues", &theirs.name]).ok(), &["COHORT"]);
}

#[test]
fn identity_headers_count_only_from_the_api_server_whose_authority_may_change() {
    let w = World::private(&["--leader-elect"]);
    let (leader, standby) = (w.controller(), w.add_controller(&["--leader-elect"]));
    w.nodes([8]);
    let team = w.team("a", 8);
    team.start(job("busy", 1, 8));
    team.submit(job("next", 1, 8));
    comes_up(&w);
    let path = of_cluster_queue(&team);
    assert_eq!(ask(&claiming_root(&w.as_user("stranger")), &path).code, 403);

    let admin: Value = std::fs::read_to_string(w.folder.join("kubeconfig")).unwrap().parse().unwrap();
    let of_another_name = ["certificate", "key"].map(|part| {
        let data = admin.text(&format!("/users/0/user/client-{part}-data"));
        String::from_utf8(BASE64_STANDARD.decode(data).unwrap()).unwrap()
    });
    let mut params = rcgen::CertificateParams::default();
    params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    let authority = rcgen::CertifiedIssuer::self_signed(params, rcgen::KeyPair::generate().unwrap()).unwrap();
    let (mut params, key) = (rcgen::CertificateParams::default(), rcgen::KeyPair::generate().unwrap());
    params.distinguished_name.push(rcgen::DnType::CommonName, "control-plane");
    let of_another_authority = [params.signed_by(&key, &authority).unwrap().pem(), key.serialize_pem()];
    for replica in [&leader, &standby] {
        for credentials in [None, Some(of_another_name.clone()), Some(of_another_authority.clone())] {
            let forger = claiming_root(&directly(&w, replica, credentials));
            assert_eq!([&path, &format!("{ROOT}/v1beta2")].map(|path| ask(&forger, path).code), [401; 2]);
        }
        let api_server = directly(&w, replica, Some(api_servers_credentials(&w)));
        assert_eq!(ask(&api_server.with_header("X-Remote-User", "stranger"), &path).code, 403);
        assert_eq!(line(&claiming_root(&api_server), &path), "next:0:0");
    }

    let (system, name) = (w.in_namespace("kube-system"), "extension-apiserver-authentication");
    let bundle = system.get("ConfigMap", name).text("/data/requestheader-client-ca-file").to_owned();
    system.patch(
        "ConfigMap",
        name,
        json!({"data": {"requestheader-client-ca-file": bundle + &authority.pem()}}),
    );
    let renewed = claiming_root(&directly(&w, &standby, Some(of_another_authority)));
    until("the new authority is trusted", || ask(&renewed, &path).is_ok());

    assert!(leader.end(Signal::TERM).success());
    comes_up(&w);
    assert!(standby.end(Signal::TERM).success());
    assert!(!is_registered(&w), "the last replica withdraws the API");
    assert_eq!(w.forbidden_writes(""), [""; 0]);
}

#[test]
fn a_local_replica_leaves_no_api_service_however_it_ends() {
    let w = World::without_controller();
    let first = w.add_local_controller(&[]);
    assert!(ask(&w, &format!("{ROOT}/v1beta2")).is_ok());
    assert!(first.end(Signal::INT).success());
    assert!(!is_registered(&w));

    first.start();
    let second = w.add_local_controller(&[]);
    second.kill();
    let service = || ask(&w, &w.path("APIService", SERVICES[1])).text;
    until("the other takes over", || service().contains(&format!("\"port\":{}", first.webhook_port)));
    comes_up(&w);
    first.kill();
    until("it is withdrawn", || !is_registered(&w));
    deletes_a_namespace(&w);
}

#[test]
fn kueues_dead_api_service_is_named_and_replaced_and_uninstalling_removes_musters() {
    let w = World::without_controller();
    w.install();
    w.create(object(
        "APIService",
        SERVICES[1],
        json!({
            "group": "visibility.kueue.x-k8s.io", "version": "v1beta2", "insecureSkipTLSVerify": true,
            "groupPriorityMinimum": 100, "versionPriority": 100,
            "service": {"name": "kueue-visibility-server", "namespace": "kueue-system"},
        }),
    ));
    until("it is named", || w.muster(&["check"]).stdout.contains("stalls the deletion of every namespace"));
    let replica = w.add_controller(&[]);
    comes_up(&w);

    replica.kill();
    w.delete("ValidatingWebhookConfiguration", "muster");
    until("the garbage collector removes them", || !is_registered(&w));
    deletes_a_namespace(&w);
}

#[test]
fn an_api_that_the_api_server_cannot_reach_is_withdrawn() {
    let w = World::private(&[]);
    comes_up(&w);
    for kind in ["EndpointSlice", "Endpoints"] {
        w.in_namespace(MUSTER_NAMESPACE).delete(kind, "muster-webhook");
    }
    until("muster says so", || w.controller().log().contains("withdrew it"));
    assert!(!is_registered(&w));
}
