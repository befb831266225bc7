//! Another team's mutating webhook for pods.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use tokio_rustls::rustls::crypto::CryptoProvider;
use tokio_rustls::rustls::{ServerConfig, ServerConnection, StreamOwned};

use super::*;

/// Applies a JSON patch to each new pod of the team, after a delay. Returns once that is in force.
pub fn mutate_pods(w: &World, team: &Team, delay: Duration, patch: Value) {
    let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let key = identity.signing_key.serialize_der().try_into().unwrap();
    let provider = CryptoProvider::get_default().unwrap().clone();
    let tls = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![identity.cert.der().clone()], key);
    let (tls, listener) = (Arc::new(tls.unwrap()), TcpListener::bind("127.0.0.1:0").unwrap());
    let url = format!("https://{}/", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for socket in listener.incoming().flatten() {
            let (stream, patch) =
                (StreamOwned::new(ServerConnection::new(tls.clone()).unwrap(), socket), patch.clone());
            std::thread::spawn(move || answer(stream, delay, &patch));
        }
    });
    let webhook = json!({
        "name": "pods.example.com",
        "clientConfig": {"url": url, "caBundle": BASE64_STANDARD.encode(identity.cert.pem())},
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": team.name}},
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]}],
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "timeoutSeconds": 30,
    });
    w.create(
        object("MutatingWebhookConfiguration", &team.name, Value::Null).with(json!({"webhooks": [webhook]})),
    );
    let (path, probe) =
        (team.path("Pod", "") + "?dryRun=All", pod("probe", 0).with(json!({"apiVersion": "v1"})));
    until("the webhook is called", || team.send("POST", &path, &probe).warnings.concat().contains("mutated"));
}

fn answer(stream: StreamOwned<ServerConnection, TcpStream>, delay: Duration, patch: &Value) -> Option<()> {
    let mut stream = BufReader::new(stream);
    let head = stream.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let length = head.filter_map(|line| line.strip_prefix("Content-Length: ")?.parse().ok()).last()?;
    let review: Value = serde_json::from_reader(stream.by_ref().take(length)).ok()?;
    std::thread::sleep(delay);
    let response = json!({
        "uid": review["request"]["uid"],
        "allowed": true,
        "warnings": ["mutated"],
        "patchType": "JSONPatch",
        "patch": BASE64_STANDARD.encode(patch.to_string()),
    });
    let body = review.with(json!({"request": null, "response": response})).to_string();
    let head = "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Type: application/json";
    write!(stream.get_mut(), "{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).ok()?;
    stream.get_mut().flush().ok()
}
