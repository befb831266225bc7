//! Who is asking. The API server has authenticated the user, and names them in headers. Those are
//! believed only from a client whose certificate shows that it is the API server.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use http::HeaderMap;
use k8s_openapi::api::authentication::v1::UserInfo;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client};
use tokio::sync::{Mutex, watch};
use tokio::time::Instant;
use tokio_rustls::rustls::RootCertStore;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, UnixTime};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::server::danger::ClientCertVerifier;
use yasna::models::ObjectIdentifier;

use crate::cluster::client::crypto;

const NAMESPACE: &str = "kube-system";
const CONFIG_MAP: &str = "extension-apiserver-authentication";
/// How long an authority that was withdrawn is still trusted.
pub const TRUSTED_FOR: Duration = Duration::from_secs(10);
/// An unknown certificate may be from a new authority, but must not cost a read each time.
const DOUBTED_AFTER: Duration = Duration::from_secs(1);

/// How the API server says that it can be recognised.
struct Rules {
    authorities: Arc<dyn ClientCertVerifier>,
    /// Empty for any.
    allowed_names: Vec<String>,
    user_headers: Vec<String>,
    uid_headers: Vec<String>,
    group_headers: Vec<String>,
    extra_prefixes: Vec<String>,
}

impl Rules {
    fn parse(data: &BTreeMap<String, String>) -> Option<Self> {
        let list = |key: &str| match data.get(&format!("requestheader-{key}")).filter(|it| !it.is_empty()) {
            Some(text) => serde_json::from_str::<Option<_>>(text).ok().map(Option::unwrap_or_default),
            None => Some(Vec::new()),
        };
        let (bundle, mut roots) = (data.get("requestheader-client-ca-file")?, RootCertStore::empty());
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(bundle.as_bytes()).flatten());
        Some(Self {
            authorities: WebPkiClientVerifier::builder_with_provider(roots.into(), crypto()).build().ok()?,
            allowed_names: list("allowed-names")?,
            user_headers: list("username-headers")?,
            uid_headers: list("uid-headers")?,
            group_headers: list("group-headers")?,
            extra_prefixes: list("extra-headers-prefix")?,
        })
    }

    fn user(&self, chain: &[CertificateDer], headers: &HeaderMap, now: UnixTime) -> Option<UserInfo> {
        let (own, intermediates) = chain.split_first()?;
        self.authorities.verify_client_cert(own, intermediates, now).ok()?;
        if !self.allowed_names.is_empty() && !self.allowed_names.contains(&common_name(own)?) {
            return None;
        }
        let text = |value: &http::HeaderValue| String::from_utf8_lossy(value.as_bytes()).into_owned();
        let values = |names: &[String]| -> Vec<String> {
            let all = names.iter().flat_map(|name| headers.get_all(name));
            all.filter(|value| !value.is_empty()).map(text).collect()
        };
        let mut extra = BTreeMap::<_, Vec<_>>::new();
        for prefix in self.extra_prefixes.iter().map(|prefix| prefix.to_lowercase()) {
            for (name, value) in headers {
                let Some(key) = name.as_str().strip_prefix(&prefix) else { continue };
                let key = percent_encoding::percent_decode_str(key).decode_utf8_lossy().into_owned();
                extra.entry(key).or_default().push(text(value));
            }
        }
        Some(UserInfo {
            username: Some(values(&self.user_headers).into_iter().next()?),
            uid: values(&self.uid_headers).into_iter().next(),
            groups: Some(values(&self.group_headers)),
            extra: Some(extra),
        })
    }
}

/// Of a version 3 certificate. Of several, the last counts, as it does for the API server.
fn common_name(certificate: &[u8]) -> Option<String> {
    const SUBJECT: usize = 5;
    let fields = |der: &[u8]| yasna::parse_der(der, |it| it.collect_sequence_of(|it| it.read_der())).ok();
    let signed = fields(fields(certificate)?.first()?)?;
    let attribute = |reader: yasna::BERReader| {
        reader.read_sequence(|pair| Ok((pair.next().read_oid()?, pair.next().read_tagged_der()?)))
    };
    let subject = yasna::parse_ber(signed.get(SUBJECT)?, |it| {
        it.collect_sequence_of(|it| it.collect_set_of(attribute))
    });
    let wanted = ObjectIdentifier::from_slice(&[2, 5, 4, 3]);
    let (_, name) = subject.ok()?.into_iter().flatten().rfind(|(kind, _)| *kind == wanted)?;
    String::from_utf8(name.value().to_vec()).ok()
}

/// `None` for a cluster that has no aggregation layer.
type Found = Option<Arc<Rules>>;

pub struct FrontProxy {
    /// Locked for one read at a time.
    config_maps: Mutex<Api<ConfigMap>>,
    /// With when it was asked for.
    known: watch::Sender<Option<(Instant, Found)>>,
}

