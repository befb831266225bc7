//! A client that trusts what kubectl trusts.
//!
//! rustls refuses a server certificate that is its own authority, as `openssl req -x509` makes them,
//! even when the kubeconfig names that very certificate. kube has no hook for a verifier, so for such
//! kubeconfigs its stack is put together here.

use std::sync::Arc;

use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::ConfigExt;
use kube::{Client, Config};
use tokio_rustls::rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use tokio_rustls::rustls::client::{WebPkiServerVerifier, verify_server_name};
use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use tokio_rustls::rustls::server::ParsedCertificate;
use tokio_rustls::rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};

use super::pool::{self, Reads};
use crate::api::kubeconfig::Credentials;

/// Bounds what each connection buffers of a reply.
const READ_BUFFER: usize = 64 << 10;

/// The one set of ciphers that muster uses, as a client and as a server.
#[expect(deprecated, reason = "ring has no post-quantum key exchange, but is what kube builds with")]
pub fn crypto() -> Arc<CryptoProvider> {
    // P-384, which would be first, is by far the slowest.
    let kx_groups = vec![ring::kx_group::X25519, ring::kx_group::SECP256R1, ring::kx_group::SECP384R1];
    Arc::new(CryptoProvider { kx_groups, ..ring::default_provider() })
}

/// The client never retries by itself: only the caller knows whether a write may be sent twice.
pub fn connect(config: Config) -> anyhow::Result<Client> {
    pool::renewing(Box::new(move || open(config.clone())), Reads::SentOnce)
}

/// A client for a caller that has only seconds to answer, and so cannot wait out a dead connection.
pub fn connect_for_lookups(config: Config) -> anyhow::Result<Client> {
    pool::renewing(Box::new(move || open(config.clone())), Reads::Hedged)
}

/// A client for a worker cluster. The error says nothing of what the credentials hold.
pub fn connect_to_worker(credentials: &Credentials) -> Result<Client, &'static str> {
    let mut config = Config::new(credentials.server.parse().map_err(|_| "its server is not a URL")?);
    if let Some(pem) = &credentials.authority {
        let roots = CertificateDer::pem_slice_iter(pem).map(|it| it.map(|der| der.to_vec()));
        let roots = roots.collect::<Result<Vec<_>, _>>().ok().filter(|all| !all.is_empty());
        config.root_cert = Some(roots.ok_or("its certificate-authority-data holds no certificate")?);
    }
    let (certificate, key) = credentials.identity.clone().unzip();
    let user = serde_json::json!({"token": credentials.token, "client-certificate-data": certificate, "client-key-data": key});
    let unusable = "its kubeconfig's certificates, key or token cannot be used";
    config.auth_info = serde_json::from_value(user).map_err(|_| unusable)?;
    config.tls_server_name.clone_from(&credentials.server_name);
    config.connect_timeout = Some(std::time::Duration::from_secs(10));
    connect(config).map_err(|_| unusable)
}

fn open(mut config: Config) -> anyhow::Result<Client> {
    config.default_retry = false;
    // kube's own stack also follows proxies and renews the credentials of exec plugins.
    if config.proxy_url.is_some() || config.auth_info.exec.is_some() {
        return Ok(Client::try_from(config)?);
    }
    let mut tls = config.rustls_client_config()?;
    if let (Some(roots), None, false) =
        (&config.root_cert, &config.root_cert_file, config.accept_invalid_certs)
    {
        tls.dangerous().set_certificate_verifier(Arc::new(Roots::new(roots)?));
    }
    let mut https = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
    if let Some(name) = config.tls_server_name.clone() {
        https = https.with_server_name_resolver(FixedServerNameResolver::new(name.try_into()?));
    }
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(config.connect_timeout);
    let mut pool = hyper_util::client::legacy::Builder::new(TokioExecutor::new());
    pool.http1_max_buf_size(READ_BUFFER);
    let service = tower::ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(tower::BoxError::from)
        .service(pool.pool_timer(TokioTimer::new()).build(https.enable_http1().wrap_connector(tcp)));
    Ok(Client::new(service, config.default_namespace))
}

#[derive(Debug)]
struct Roots {
    certificates: Vec<Vec<u8>>,
    usual: Arc<WebPkiServerVerifier>,
}

impl Roots {
    fn new(certificates: &[Vec<u8>]) -> anyhow::Result<Self> {
        let mut store = RootCertStore::empty();
        certificates.iter().try_for_each(|der| store.add(der.clone().into()))?;
        Ok(Self {
            certificates: certificates.to_vec(),
            usual: WebPkiServerVerifier::builder_with_provider(store.into(), crypto()).build()?,
        })
    }
}

impl ServerCertVerifier for Roots {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let is_root = || self.certificates.iter().any(|root| root == certificate.as_ref());
        match self.usual.verify_server_cert(certificate, intermediates, name, ocsp, now) {
            // Its dates are checked before its role, and a wrong date has an error of its own.
            Err(Error::InvalidCertificate(CertificateError::Other(_))) if is_root() => {
                verify_server_name(&ParsedCertificate::try_from(certificate)?, name)?;
                Ok(ServerCertVerified::assertion())
            }
            verdict => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual.verify_tls12_signature(message, certificate, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual.verify_tls13_signature(message, certificate, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.usual.supported_verify_schemes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn authority(last_year: i32) -> Vec<u8> {
        let mut params = rcgen::CertificateParams::new(["api.example".to_owned()]).unwrap();
        params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        params.not_after = rcgen::date_time_ymd(last_year, 1, 1);
        params.self_signed(&rcgen::KeyPair::generate().unwrap()).unwrap().der().to_vec()
    }

    #[test]
    fn a_server_may_show_the_named_authority_itself_if_its_name_and_dates_are_right() {
        let (named, expired, stranger) = (authority(4000), authority(2001), authority(4000));
        let roots = Roots::new(&[named.clone(), expired.clone()]).unwrap();
        let accepts = |der: &[u8], name: &'static str| {
            roots
                .verify_server_cert(&der.into(), &[], &name.try_into().unwrap(), &[], UnixTime::now())
                .is_ok()
        };
        assert!(accepts(&named, "api.example"));
        assert!(!accepts(&named, "other.example"));
        assert!(!accepts(&expired, "api.example"));
        assert!(!accepts(&stranger, "api.example"));
    }
}
