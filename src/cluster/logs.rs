//! What pods have logged: the tail of a failed rank, and when a gang last said anything.

use std::time::Duration;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use futures::{AsyncReadExt, StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::LogParams;
use serde_json::json;
use tokio::time::timeout;

use super::writer::Writer;
use crate::api::attempt::log_secret;
use crate::api::write::{Kind, Outcome, Target, Verb, Write};
use crate::model::{Container, Time};

/// A recovery waits no longer than this for a kubelet.
const DEADLINE: Duration = Duration::from_secs(3);
const MOST_READ: i64 = 8 << 20;
/// Ten tails stay well below a Secret's limit of 1 MiB.
const MOST_KEPT: usize = 64 << 10;
const READS_AT_ONCE: usize = 8;

async fn read(
    writer: &Writer,
    namespace: &str,
    container: &Container,
    lines: u32,
    timestamps: bool,
) -> anyhow::Result<Vec<u8>> {
    let params = LogParams {
        container: Some(container.name.to_string()),
        tail_lines: Some(lines.into()),
        limit_bytes: Some(if timestamps { 64 } else { MOST_READ }),
        timestamps,
        ..LogParams::default()
    };
    let pods = Api::<Pod>::namespaced(writer.client.clone(), namespace);
    let mut bytes = Vec::new();
    timeout(DEADLINE, async {
        anyhow::Ok(Box::pin(pods.log_stream(&container.pod, &params).await?).read_to_end(&mut bytes).await?)
    })
    .await??;
    Ok(bytes)
}

/// Puts the end of a container's log into the AppWrapper's Secret, and drops the tail of attempt `expired`.
pub async fn keep_tail(
    writer: &Writer,
    wrapper: &Target,
    container: &Container,
    lines: u32,
    attempt: u32,
    expired: u32,
) {
    let log = match read(writer, &wrapper.namespace, container, lines, false).await {
        Ok(log) => log,
        Err(error) => {
            return tracing::info!(namespace = wrapper.namespace, pod = %container.pod, %error, "no log to keep");
        }
    };
    let key = |attempt: u32| format!("attempt-{attempt}.log");
    let tail = STANDARD.encode(&log[log.len().saturating_sub(MOST_KEPT)..]);
    let name = log_secret(&wrapper.name);
    let owner = json!({
        "apiVersion": wrapper.kind.api_version, "kind": wrapper.kind.name,
        "name": wrapper.name, "uid": wrapper.uid, "controller": true,
    });
    let secret = json!({
        "apiVersion": "v1", "kind": "Secret",
        "metadata": {"name": name, "ownerReferences": [owner]},
        "data": {key(attempt): tail},
    });
    let Outcome::Taken { controller } = writer.send(&Write::create(&wrapper.namespace, secret)).await else {
        return;
    };
    if controller.as_ref() != Some(&wrapper.uid) {
        return tracing::warn!(
            namespace = wrapper.namespace,
            name,
            "the log is not kept: the Secret is someone else's"
        );
    }
    // Not every attempt leaves a tail, so several may have expired since the last one did.
    let mut data: serde_json::Map<_, _> =
        (expired.saturating_sub(100)..=expired).map(|old| (key(old), json!(null))).collect();
    data.insert(key(attempt), tail.into());
    let target = Target::named(Kind::new("v1", "Secret"), &wrapper.namespace, &name, "");
    writer.send(&Write { verb: Verb::Patch, target, body: json!({"data": data}) }).await;
}

/// The time of a line later than `since`, if any container has logged one. An error means that
/// none was found and some log could not be read.
pub async fn line_after(
    writer: &Writer,
    namespace: &str,
    containers: Vec<Container>,
    since: Time,
) -> anyhow::Result<Option<Time>> {
    let last_line = async |container: Container| {
        let bytes = read(writer, namespace, &container, 1, true).await?;
        let text = String::from_utf8_lossy(&bytes);
        anyhow::Ok(text.split_whitespace().next().map(str::parse::<Time>).transpose()?)
    };
    let mut answers = stream::iter(containers).map(last_line).buffer_unordered(READS_AT_ONCE);
    let mut silence = Ok(None);
    while let Some(answer) = answers.next().await {
        match answer {
            Ok(Some(at)) if at > since => return Ok(Some(at)),
            Ok(_) => {}
            Err(error) => silence = Err(error),
        }
    }
    silence
}
