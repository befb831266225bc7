//! `muster render`: the AppWrapper that `muster submit` would create. Also the flags that they share.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, anyhow, bail, ensure};
use serde_json::{Value, json};

use super::connection::Connection;
use super::terminal::{self, Format};
use super::{files, shipping};
use crate::api::names;
use crate::generator::{self, Request, scalars};

const MOST_SETTINGS_MEBIBYTES: u64 = 1;

#[derive(clap::Args)]
pub struct Args {
    /// json or yaml [default: yaml]
    #[arg(short, long, value_name = "FORMAT", hide_possible_values = true)]
    output: Option<Format>,
    #[command(flatten)]
    job: JobFlags,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Job")]
pub struct JobFlags {
    /// Settings of the pytorchjob-generator chart, or an FfDL manifest; `-` reads standard input
    #[arg(short = 'f', long = "filename", visible_alias = "values", value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Change a setting, as Helm does: `numPods=4`, `volumes[0].claimName=data`
    #[arg(long = "set", alias = "set-string", value_name = "KEY=VALUE")]
    sets: Vec<String>,
    /// The job's name [default: the program's, with a random ending]
    #[arg(long, value_parser = scalars::job_name)]
    name: Option<String>,
    /// The container image
    #[arg(long, value_parser = scalars::word)]
    image: Option<String>,
    /// The LocalQueue [default: the cluster's default queue]
    #[arg(short, long, value_parser = scalars::label_value)]
    queue: Option<String>,
    /// The number of pods, or MIN:MAX for a job that grows into idle room and shrinks for others [default: 1]
    #[arg(long, value_name = "N", value_parser = pods)]
    pods: Option<(Option<i32>, i32)>,
    /// GPUs for each pod [default: 0]
    #[arg(long, value_name = "N", value_parser = scalars::count)]
    gpus: Option<u32>,
    /// CPUs for each pod [default: 1]
    #[arg(long, value_name = "N", value_parser = scalars::cpus)]
    cpus: Option<scalars::Size>,
    /// Memory for each pod [default: 1Gi]
    #[arg(long, value_name = "SIZE", value_parser = scalars::bytes)]
    memory: Option<scalars::Size>,
    /// Stop the job once it has run this long, such as 2h. Jobs with a limit can be backfilled
    #[arg(long, value_name = "DURATION", value_parser = seconds)]
    time: Option<i32>,
    /// At the time limit, go to the back of the queue and run again with a fresh limit
    #[arg(long)]
    requeue: bool,
    /// Tell the pods this long before a planned stop, in the file $MUSTER_STOP_FILE, so that they can save
    #[arg(long, value_name = "DURATION", value_parser = length)]
    notice: Option<String>,
    /// How often the program saves by itself. Among equals, the job that would lose least is preempted
    #[arg(long, value_name = "DURATION", value_parser = length)]
    checkpoint_interval: Option<String>,
    /// Ship this folder, less what git ignores, and run in it; at most 512 KiB once compressed
    #[arg(long, value_name = "DIR")]
    code: Option<PathBuf>,
    /// Set an environment variable
    #[arg(short, long = "env", value_name = "NAME=VALUE", value_parser = variable)]
    env: Vec<(String, String)>,
    /// Mount a persistent volume claim
    #[arg(long = "volume", value_name = "CLAIM:PATH", value_parser = claim)]
    volumes: Vec<(String, String)>,
    /// The pods' PriorityClass
    #[arg(long, value_name = "CLASS", value_parser = scalars::name)]
    priority: Option<String>,
    /// A WorkloadPriorityClass, which orders the queue and leaves the pods' priority alone
    #[arg(long, value_name = "CLASS", value_parser = scalars::label_value)]
    workload_priority: Option<String>,
    /// How often to start again after the job's own failures [default: the cluster's]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(..=100))]
    retries: Option<u32>,
    /// Start again when no pod has logged for this long
    #[arg(long, value_name = "DURATION", value_parser = scalars::period)]
    hang_timeout: Option<String>,
    /// Use room that is reserved for a larger job, and give way when that job can start
    #[arg(long)]
    preemptible: bool,
    /// The program and its arguments. torchrun starts a .py file or `-m MODULE`; anything else runs once in each pod
    #[arg(last = true, value_name = "PROGRAM")]
    words: Vec<String>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let wrapper = args.job.render(args.connection.namespace.as_deref())?;
    let format = args.output.filter(|format| *format == Format::Json).unwrap_or(Format::Yaml);
    terminal::print_data(Some(format), &wrapper)?;
    Ok(ExitCode::SUCCESS)
}

impl JobFlags {
    /// The AppWrapper. Warnings go to standard error.
    pub fn render(self, namespace: Option<&str>) -> anyhow::Result<Value> {
        let heading = match self.files.as_slice() {
            [file] => files::title(file),
            _ => "the job's settings".into(),
        };
        let rendered =
            generator::render(self.request()?).map_err(|problems| match problems.contains('\n') {
                true => anyhow!("{heading}:\n  {}", problems.replace('\n', "\n  ")),
                false => anyhow!("{heading}: {problems}"),
            })?;
        let mut wrapper = rendered.wrapper;
        match (wrapper["metadata"]["namespace"].as_str(), namespace) {
            (Some(written), Some(given)) if written != given => {
                bail!(
                    "the settings name namespace {written} and -n names {given}; add --set namespace={given}"
                )
            }
            (_, Some(given)) => wrapper["metadata"]["namespace"] = given.into(),
            (_, None) => {}
        }
        rendered.warnings.iter().for_each(|warning| terminal::warn(warning));
        Ok(wrapper)
    }

