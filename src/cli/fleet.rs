//! `muster fleet`: lets a manager into a worker cluster, and declares a worker lost.

use std::io::{self, Write};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use k8s_openapi::api::authentication::v1::{TokenRequest, TokenRequestSpec};
use k8s_openapi::api::core::v1::ServiceAccount;
use k8s_openapi::api::rbac::v1::ClusterRoleBinding;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams, PostParams};
use kube::{Api, Client, Config};
use pem::{EncodeConfig, LineEnding, Pem};
use serde_json::{Value, json};

use super::connection::{Connection, answered, stored};
use super::{terminal, typed};
use crate::api::kubeconfig::Credentials;
use crate::api::kueue::MultiKueueCluster;
use crate::api::{crds, names, time};
use crate::generator::scalars;
use crate::jobs::roles;
use crate::model::Span;
use crate::view::stamp;

const RBAC: &str = "rbac.authorization.k8s.io";

#[derive(clap::Subcommand)]
pub enum Command {
    /// In a worker: give a manager an account with the least rights, and print its kubeconfig
    Kubeconfig(Grant),
    /// In the manager: declare that nothing runs in a cluster any more, so that its jobs move
    Lost(Named),
    /// In the manager: use a lost cluster again; what it still runs is stopped first
    Found(Named),
}

#[derive(clap::Args)]
pub struct Grant {
    /// The ServiceAccount, in muster-system unless -n says otherwise
    #[arg(long, value_name = "NAME", default_value = "muster-manager", value_parser = scalars::short_name)]
    account: String,
    /// Let it create jobs only in these namespaces [default: in all]
    #[arg(long, value_name = "NAMESPACES", value_delimiter = ',', value_parser = scalars::short_name)]
    only: Vec<String>,
    /// Add the rights that Kueue needs as the manager
    #[arg(long)]
    kueue: bool,
    /// How long the token lasts; the API server may shorten it
    #[arg(long, value_name = "DURATION", default_value = "365d", value_parser = typed::span)]
    duration: Span,
    /// The address at which the manager reaches this cluster [default: the one that you use]
    #[arg(long, value_name = "URL")]
    server: Option<String>,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Args)]
pub struct Named {
    /// A MultiKueueCluster
    #[arg(value_parser = scalars::name)]
    cluster: String,
    #[command(flatten)]
    connection: Connection,
}

pub fn run(command: Command) -> Result<()> {
    match command {
        Command::Kubeconfig(args) => args.connection.run(async |client| args.grant(&client).await),
        Command::Lost(args) => args.declare(true),
        Command::Found(args) => args.declare(false),
    }
}

impl Named {
    fn declare(&self, is_lost: bool) -> Result<()> {
        let patch =
            Patch::Merge(json!({"metadata": {"annotations": {names::LOST: is_lost.then_some("true")}}}));
        let params =
            PatchParams { field_manager: Some(super::FIELD_MANAGER.into()), ..PatchParams::default() };
        self.connection.run(async |client| {
            stored(Api::<MultiKueueCluster>::all(client).patch_metadata(&self.cluster, &params, &patch)).await
        })?;
        let name = &self.cluster;
        Ok(match is_lost {
            true => {
                writeln!(io::stdout(), "Cluster {name} is declared lost, and its jobs start again elsewhere.")
            }
            false => writeln!(io::stdout(), "Cluster {name} gets jobs again, once it answers."),
        }?)
    }
}

impl Grant {
    fn namespace(&self) -> &str {
        self.connection.namespace.as_deref().unwrap_or(crds::DEFAULT_NAMESPACE)
    }

