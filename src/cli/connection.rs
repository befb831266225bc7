//! kubectl's flags for choosing a cluster, a user and a namespace, and what to say when it does not answer.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, anyhow};
use kube::config::{KubeConfigOptions, Kubeconfig, KubeconfigError, NamedContext};
use kube::{Client, Config};

use super::terminal;
use crate::generator::scalars;
use crate::view::{self, Watches};

/// Longer than the 30 s that an admission webhook may take.
const PATIENCE: Duration = Duration::from_secs(40);

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Cluster")]
pub struct Connection {
    /// The namespace, in place of the context's
    #[arg(short, long, value_parser = scalars::short_name)]
    pub namespace: Option<String>,
    /// The kubeconfig context to use
    #[arg(long)]
    context: Option<String>,
    /// The kubeconfig file, in place of $KUBECONFIG or ~/.kube/config
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Act as this user
    #[arg(long = "as", value_name = "USER")]
    user: Option<String>,
    /// Act as a member of this group
    #[arg(long = "as-group", value_name = "GROUP", requires = "user")]
    groups: Vec<String>,
}

impl Connection {
    /// Runs `work` with a client whose default namespace is the chosen one.
    pub fn run<T>(&self, work: impl AsyncFnOnce(Client) -> anyhow::Result<T>) -> anyhow::Result<T> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(async { work(crate::cluster::client::connect(self.config().await?)?).await })
    }

    /// The flags with which another command reaches the same cluster as the same user, each after a space.
    pub fn flags(&self) -> String {
        let file = self.kubeconfig.as_ref().and_then(|file| std::path::absolute(file).ok());
        let file = file.map(|file| file.display().to_string());
        let groups = self.groups.iter().map(|group| ("--as-group", Some(group)));
        let flags = [
            ("--kubeconfig", file.as_ref()),
            ("--context", self.context.as_ref()),
            ("--as", self.user.as_ref()),
        ];
        let flags = flags.into_iter().chain(groups);
        flags
            .filter_map(|(flag, value)| Some(format!(" {flag} {}", shlex::try_quote(value?).ok()?)))
            .collect()
    }

    /// The same, through the context that leads to a worker's `server`, or else the one of its name.
    pub fn to_worker(&self, name: &str, server: Option<&str>) -> Option<(String, Self)> {
        let file = self.kubeconfig.as_ref().map_or_else(Kubeconfig::read, Kubeconfig::read_from).ok()?;
        let leads_there = |context: &NamedContext| {
            let cluster = file
                .clusters
                .iter()
                .find(|it| context.context.as_ref().is_some_and(|own| own.cluster == it.name));
            let address = cluster.and_then(|it| it.cluster.as_ref()?.server.as_deref());
            address.zip(server).is_some_and(|(a, b)| a.trim_end_matches('/') == b.trim_end_matches('/'))
        };
        let ranked = file.contexts.iter().map(|it| ((leads_there(it), it.name == name), &it.name));
        let (_, best) = ranked.filter(|(rank, _)| rank.0 || rank.1).max_by_key(|(rank, _)| *rank)?;
        Some((best.clone(), Self { context: Some(best.clone()), ..self.clone() }))
    }

    pub async fn config(&self) -> anyhow::Result<Config> {
        let options = KubeConfigOptions { context: self.context.clone(), ..KubeConfigOptions::default() };
        let mut config = match (&self.kubeconfig, &self.context) {
            (Some(file), _) => match Kubeconfig::read_from(file) {
                Ok(read) => Config::from_custom_kubeconfig(read, &options).await.map_err(unusable)?,
                Err(error) => return Err(unusable(error)),
            },
            (None, Some(_)) => Config::from_kubeconfig(&options).await.map_err(unusable)?,
            (None, None) => match Config::infer().await {
                Ok(config) => config,
                Err(_) => (Config::from_kubeconfig(&options).await.map_err(unusable))
                    .context("found no cluster; set KUBECONFIG, or start one with `muster sandbox`")?,
            },
        };
        config.connect_timeout = Some(Duration::from_secs(10));
        config.default_namespace = self.namespace.clone().unwrap_or(config.default_namespace);
        if self.user.is_some() {
            config.auth_info.impersonate.clone_from(&self.user);
            config.auth_info.impersonate_groups = Some(self.groups.clone());
        }
        Ok(config)
    }
}

