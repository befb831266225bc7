//! The webhook server's certificates, and when they are replaced.
//!
//! Each certificate signs itself and is trusted as it is, so there is no CA key to guard. The API
//! server always trusts three: the last, the current and the next. A certificate is therefore
//! trusted a whole period before any replica serves it, and a whole period after.

use std::collections::BTreeMap;

use chrono::Datelike;
use k8s_openapi::ByteString;
use rcgen::{CertificateParams, DnType, ExtendedKeyUsagePurpose, KeyPair};

use crate::model::{Span, Time};

/// Where a scraper of the metrics finds what to trust.
pub const BUNDLE_KEY: &str = "ca.crt";
const PERIOD: Span = Span::days(90);
/// Room for one period as the next, one as the current, and two of rotating late.
const LIFETIME: Span = Span::days(365);

/// A certificate and its key, as PEM.
#[derive(Clone, PartialEq)]
pub struct Identity {
    pub certificate: String,
    pub key: String,
}

impl Identity {
    pub fn new(hosts: &[String], now: Time) -> Result<Self, rcgen::Error> {
        Self::lasting(LIFETIME, hosts, now)
    }

    pub fn lasting(lifetime: Span, hosts: &[String], now: Time) -> Result<Self, rcgen::Error> {
        let day = |time: Time| rcgen::date_time_ymd(time.year(), time.month() as u8, time.day() as u8);
        let mut params = CertificateParams::new(hosts)?;
        params.distinguished_name.push(DnType::CommonName, "muster");
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // The API server's clock may be behind this one.
        params.not_before = day(now - Span::days(1));
        params.not_after = day(now + lifetime);
        let key = new_key()?;
        Ok(Self { certificate: params.self_signed(&key)?.pem(), key: key.serialize_pem() })
    }
}

/// P-256, which every client has and which signs quickly.
pub fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

/// What the replicas share through a Secret.
#[derive(Clone, PartialEq)]
pub struct Ring {
    previous: String,
    pub current: Identity,
    next: Identity,
    hosts: String,
    rotated_at: Time,
}

impl Ring {
    /// The ring to use now: `stored` itself unless it is due, missing, or for other hosts.
    pub fn at(stored: Option<&Self>, hosts: &[String], now: Time) -> Result<Self, rcgen::Error> {
        let names = hosts.join(",");
        let current = match stored.filter(|ring| ring.hosts == names) {
            Some(ring) if now - ring.rotated_at < PERIOD => return Ok(ring.clone()),
            Some(ring) if now - ring.rotated_at < PERIOD * 3 => ring.next.clone(),
            _ => Identity::new(hosts, now)?,
        };
        let previous = stored.map(|ring| ring.current.certificate.clone()).unwrap_or_default();
        Ok(Self { previous, current, next: Identity::new(hosts, now)?, hosts: names, rotated_at: now })
    }

    /// Everything that the API server should trust.
    pub fn bundle(&self) -> String {
        [&self.previous, &self.current.certificate, &self.next.certificate].map(String::as_str).concat()
    }

    pub fn to_data(&self) -> BTreeMap<String, ByteString> {
        let entries = [
            (BUNDLE_KEY, &self.bundle()),
            ("previous.crt", &self.previous),
            ("tls.crt", &self.current.certificate),
            ("tls.key", &self.current.key),
            ("next.crt", &self.next.certificate),
            ("next.key", &self.next.key),
            ("hosts", &self.hosts),
            ("rotated-at", &self.rotated_at.to_string()),
        ];
        entries
            .into_iter()
            .map(|(key, text)| (key.to_owned(), ByteString(text.clone().into_bytes())))
            .collect()
    }

    pub fn from_data(data: &BTreeMap<String, ByteString>) -> Option<Self> {
        let text = |key: &str| String::from_utf8(data.get(key)?.0.clone()).ok();
        Some(Self {
            previous: text("previous.crt").unwrap_or_default(),
            current: Identity { certificate: text("tls.crt")?, key: text("tls.key")? },
            next: Identity { certificate: text("next.crt")?, key: text("next.key")? },
            hosts: text("hosts")?,
            rotated_at: text("rotated-at")?.parse().ok()?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ring(stored: Option<&Ring>, host: &str, day: i64) -> Ring {
        Ring::at(stored, &[host.to_owned()], Time::UNIX_EPOCH + Span::days(20_000 + day)).unwrap()
    }

    #[test]
    fn a_stored_ring_is_kept_until_it_is_due() {
        let first = ring(None, "a", 0);
        let stored = Ring::from_data(&first.to_data()).unwrap();
        assert!(ring(Some(&stored), "a", 89) == first);
    }

    #[test]
    fn replicas_on_either_side_of_a_rotation_are_trusted_by_either_bundle() {
        let before = ring(None, "a", 0);
        let after = ring(Some(&before), "a", 90);
        assert!(after.current != before.current);
        assert!(before.bundle().contains(&after.current.certificate));
        assert!(after.bundle().contains(&before.current.certificate));
    }

    #[test]
    fn a_ring_that_is_too_old_or_for_another_host_starts_afresh() {
        let before = ring(None, "a", 0);
        for after in [ring(Some(&before), "a", 400), ring(Some(&before), "b", 1)] {
            assert!(!before.bundle().contains(&after.current.certificate));
        }
    }
}
