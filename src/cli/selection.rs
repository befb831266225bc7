//! The jobs that a command is for: by their names, or by their labels.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::ensure;
use kube::Client;

use super::target::JobName;
use super::terminal::Format;
use crate::view::{self, Cache, Scope, Subject, Watches};

#[derive(clap::Args)]
pub struct Selection {
    /// NAME or KIND/NAME: a job, an array, or an array's member as NAME-INDEX
    #[arg(value_name = "JOB", required_unless_present = "selector", conflicts_with = "selector")]
    jobs: Vec<JobName>,
    /// The jobs with these labels, as in team=vision,stage!=test
    #[arg(short = 'l', long, value_name = "LABELS", value_parser = selector)]
    selector: Option<String>,
}

/// An empty one, as from a variable that is not set, would select everything.
pub fn selector(text: &str) -> Result<String, String> {
    if text.trim().is_empty() {
        Err("it is empty; write labels as in team=vision".into())
    } else {
        Ok(text.into())
    }
}

impl Selection {
    pub async fn names(&self, client: &Client) -> anyhow::Result<Vec<JobName>> {
        let Some(selector) = &self.selector else { return Ok(self.jobs.clone()) };
        let (mut watches, mut cache) = (Watches::new(client), Cache::default());
        for subject in Subject::jobs() {
            watches.add_where(subject, Scope::Own, Some(selector.clone()), None);
        }
        watches.settle(|subject, change| cache.apply(subject, change)).await?;
        let jobs = cache.jobs(view::now());
        if jobs.is_empty() {
            watches.require(Subject::WRAPPER)?;
        }
        ensure!(
            !jobs.is_empty(),
            "no job in namespace {} has the labels {selector}",
            client.default_namespace()
        );
        Ok(jobs.into_iter().map(|job| JobName { kind: Some(job.kind), name: job.name }).collect())
    }

    /// Prints something of each job, with a gap between them. One that fails does not keep the others from being shown.
    pub async fn show_each(
        &self,
        client: &Client,
        format: Option<Format>,
        show: impl AsyncFn(&JobName) -> anyhow::Result<()>,
    ) -> anyhow::Result<ExitCode> {
        let mut code = ExitCode::SUCCESS;
        for (at, name) in self.names(client).await?.iter().enumerate() {
            if at > 0 {
                writeln!(io::stdout(), "{}", if format == Some(Format::Yaml) { "---" } else { "" })?;
            }
            match show(name).await {
                Err(error) if error.is::<io::Error>() => return Err(error),
                Err(error) => code = super::report(&error),
                Ok(()) => {}
            }
        }
        Ok(code)
    }
}
