//! SQLite for several replicas: one server has the file on its volume, and the replicas call it.
//!
//! The server makes a certificate and a token when it starts, and publishes them with its address in a
//! Secret. Whoever may read that Secret may call it, and nobody else.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{Next, from_fn};
use axum::response::IntoResponse;
use axum::routing::post;
use axum::{Json, Router};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{ObjectMeta, Patch, PatchParams};
use kube::{Api, Client};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio_rustls::rustls::pki_types::CertificateDer;
use tokio_rustls::rustls::pki_types::pem::PemObject;

use super::{Call, Database};
use crate::cluster::client::{connect, crypto};
use crate::cluster::install::MANAGER;

const SECRET: &str = "muster-history-access";
const PATH: &str = "/v1/call";
const LARGEST_CALL: usize = 128 << 20;
const CHECK_EVERY: Duration = Duration::from_secs(20);

pub struct Remote {
    secrets: Api<Secret>,
    /// Absent during a call and after one that failed, since the server may have started again.
    server: Mutex<Option<Client>>,
}

impl Remote {
    pub(super) fn new(client: &Client, namespace: &str) -> Self {
        Self { secrets: Api::namespaced(client.clone(), namespace), server: Mutex::default() }
    }

    fn server(&self) -> MutexGuard<'_, Option<Client>> {
        self.server.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) async fn call(&self, call: &Call) -> Result<Value> {
        let known = self.server().take();
        let server = match known {
            Some(server) => server,
            None => self.find().await?,
        };
        let request = http::Request::post(PATH).header(header::CONTENT_TYPE, "application/json");
        let answer =
            server.request(request.body(serde_json::to_vec(call)?)?).await.map_err(|error| match error {
                kube::Error::Api(status) => anyhow!("the pod muster-history-0 says: {}", status.message),
                other => anyhow!(other).context("the pod muster-history-0 does not answer"),
            })?;
        *self.server() = Some(server);
        Ok(answer)
    }

    async fn find(&self) -> Result<Client> {
        let secret =
            self.secrets.get_opt(SECRET).await.with_context(|| format!("cannot read the Secret {SECRET}"))?;
        let data = secret.and_then(|secret| secret.data);
        let data =
            data.context("the pod muster-history-0 has not started; see whether its volume is bound")?;
        let text = |key: &str| {
            data.get(key).map(|it| String::from_utf8_lossy(&it.0).into_owned()).unwrap_or_default()
        };
        let mut config = kube::Config::new(text("url").parse()?);
        config.root_cert = Some(vec![CertificateDer::from_pem_slice(text("ca.crt").as_bytes())?.to_vec()]);
        config.auth_info.token = Some(text("token").into());
        config.connect_timeout = Some(Duration::from_secs(5));
        connect(config)
    }
}

/// What a replica needs to call the server.
pub struct Access {
    url: String,
    certificate: String,
    token: String,
}

impl Access {
    pub fn new(url: String, certificate: String) -> Result<Self> {
        let mut secret = [0_u8; 32];
        crypto()
            .secure_random
            .fill(&mut secret)
            .map_err(|_| anyhow!("the system has no source of randomness"))?;
        Ok(Self { url, certificate, token: secret.iter().map(|byte| format!("{byte:02x}")).collect() })
    }

    pub fn routes(&self, database: Database) -> Router {
        // Comparing digests tells a guesser nothing by how long it takes.
        let expected = Sha256::digest(format!("Bearer {}", self.token));
        let guard = move |request: Request, next: Next| async move {
            let shown = request.headers().get(header::AUTHORIZATION).map(|it| Sha256::digest(it.as_bytes()));
            match shown == Some(expected) {
                true => next.run(request).await,
                false => failure(StatusCode::UNAUTHORIZED, "that is not its token").into_response(),
            }
        };
        let routes = Router::new().route(PATH, post(answer)).with_state(Arc::new(database));
        routes.layer(DefaultBodyLimit::max(LARGEST_CALL)).layer(from_fn(guard))
    }

    /// Keeps the Secret as it should be, for ever.
    pub async fn publish(&self, client: Client, namespace: &str) {
        let entries = [("url", &self.url), ("ca.crt", &self.certificate), ("token", &self.token)];
        let data =
            Some(entries.map(|(key, text)| (key.to_owned(), ByteString(text.clone().into_bytes()))).into());
        let metadata = ObjectMeta { name: Some(SECRET.into()), ..ObjectMeta::default() };
        let (secrets, wanted) =
            (Api::<Secret>::namespaced(client, namespace), Secret { metadata, data, ..Secret::default() });
        let apply = async || {
            if secrets.get_opt(SECRET).await?.is_none_or(|stored| stored.data != wanted.data) {
                secrets.patch(SECRET, &PatchParams::apply(MANAGER).force(), &Patch::Apply(&wanted)).await?;
                tracing::info!("serving the history at {}", self.url);
            }
            anyhow::Ok(())
        };
        loop {
            let applied = tokio::time::timeout(CHECK_EVERY, apply()).await.context("no answer").flatten();
            let failed =
                applied.inspect_err(|error| tracing::warn!("cannot write the Secret {SECRET}: {error:#}"));
            tokio::time::sleep(if failed.is_ok() { CHECK_EVERY } else { CHECK_EVERY / 10 }).await;
        }
    }
}

fn failure(code: StatusCode, message: &str) -> (StatusCode, Json<Value>) {
    (code, Json(json!({"status": "Failure", "code": code.as_u16(), "message": message})))
}

async fn answer(
    State(database): State<Arc<Database>>,
    Json(call): Json<Call>,
) -> Result<Json<Value>, (StatusCode, Json<Value>)> {
    let answer = database.call(call).await;
    answer.map(Json).map_err(|error| failure(StatusCode::INTERNAL_SERVER_ERROR, &format!("{error:#}")))
}