fn unusable(error: KubeconfigError) -> anyhow::Error {
    match error {
        KubeconfigError::ReadConfig(why, file) => {
            anyhow!("cannot read the kubeconfig {}: {why}", file.display())
        }
        KubeconfigError::LoadContext(name) => anyhow!("the kubeconfig has no context {name:?}"),
        KubeconfigError::CurrentContextNotSet => {
            anyhow!("the kubeconfig has no current context; name one with --context")
        }
        other => anyhow::Error::from(other).context("the kubeconfig cannot be used"),
    }
}

#[derive(Debug, thiserror::Error)]
#[error("cannot reach the cluster: {why}")]
struct Unreached {
    why: String,
    was_never_sent: bool,
}

/// A request that gives up on a connection that has gone silent. Watches notice that by themselves.
pub async fn answered<T, E>(request: impl Future<Output = Result<T, E>>) -> anyhow::Result<T>
where
    anyhow::Error: From<E>,
{
    let reply = tokio::time::timeout(PATIENCE, request).await;
    let reply = reply.map_err(|_| anyhow!("the cluster did not answer within {} s", PATIENCE.as_secs()))?;
    reply.map_err(anyhow::Error::from).map_err(|error| {
        if !matches!(error.downcast_ref(), Some(kube::Error::Service(_) | kube::Error::HyperError(_))) {
            return error;
        }
        // The layers above the cause only name themselves.
        let cause = error.root_cause();
        let kind = cause.downcast_ref().map(std::io::Error::kind);
        Unreached {
            why: cause.to_string(),
            was_never_sent: kind == Some(std::io::ErrorKind::ConnectionRefused),
        }
        .into()
    })
}

/// Like `answered`, for a write. Only a reply, or a refused connection, shows that it was not stored.
pub async fn stored<T>(write: impl Future<Output = kube::Result<T>>) -> anyhow::Result<T> {
    answered(write).await.map_err(|error| match error.downcast_ref() {
        Some(kube::Error::Api(_)) => error,
        _ if error.downcast_ref::<Unreached>().is_some_and(|it| it.was_never_sent) => error,
        _ => error.context("it is not known whether the change was made; `muster list` will show"),
    })
}

/// Tells someone who is following changes when they stop coming, and when they come again.
#[derive(Default)]
pub struct Blindness {
    pub is_blind: bool,
}

impl Blindness {
    /// Whether an outage has just ended.
    pub fn report(&mut self, watches: &Watches) -> bool {
        let outage = watches.outage();
        let was_blind = std::mem::replace(&mut self.is_blind, outage.is_some());
        match outage {
            Some(outage) if !was_blind => terminal::warn(&outage.sentence(view::now())),
            None if was_blind => terminal::remark("The cluster answers again."),
            _ => {}
        }
        was_blind && !self.is_blind
    }
}

/// Moves the command ahead of any of kubectl's flags, so that `muster -n team list` works.
pub fn command_first(mut words: Vec<OsString>) -> Vec<OsString> {
    const WITH_VALUE: [&str; 8] =
        ["-n", "-o", "--namespace", "--output", "--context", "--kubeconfig", "--as", "--as-group"];
    let mut at = 1;
    while let Some(word) = words.get(at).and_then(|word| word.to_str()) {
        let joined =
            |flag: &&str| word.strip_prefix(flag).is_some_and(|v| flag.len() == 2 || v.starts_with('='));
        if WITH_VALUE.contains(&word) {
            at += 2;
        } else if ["-A", "--all-namespaces"].contains(&word) || WITH_VALUE.iter().any(joined) {
            at += 1;
        } else {
            words[1..=at].rotate_right(1);
            break;
        }
    }
    words
}

#[cfg(test)]
mod tests {
    #[test]
    fn flags_may_come_before_the_command() {
        for (typed, meant) in [
            ("muster -n list why job", "muster why -n list job"),
            ("muster -A --context=x -ojson list -w", "muster list -A --context=x -ojson -w"),
            ("muster submit -n a -- -n b", "muster submit -n a -- -n b"),
            ("muster --help", "muster --help"),
            ("muster -n", "muster -n"),
        ] {
            let words = super::command_first(typed.split(' ').map(Into::into).collect());
            assert_eq!(words.join(" ".as_ref()), meant);
        }
    }
}