    fn request(self) -> anyhow::Result<Request> {
        if self.files.is_empty() && self.sets.is_empty() {
            ensure!(
                self.image.is_some(),
                "give a settings file with -f, or an --image and a program after --"
            );
            ensure!(!self.words.is_empty(), "name the program after --, as in `-- train.py --epochs 3`");
        }
        let read = |path: &PathBuf| {
            generator::parse(&files::text(path, MOST_SETTINGS_MEBIBYTES)?).map_err(anyhow::Error::msg)
        };
        let files = self.files.iter().map(|path| read(path).with_context(|| files::title(path)));
        let flags = [
            ("jobName", json!(self.name)),
            ("containerImage", json!(self.image)),
            ("queueName", json!(self.queue)),
            ("numPods", json!(self.pods.map(|(_, most)| most))),
            ("numGpusPerPod", json!(self.gpus)),
            ("numCpusPerPod", json!(self.cpus.as_ref().map(|size| &size.text))),
            ("totalMemoryPerPod", json!(self.memory.as_ref().map(|size| &size.text))),
            ("retryLimit", json!(self.retries)),
        ];
        let given = |(key, value): (&'static str, Option<String>)| Some((key, value?));
        let labels = [
            (names::MAX_EXEC_TIME, self.time.map(|seconds| seconds.to_string())),
            (names::PRIORITY_CLASS, self.workload_priority),
        ];
        let annotations = [
            (names::HANG_TIMEOUT, self.hang_timeout),
            (names::NOTICE, self.notice),
            (names::CHECKPOINT_INTERVAL, self.checkpoint_interval),
            (names::REQUEUE_AT_LIMIT, self.requeue.then(|| "true".into())),
            (names::PREEMPTIBLE, self.preemptible.then(|| "true".into())),
        ];
        let mut words = self.words;
        Ok(Request {
            files: files.collect::<anyhow::Result<_>>()?,
            sets: self.sets,
            flags: flags.into_iter().filter(|(_, v)| !v.is_null()).map(|(key, v)| (key.into(), v)).collect(),
            fallback_name: fresh_name(&words),
            priority: self.priority,
            fewest_pods: self.pods.and_then(|(fewest, _)| fewest).map(i32::unsigned_abs),
            variables: self.env,
            claims: self.volumes,
            labels: labels.into_iter().filter_map(given).collect(),
            annotations: annotations.into_iter().filter_map(given).collect(),
            code: self.code.map(|folder| ship(&folder, words.first_mut())).transpose()?,
            words,
        })
    }
}

/// Packs the folder. A program that is named by way of the folder is renamed to its place inside it.
fn ship(folder: &Path, program: Option<&mut String>) -> anyhow::Result<generator::code::Code> {
    let (code, shipped) = shipping::pack(folder).with_context(|| format!("--code {}", folder.display()))?;
    let is_shipped = |path: &Path| shipped.iter().any(|file| file == path.strip_prefix(".").unwrap_or(path));
    if let Some(program) = program.filter(|word| word.ends_with(".py") && !is_shipped(word.as_ref())) {
        match Path::new(program).strip_prefix(folder) {
            Ok(inside) if is_shipped(inside) => *program = inside.display().to_string(),
            _ if program.starts_with('/') => {}
            _ => bail!("{program} is not among the files of --code {}", folder.display()),
        }
    }
    Ok(code)
}

fn fresh_name(words: &[String]) -> Option<String> {
    let program = words.iter().find(|word| word.ends_with(".py")).or(words.first())?;
    let stem: String = Path::new(program).file_stem()?.to_string_lossy().chars().take(36).collect();
    let ending: String =
        (0..5).filter_map(|_| fastrand::choice(*b"bcdfghjkmnpqrstvwxz2456789")).map(char::from).collect();
    generator::job_name(&format!("{stem}-{ending}")).ok()
}

fn seconds(text: &str) -> Result<i32, String> {
    let seconds = i32::try_from(scalars::span(text)?.num_seconds()).ok().filter(|seconds| *seconds > 0);
    seconds.ok_or("must be between one second and 68 years".into())
}

fn length(text: &str) -> Result<String, String> {
    seconds(text).and_then(|_| scalars::period(text))
}

/// The fewest, if a range is given, and the most.
fn pods(text: &str) -> Result<(Option<i32>, i32), String> {
    let count = |text: &str| {
        text.parse().ok().filter(|pods| *pods > 0).ok_or("expected a number from 1, or MIN:MAX such as 2:8")
    };
    let Some((fewest, most)) = text.split_once(':') else { return Ok((None, count(text)?)) };
    match (count(fewest)?, count(most)?) {
        (fewest, most) if fewest > most => {
            Err(format!("the minimum, {fewest}, is above the maximum, {most}"))
        }
        (fewest, most) => Ok((Some(fewest), most)),
    }
}

fn variable(text: &str) -> Result<(String, String), String> {
    let (name, value) = text.split_once('=').ok_or("expected NAME=VALUE")?;
    // The kubelet would expand `$(NAME)` and halve `$$`.
    let value =
        if value.contains("$(") || value.contains("$$") { value.replace('$', "$$") } else { value.into() };
    Ok((scalars::variable(name)?, value))
}

fn claim(text: &str) -> Result<(String, String), String> {
    let (claim, path) = text.split_once(':').ok_or("expected CLAIM:PATH")?;
    Ok((scalars::name(claim)?, scalars::path(path)?))
}
