//! Makes one sandbox the manager of others.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::identity::write_private;
use super::{Options, Sandbox, objects};
use crate::api::kueue::{GROUP, MULTIKUEUE};

const NAME: &str = "workers";

impl Sandbox {
    /// Does what docs/fleet.md tells an admin to do.
    pub(super) async fn manage(&mut self, options: &Options, muster: &Path) -> Result<()> {
        let object = |kind: &str, name: &str, spec: Value| json!({"apiVersion": objects::KUEUE, "kind": kind, "metadata": {"name": name}, "spec": spec});
        let (mut all, mut own) = (Vec::new(), read(&self.path("kubeconfig"))?);
        for (name, worker) in &self.workers {
            let mut grant = tokio::process::Command::new(muster);
            grant
                .args(["fleet", "kubeconfig", "--kubeconfig"])
                .arg(worker.path("kubeconfig"))
                .kill_on_drop(true);
            let made = grant.output().await?;
            ensure!(
                made.status.success(),
                "cannot let a manager into {name}: {}",
                String::from_utf8_lossy(&made.stderr)
            );
            all.push(json!({
                "apiVersion": "v1",
                "kind": "Secret",
                "metadata": {"name": name, "namespace": "default"},
                "stringData": {"kubeconfig": String::from_utf8(made.stdout)?},
            }));
            all.push(object(
                "MultiKueueCluster",
                name,
                json!({"clusterSource": {"kubeConfig": {"location": name}}}),
            ));

            let theirs = read(&worker.path("kubeconfig"))?;
            for (part, entry) in [
                ("cluster", &theirs["clusters"][0]["cluster"]),
                ("user", &theirs["users"][0]["user"]),
                ("context", &json!({"cluster": name, "user": name})),
            ] {
                let list = own[format!("{part}s")].as_array_mut().context("the kubeconfig has changed")?;
                list.push(json!({"name": name, part: entry}));
            }
        }
        write_private(&self.path("state/kubeconfig"), &format!("{own:#}\n"))?;
        fs::rename(self.path("state/kubeconfig"), self.path("kubeconfig"))?;

        let parameters = json!({"apiGroup": GROUP, "kind": "MultiKueueConfig", "name": NAME});
        all.push(object("MultiKueueConfig", NAME, json!({"clusters": self.worker_names()})));
        all.push(object(
            "AdmissionCheck",
            NAME,
            json!({"controllerName": MULTIKUEUE, "parameters": parameters}),
        ));
        if !options.no_queue {
            let room = options.nodes.room(options.nodes.count * self.workers.len() as u32);
            let [mut outer, inner] = objects::queues("default", &room);
            outer["spec"]["admissionChecksStrategy"] = json!({"admissionChecks": [{"name": NAME}]});
            all.extend(objects::flavor().into_iter().chain([outer, inner]));
        }
        objects::create(&self.client(), all).await
    }

    /// Each is also a context of the kubeconfig.
    pub fn worker_names(&self) -> Vec<&str> {
        self.workers.iter().map(|(name, _)| name.as_str()).collect()
    }
}

fn read(kubeconfig: &Path) -> Result<Value> {
    Ok(serde_json::from_slice(&fs::read(kubeconfig)?)?)
}
