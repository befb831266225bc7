//! What a container is told: its variables, the downward API, and the contents of ConfigMaps and Secrets.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use anyhow::{Context, Result, bail};
use k8s_openapi::api::core::v1::{ConfigMap, Container, EnvVarSource, Pod, ResourceFieldSelector, Secret};
use kube::{Api, Client, ResourceExt};

pub type Variables = BTreeMap<String, String>;
pub type Files = BTreeMap<String, Vec<u8>>;

/// Answers a pod's references to itself and to the objects in its namespace.
pub struct Facts<'a> {
    pub client: &'a Client,
    pub pod: &'a Pod,
    pub namespace: String,
    address: Ipv4Addr,
}

impl<'a> Facts<'a> {
    pub fn new(client: &'a Client, pod: &'a Pod, address: Ipv4Addr) -> Self {
        Self { client, pod, namespace: pod.namespace().unwrap_or_default(), address }
    }

    pub async fn variables(&self, container: &Container) -> Result<Variables> {
        let mut variables = Variables::new();
        for source in container.env_from.iter().flatten() {
            let files = match (&source.config_map_ref, &source.secret_ref) {
                (Some(map), _) => self.config_map(&map.name, map.optional).await?,
                (_, Some(secret)) => self.secret(&secret.name, secret.optional).await?,
                _ => continue,
            };
            let prefix = source.prefix.as_deref().unwrap_or_default();
            variables.extend(files.iter().map(|(key, value)| (format!("{prefix}{key}"), text(value))));
        }
        for variable in container.env.iter().flatten() {
            let value = match &variable.value_from {
                Some(source) => self.value(source, container).await?,
                None => Some(expand(variable.value.as_deref().unwrap_or_default(), &variables)),
            };
            variables.extend(value.map(|value| (variable.name.clone(), value)));
        }
        Ok(variables)
    }

    async fn value(&self, source: &EnvVarSource, container: &Container) -> Result<Option<String>> {
        let (files, key, optional) = if let Some(field) = &source.field_ref {
            return self.field(&field.field_path).map(Some);
        } else if let Some(resource) = &source.resource_field_ref {
            return self.resource(resource, &container.name).map(Some);
        } else if let Some(map) = &source.config_map_key_ref {
            (self.config_map(&map.name, map.optional).await?, &map.key, map.optional)
        } else if let Some(secret) = &source.secret_key_ref {
            (self.secret(&secret.name, secret.optional).await?, &secret.key, secret.optional)
        } else {
            bail!("the sandbox does not support this kind of valueFrom");
        };
        needed(files.get(key).map(|value| text(value)), optional, "key", key)
    }

    pub async fn config_map(&self, name: &str, optional: Option<bool>) -> Result<Files> {
        let found = Api::<ConfigMap>::namespaced(self.client.clone(), &self.namespace).get_opt(name).await?;
        let map = needed(found, optional, "ConfigMap", name)?.unwrap_or_default();
        let texts = map.data.into_iter().flatten().map(|(key, text)| (key, text.into_bytes()));
        Ok(texts.chain(map.binary_data.into_iter().flatten().map(|(key, bytes)| (key, bytes.0))).collect())
    }

    pub async fn secret(&self, name: &str, optional: Option<bool>) -> Result<Files> {
        let found = Api::<Secret>::namespaced(self.client.clone(), &self.namespace).get_opt(name).await?;
        let secret = needed(found, optional, "Secret", name)?.unwrap_or_default();
        Ok(secret.data.into_iter().flatten().map(|(key, bytes)| (key, bytes.0)).collect())
    }

    /// A field such as `spec.nodeName` or `metadata.labels['app']`.
    pub fn field(&self, path: &str) -> Result<String> {
        let (path, key) = match path.strip_suffix("']").and_then(|path| path.split_once("['")) {
            Some((path, key)) => (path, Some(key)),
            None => (path, None),
        };
        let pod = serde_json::to_value(self.pod)?;
        let value = path.split('.').chain(key).fold(&pod, |value, part| &value[part]);
        Ok(match (path, value.as_object()) {
            ("status.podIP" | "status.podIPs", _) => self.address.to_string(),
            ("status.hostIP" | "status.hostIPs", _) => Ipv4Addr::LOCALHOST.to_string(),
            (_, Some(map)) => {
                map.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join("\n")
            }
            (_, None) => value.as_str().unwrap_or_default().to_owned(),
        })
    }

    /// A request or limit in units of the selector's divisor, rounded up; 0 if it is not set.
    pub fn resource(&self, selector: &ResourceFieldSelector, own_container: &str) -> Result<String> {
        let name =
            selector.container_name.as_deref().filter(|name| !name.is_empty()).unwrap_or(own_container);
        let spec = self.pod.spec.as_ref().context("the pod has no spec")?;
        let mut containers = spec.containers.iter().chain(spec.init_containers.iter().flatten());
        let container =
            containers.find(|c| c.name == name).with_context(|| format!("no container {name:?}"))?;
        let (list, resource) = selector.resource.split_once('.').context("malformed resourceFieldRef")?;
        let resources = serde_json::to_value(&container.resources)?;
        let thousandths =
            |text| crate::api::quantity::parse(text).map(|a| a.millis()).map_err(anyhow::Error::msg);
        let amount = thousandths(resources[list][resource].as_str().unwrap_or("0"))?;
        let divisor = thousandths(
            selector.divisor.as_ref().map(|d| d.0.as_str()).filter(|d| *d != "0").unwrap_or("1"),
        )?;
        Ok(amount.unsigned_abs().div_ceil(divisor.unsigned_abs().max(1)).to_string())
    }
}

fn needed<T>(found: Option<T>, optional: Option<bool>, kind: &str, name: &str) -> Result<Option<T>> {
    anyhow::ensure!(found.is_some() || optional == Some(true), "{kind} {name:?} not found");
    Ok(found)
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

/// The container's command line, before expansion.
pub fn words(container: &Container) -> impl Iterator<Item = &String> {
    container.command.iter().chain(&container.args).flatten()
}

/// Replaces each `$(NAME)` that has a value, and `$$` with `$`.
pub fn expand(mut text: &str, variables: &Variables) -> String {
    let mut expanded = String::new();
    while let Some((before, after)) = text.split_once('$') {
        expanded.push_str(before);
        text = match after.strip_prefix('(').and_then(|inner| inner.split_once(')')) {
            Some((name, rest)) => {
                expanded.push_str(variables.get(name).unwrap_or(&format!("$({name})")));
                rest
            }
            None => {
                expanded.push('$');
                after.strip_prefix('$').unwrap_or(after)
            }
        };
    }
    expanded + text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_references_to_known_variables_are_expanded() {
        let variables = Variables::from([("RANK".into(), "2".into()), ("LOOP".into(), "$(RANK)".into())]);
        for (text, expanded) in [
            ("rank-$(RANK)/$(RANK)", "rank-2/2"),
            ("$$(RANK) $$$(RANK)", "$(RANK) $2"),
            ("$(date) ${RANK} $RANK", "$(date) ${RANK} $RANK"),
            ("$(LOOP)", "$(RANK)"),
            ("é$(RANK $", "é$(RANK $"),
        ] {
            assert_eq!(expand(text, &variables), expanded);
        }
    }
}
