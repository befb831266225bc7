//! What is taken from a worker cluster's kubeconfig. Nothing that names a program or a file is, and no
//! error repeats any part of the text.

use std::fmt;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::Value;

/// The fields that are refused, and why.
const REFUSED: [(&str, &str); 11] = [
    ("exec", "runs a program"),
    ("auth-provider", "runs a plugin"),
    ("tokenFile", "reads a file"),
    ("client-certificate", "reads a file"),
    ("client-key", "reads a file"),
    ("certificate-authority", "reads a file"),
    ("username", "is basic authentication"),
    ("password", "is basic authentication"),
    ("insecure-skip-tls-verify", "trusts any server"),
    ("proxy-url", "is not supported"),
    ("as", "is not supported"),
];

#[derive(Clone, Default, PartialEq, Eq)]
pub struct Credentials {
    pub server: String,
    /// PEM. `None` trusts the system's authorities.
    pub authority: Option<Vec<u8>>,
    pub server_name: Option<String>,
    pub token: Option<String>,
    /// A certificate and its key, in PEM and then in base64.
    pub identity: Option<(String, String)>,
}

impl fmt::Debug for Credentials {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "credentials for {}", self.server)
    }
}

impl Credentials {
    /// Those of its current context.
    pub fn parse(kubeconfig: &[u8]) -> Result<Self, String> {
        let documents = crate::yaml::documents(&encoding_rs::UTF_8.decode(kubeconfig).0).ok();
        let file = documents.and_then(|all| all.into_iter().next()).filter(Value::is_object);
        let file = file.ok_or("it is not a kubeconfig in YAML or JSON")?;
        let named = |kind: &str, name: &Value| {
            let mut all = file[format!("{kind}s")].as_array().into_iter().flatten();
            let found = all.find(|it| name.is_string() && it["name"] == *name);
            found.map(|it| &it[kind]).ok_or(format!("it lacks the {kind} that its current-context leads to"))
        };
        let context = named("context", &file["current-context"])?;
        let (cluster, user) = (named("cluster", &context["cluster"])?, named("user", &context["user"])?);
        for (field, why) in REFUSED {
            if [&cluster[field], &user[field]].iter().any(|it| !it.is_null() && *it != false && *it != "") {
                return Err(format!("it has {field}, which {why}"));
            }
        }
        let text =
            |value: &Value| value.as_str().map(str::trim).filter(|it| !it.is_empty()).map(String::from);
        let authority = text(&cluster["certificate-authority-data"]).map(|it| BASE64_STANDARD.decode(it));
        let found = Self {
            server: text(&cluster["server"])
                .filter(|it| is_plain(it))
                .ok_or("its server is not https://HOST")?,
            authority: authority.transpose().map_err(|_| "its certificate-authority-data is not base64")?,
            server_name: text(&cluster["tls-server-name"]),
            token: text(&user["token"]),
            identity: text(&user["client-certificate-data"]).zip(text(&user["client-key-data"])),
        };
        match (&found.token, &found.identity) {
            (None, None) => {
                Err("its user has neither a token, nor client-certificate-data and its key".into())
            }
            _ => Ok(found),
        }
    }

    /// A server's answer, fit to be shown. A proxy may repeat what it was sent.
    pub fn redact(&self, message: &str) -> String {
        let message =
            self.token.as_ref().map_or(message.into(), |token| message.replace(token, "(the token)"));
        message.chars().take(500).collect()
    }
}

/// The address is shown to users, so it must have no room for a password.
fn is_plain(server: &str) -> bool {
    let uri = server.parse::<http::Uri>();
    !server.contains(['@', '?', '#'])
        && uri.is_ok_and(|it| it.scheme_str() == Some("https") && it.host().is_some())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn parse(cluster: Value, user: Value) -> Result<Credentials, String> {
        let mut file = json!({
            "current-context": "b",
            "contexts": [{"name": "a", "context": {}}, {"name": "b", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": {"server": "https://east:6443"}}],
            "users": [{"name": "other", "user": {"exec": {}}}, {"name": "u", "user": {"token": "s3cret"}}],
        });
        json_patch::merge(&mut file["clusters"][0]["cluster"], &cluster);
        json_patch::merge(&mut file["users"][1]["user"], &user);
        Credentials::parse(file.to_string().as_bytes())
    }

    #[test]
    fn only_the_current_context_counts_and_its_token_never_shows() {
        let found = parse(json!({"insecure-skip-tls-verify": false}), json!({})).unwrap();
        assert_eq!(found.token.as_deref(), Some("s3cret"));
        assert_eq!(format!("{found:?}"), "credentials for https://east:6443");
        assert_eq!(found.redact("bad header Bearer s3cret"), "bad header Bearer (the token)");
    }

    #[test]
    fn programs_files_and_passwords_are_refused_without_being_repeated() {
        let of_users = ["exec", "auth-provider", "tokenFile", "client-key", "client-certificate", "password"];
        let of_users = of_users.map(|field| parse(json!({}), json!({field: "s3cret"})));
        let of_clusters = [
            json!({"certificate-authority": "/s3cret"}),
            json!({"certificate-authority-data": "s3cret!"}),
            json!({"insecure-skip-tls-verify": true}),
            json!({"server": "http://s3cret"}),
            json!({"server": "https://me:s3cret@east"}),
        ];
        let others = [
            parse(json!({}), json!({"token": null})),
            Credentials::parse(b"users: [s3cret"),
            Credentials::parse(b"s3cret"),
            Credentials::parse(b"current-context: s3cret"),
        ];
        for outcome in of_users.into_iter().chain(of_clusters.map(|it| parse(it, json!({})))).chain(others) {
            assert!(!outcome.unwrap_err().contains("s3cret"));
        }
    }
}
