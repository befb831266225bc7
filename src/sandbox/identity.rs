//! The sandbox's own certificate authority.
//!
//! Other users of the machine can reach loopback too, so etcd, the API server and the stand-in
//! kubelet all ask for a client certificate.

use std::fs::OpenOptions;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use rcgen::{BasicConstraints, Certificate, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::json;
use tokio_rustls::rustls::pki_types::PrivatePkcs8KeyDer;
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{RootCertStore, ServerConfig};

use crate::cluster::client::crypto;
use crate::server::certificates::new_key;

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    pub fn new() -> Result<Self> {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, "muster sandbox");
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![rcgen::KeyUsagePurpose::KeyCertSign];
        Ok(Self(CertifiedIssuer::self_signed(params, new_key()?)?))
    }

    /// A certificate for an administrator called `user`, which can also serve as the API server.
    fn issue(&self, user: &str) -> Result<(Certificate, KeyPair)> {
        let mut params = CertificateParams::new(["127.0.0.1", "kubernetes.default.svc"].map(String::from))?;
        params.distinguished_name.push(DnType::CommonName, user);
        params.distinguished_name.push(DnType::OrganizationName, "system:masters");
        params.use_authority_key_identifier_extension = true;
        let key = new_key()?;
        Ok((params.signed_by(&key, &self.0)?, key))
    }

    /// Writes `ca.crt`, and `server.crt` and `server.key` for etcd and the API server.
    pub fn write_server_files(&self, folder: &Path) -> Result<()> {
        let (certificate, key) = self.issue("control-plane")?;
        write_private(&folder.join("ca.crt"), &self.0.pem())?;
        write_private(&folder.join("server.crt"), &certificate.pem())?;
        write_private(&folder.join("server.key"), &key.serialize_pem())
    }

    pub fn write_kubeconfig(&self, path: &Path, user: &str, port: u16) -> Result<()> {
        let (certificate, key) = self.issue(user)?;
        let data = |pem: String| BASE64_STANDARD.encode(pem);
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "muster-sandbox",
            "contexts": [{"name": "muster-sandbox", "context": {"cluster": "muster-sandbox", "user": user}}],
            "clusters": [{"name": "muster-sandbox", "cluster": {
                "server": format!("https://127.0.0.1:{port}"),
                "certificate-authority-data": data(self.0.pem()),
            }}],
            "users": [{"name": user, "user": {
                "client-certificate-data": data(certificate.pem()),
                "client-key-data": data(key.serialize_pem()),
            }}],
        });
        write_private(path, &format!("{config:#}\n"))
    }

    pub fn kubelet_tls(&self) -> Result<ServerConfig> {
        let (certificate, key) = self.issue("kubelet")?;
        let mut roots = RootCertStore::empty();
        roots.add(self.0.der().clone())?;
        let key = PrivatePkcs8KeyDer::from(key.serialize_der());
        let clients = WebPkiClientVerifier::builder_with_provider(Arc::new(roots), crypto()).build()?;
        Ok(ServerConfig::builder_with_provider(crypto())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(clients)
            .with_single_cert(vec![certificate.der().clone()], key.into())?)
    }
}

pub(super) fn write_private(path: &Path, text: &str) -> Result<()> {
    Ok(OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)?.write_all(text.as_bytes())?)
}