    async fn grant(&self, client: &Client) -> Result<()> {
        let config = self.connection.config().await?;
        // Nothing is made for a kubeconfig that the manager would refuse.
        Credentials::parse(self.kubeconfig(&config, "token").to_string().as_bytes())
            .map_err(anyhow::Error::msg)
            .context("a manager could not use this cluster's kubeconfig")?;
        for object in self.objects() {
            let title = crate::check::title(&object);
            apply(client, object).await.with_context(|| format!("cannot create {title}"))?;
        }
        let bindings = Api::<ClusterRoleBinding>::all(client.clone());
        for right in ["dispatch", "kueue"] {
            let (name, is_wanted) =
                (self.binding_name(right), self.only.is_empty() && self.writes().contains(&right));
            if !is_wanted && answered(bindings.get_metadata_opt(&name)).await?.is_some() {
                stored(bindings.delete(&name, &Default::default())).await?;
            }
        }
        let spec =
            TokenRequestSpec { expiration_seconds: Some(self.duration.num_seconds()), ..Default::default() };
        let request = TokenRequest { spec, ..TokenRequest::default() };
        let accounts = Api::<ServiceAccount>::namespaced(client.clone(), self.namespace());
        let reply =
            answered(accounts.create_token_request(&self.account, &PostParams::default(), &request)).await;
        let issued = json!(reply.context("cannot make a token")?.status);
        let token = issued["token"].as_str().unwrap_or_default();
        ensure!(!token.is_empty(), "the API server gave no token");
        write!(io::stdout(), "{}", crate::yaml::to_string(&self.kubeconfig(&config, token)))?;
        if let Ok(end) = serde_json::from_value(issued["expirationTimestamp"].clone()) {
            let end = stamp(time::to_model(&end));
            terminal::remark(&format!("Its token lasts until {end}. Run this again for another."));
        }
        Ok(())
    }

    fn writes(&self) -> &[&str] {
        if self.kueue { &["dispatch", "kueue"] } else { &["dispatch"] }
    }

    fn binding_name(&self, right: &str) -> String {
        format!("muster-fleet-{right}:{}:{}", self.namespace(), self.account)
    }

    fn objects(&self) -> Vec<Value> {
        let (name, namespace) = (&self.account, self.namespace());
        let binding = |right: &str, within: Option<&String>| {
            json!({
                "apiVersion": format!("{RBAC}/v1"),
                "kind": if within.is_some() { "RoleBinding" } else { "ClusterRoleBinding" },
                "metadata": {"name": self.binding_name(right), "namespace": within},
                "roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": format!("muster-fleet-{right}")},
                "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": namespace}],
            })
        };
        let mut all = vec![
            json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}}),
            json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": name, "namespace": namespace}}),
        ];
        all.extend(roles::of_manager());
        all.push(binding("watch", None));
        for right in self.writes() {
            all.extend(self.only.is_empty().then(|| binding(right, None)));
            all.extend(self.only.iter().map(|it| binding(right, Some(it))));
        }
        all
    }

    fn kubeconfig(&self, config: &Config, token: &str) -> Value {
        let own = config.cluster_url.to_string();
        let mut cluster = json!({"server": self.server.as_deref().unwrap_or(own.trim_end_matches('/'))});
        let authorities =
            config.root_cert.as_ref().map(|all| all.iter().map(|der| pem(der)).collect::<String>());
        let trust = json!({
            "certificate-authority-data": authorities.map(|text| BASE64_STANDARD.encode(text)),
            "tls-server-name": config.tls_server_name,
            "insecure-skip-tls-verify": config.accept_invalid_certs.then_some(true),
        });
        json_patch::merge(&mut cluster, &trust);
        json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "worker",
            "contexts": [{"name": "worker", "context": {"cluster": "worker", "user": self.account}}],
            "clusters": [{"name": "worker", "cluster": cluster}],
            "users": [{"name": self.account, "user": {"token": token}}],
        })
    }
}

fn pem(der: &[u8]) -> String {
    pem::encode_config(&Pem::new("CERTIFICATE", der), EncodeConfig::new().set_line_ending(LineEnding::LF))
}

async fn apply(client: &Client, object: Value) -> Result<()> {
    let object: DynamicObject = serde_json::from_value(object)?;
    let kind =
        ApiResource::from_gvk(&GroupVersionKind::try_from(object.types.as_ref().context("it has no kind")?)?);
    let api = match &object.metadata.namespace {
        Some(namespace) => Api::<DynamicObject>::namespaced_with(client.clone(), namespace, &kind),
        None => Api::all_with(client.clone(), &kind),
    };
    let (name, params) = (object.metadata.name.as_deref(), PatchParams::apply(super::FIELD_MANAGER).force());
    answered(api.patch(name.unwrap_or_default(), &params, &Patch::Apply(&object))).await.map(drop)
}