impl FrontProxy {
    pub fn new(client: Client) -> Self {
        Self { config_maps: Api::namespaced(client, NAMESPACE).into(), known: watch::Sender::new(None) }
    }

    pub async fn is_set_up(&self) -> Result<bool> {
        Ok(self.rules(TRUSTED_FOR).await?.is_some())
    }

    /// The certificate is checked for each request, because a connection can outlast its authority.
    pub async fn user(
        &self,
        chain: &[CertificateDer<'_>],
        headers: &HeaderMap,
        trusted_for: Duration,
    ) -> Result<Option<UserInfo>> {
        for age in [trusted_for, DOUBTED_AFTER].into_iter().filter(|_| !chain.is_empty()) {
            let user = self.rules(age).await?.and_then(|rules| rules.user(chain, headers, UnixTime::now()));
            if user.is_some() {
                return Ok(user);
            }
        }
        Ok(None)
    }

    async fn rules(&self, most_age: Duration) -> Result<Found> {
        let now = Instant::now();
        let known = || self.known.borrow().clone().filter(|(at, _)| now - *at < most_age);
        if let Some((_, rules)) = known() {
            return Ok(rules);
        }
        let config_maps = self.config_maps.lock().await;
        if let Some((_, rules)) = known() {
            return Ok(rules);
        }
        let (asked, found) = (Instant::now(), config_maps.get_opt(CONFIG_MAP).await);
        let found = found.with_context(|| format!("cannot read the ConfigMap {NAMESPACE}/{CONFIG_MAP}"))?;
        let rules = found.and_then(|it| Rules::parse(&it.data?)).map(Arc::new);
        self.known.send_replace(Some((asked, rules.clone())));
        Ok(rules)
    }
}

#[cfg(test)]
mod tests {
    use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

    use super::*;

    type Authority = CertifiedIssuer<'static, KeyPair>;

    fn authority() -> Authority {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
    }

    fn issue(authority: &Authority, name: &str, last_year: i32) -> Vec<CertificateDer<'static>> {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        params.distinguished_name.push(DnType::OrganizationName, "proxy");
        params.not_after = rcgen::date_time_ymd(last_year, 1, 1);
        vec![params.signed_by(&KeyPair::generate().unwrap(), authority).unwrap().der().clone()]
    }

    fn rules(bundle: &str, allowed_names: &str) -> Option<Rules> {
        let data = [
            ("client-ca-file", bundle),
            ("allowed-names", allowed_names),
            ("username-headers", r#"["X-Remote-User"]"#),
            ("group-headers", r#"["X-Remote-Group"]"#),
            ("extra-headers-prefix", r#"["X-Remote-Extra-"]"#),
        ];
        Rules::parse(&data.map(|(key, text)| (format!("requestheader-{key}"), text.to_owned())).into())
    }

    fn headers(all: &[(&str, &str)]) -> HeaderMap {
        all.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
    }

    #[test]
    fn only_a_current_certificate_of_a_named_authority_with_an_allowed_name_is_believed() {
        let (old, new, stranger) = (authority(), authority(), authority());
        let believes = |allowed_names, chain: Vec<_>| {
            let rules = rules(&(old.pem() + &new.pem()), allowed_names).unwrap();
            rules.user(&chain, &headers(&[("x-remote-user", "ada")]), UnixTime::now()).is_some()
        };
        let only_proxy = r#"["proxy"]"#;
        assert!(believes(only_proxy, issue(&old, "proxy", 4000)));
        assert!(believes(only_proxy, issue(&new, "proxy", 4000)));
        assert!(believes("[]", issue(&new, "anyone", 4000)));
        assert!(!believes(only_proxy, issue(&new, "anyone", 4000)));
        assert!(!believes(only_proxy, issue(&new, "proxy", 2001)));
        assert!(!believes("[]", issue(&stranger, "proxy", 4000)));
        assert!(!believes("[]", [issue(&stranger, "proxy", 4000), issue(&new, "proxy", 4000)].concat()));
        assert!(!believes("[]", Vec::new()));
    }

    #[test]
    fn rules_that_cannot_be_read_trust_nobody() {
        assert!(rules("", "[]").is_none() && rules(&authority().pem(), "proxy").is_none());
    }

    #[test]
    fn the_user_has_every_group_and_extra_and_needs_a_name() {
        let authority = authority();
        let (rules, chain) = (rules(&authority.pem(), "").unwrap(), issue(&authority, "proxy", 4000));
        let all = [
            ("x-remote-user", "ada"),
            ("x-remote-group", "a"),
            ("x-remote-group", "b"),
            ("x-remote-extra-example.com%2fscope", "read"),
        ];
        let expected = serde_json::json!({
            "username": "ada", "groups": ["a", "b"], "extra": {"example.com/scope": ["read"]},
        });
        assert_eq!(serde_json::json!(rules.user(&chain, &headers(&all), UnixTime::now())), expected);
        assert_eq!(rules.user(&chain, &headers(&all[1..]), UnixTime::now()), None);
    }
}
