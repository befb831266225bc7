//! kubectl's flags for choosing a cluster, a user and a namespace.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};

use crate::generator::scalars;

#[derive(clap::Args)]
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

    async fn config(&self) -> anyhow::Result<Config> {
        let options = KubeConfigOptions { context: self.context.clone(), ..KubeConfigOptions::default() };
        let mut config = match (&self.kubeconfig, &self.context) {
            (Some(file), _) => Config::from_custom_kubeconfig(Kubeconfig::read_from(file)?, &options).await?,
            (None, Some(_)) => Config::from_kubeconfig(&options).await?,
            (None, None) => (Config::infer().await)
                .context("found no cluster; set KUBECONFIG, or start one with `muster sandbox`")?,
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
