//! The flags that describe a job, for `submit`, `render` and `shell`. Each stands for a settings key.

use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use serde_json::{Value, json};

use super::{files, shipping, terminal, typed};
use crate::generator::{self, Rendered, Request, Values, log_dir, placing, queueing, scalars};

const MOST_SETTINGS_MEBIBYTES: u64 = 1;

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
    #[arg(long, alias = "job-name", value_parser = scalars::job_name)]
    name: Option<String>,
    /// The container image
    #[arg(long, value_parser = scalars::word)]
    image: Option<String>,
    /// Ship this folder, less what git ignores, and run in it; at most 512 KiB once compressed
    #[arg(long, value_name = "DIR")]
    code: Option<String>,
    /// Set an environment variable
    #[arg(short, long = "env", value_name = "NAME=VALUE", value_parser = variable)]
    env: Vec<(String, String)>,
    /// Mount a persistent volume claim; add `:ro` to only read it
    #[arg(long = "volume", value_name = "CLAIM:PATH", value_parser = claim)]
    volumes: Vec<(String, String, bool)>,
    /// Keep each pod's whole log in this folder: a path on a --volume, or CLAIM:FOLDER
    #[arg(long, value_name = "DIR", value_parser = checked(log_dir::parse))]
    log_dir: Option<String>,

    /// The number of pods, or MIN:MAX for a job that grows into idle room and shrinks for others [default: 1]
    #[arg(long, visible_alias = "nodes", value_name = "N", value_parser = pods, help_heading = RESOURCES)]
    pods: Option<(Option<i32>, i32)>,
    /// GPUs for each pod [default: 0]
    #[arg(long, alias = "gpus-per-node", value_name = "N", value_parser = scalars::count, help_heading = RESOURCES)]
    gpus: Option<u32>,
    /// Words from a flavor's name or node labels, such as h100 or a100-80gb; or a node's LABEL=VALUE
    #[arg(long, value_name = "TYPE", value_parser = checked(placing::gpu_type), help_heading = RESOURCES)]
    gpu_type: Option<String>,
    /// CPUs for each pod [default: 1]
    #[arg(long, value_name = "N", value_parser = checked(scalars::cpus), help_heading = RESOURCES)]
    cpus: Option<String>,
    /// Memory for each pod, such as 64Gi or 64gb [default: 1Gi]
    #[arg(long, alias = "mem", value_name = "SIZE", value_parser = checked(scalars::bytes), help_heading = RESOURCES)]
    memory: Option<String>,
    /// Wait until all pods fit in one domain of this level, such as rack
    #[arg(long, value_name = "LEVEL", value_parser = placing::level, help_heading = RESOURCES)]
    topology: Option<String>,
    /// The same if there is room, and else as close together as can be
    #[arg(long, value_name = "LEVEL", value_parser = placing::level, conflicts_with = "topology", help_heading = RESOURCES)]
    prefer_topology: Option<String>,

    /// The LocalQueue [default: the cluster's default queue]
    #[arg(short, long, alias = "partition", value_parser = scalars::label_value, help_heading = QUEUEING)]
    queue: Option<String>,
    /// Stop the job once it has run this long, such as 2h30 or 1-00:00:00. Jobs with a limit can be backfilled
    #[arg(long, value_name = "DURATION", value_parser = scalars::length, help_heading = QUEUEING)]
    time: Option<String>,
    /// The pods' PriorityClass
    #[arg(long, value_name = "CLASS", value_parser = scalars::name, help_heading = QUEUEING)]
    priority: Option<String>,
    /// A WorkloadPriorityClass, which orders the queue and leaves the pods' priority alone
    #[arg(long, value_name = "CLASS", value_parser = scalars::label_value, help_heading = QUEUEING)]
    workload_priority: Option<String>,
    /// Use room that is reserved for a larger job, and give way when that job can start
    #[arg(long, help_heading = QUEUEING)]
    preemptible: bool,

    /// Run once for each index, which is in $MUSTER_ARRAY_INDEX: 0-99, 1,5,9, 0-99:4, or 0-99%10 for ten at once
    #[arg(long, value_name = "INDEXES", value_parser = queueing::array, help_heading = SWEEPS)]
    array: Option<String>,
    /// Start once all these jobs have succeeded
    #[arg(long, value_name = "JOBS", value_parser = queueing::jobs, help_heading = SWEEPS)]
    after: Vec<String>,
    /// Start once all these jobs have ended, in any way
    #[arg(long, value_name = "JOBS", value_parser = queueing::jobs, help_heading = SWEEPS)]
    after_any: Vec<String>,
    /// Start once all these jobs have failed, run out of time or been cancelled
    #[arg(long, value_name = "JOBS", value_parser = queueing::jobs, help_heading = SWEEPS)]
    after_failure: Vec<String>,

    /// At the time limit, go to the back of the queue and run again with a fresh limit
    #[arg(long, help_heading = STOPS)]
    requeue: bool,
    /// Tell the pods this long before a planned stop, in the file $MUSTER_STOP_FILE, so that they can save
    #[arg(long, value_name = "DURATION", value_parser = scalars::length, help_heading = STOPS)]
    notice: Option<String>,
    /// How often the program saves by itself. Among equals, the job that would lose least is preempted
    #[arg(long, value_name = "DURATION", value_parser = scalars::length, help_heading = STOPS)]
    checkpoint_interval: Option<String>,
    /// How often to start again after the job's own failures [default: the cluster's]
    #[arg(long, value_name = "N", value_parser = typed::number(0..=100), help_heading = STOPS)]
    retries: Option<u32>,
    /// Start again when no pod has logged for this long
    #[arg(long, value_name = "DURATION", value_parser = scalars::period, help_heading = STOPS)]
    hang_timeout: Option<String>,

    /// The program and its arguments. torchrun starts a .py file or `-m MODULE`; anything else runs once in each pod
    #[arg(last = true, value_name = "PROGRAM")]
    words: Vec<String>,
}

const RESOURCES: &str = "Resources";
const QUEUEING: &str = "Queueing";
const SWEEPS: &str = "Sweeps and chains";
const STOPS: &str = "Stops and restarts";

impl JobFlags {
    /// The AppWrapper. Warnings go to standard error.
    pub fn render(self, namespace: Option<&str>) -> anyhow::Result<Value> {
        if self.files.is_empty() && self.sets.is_empty() {
            ensure!(
                self.image.is_some(),
                "give a settings file with -f, or an --image and a program after --"
            );
            ensure!(!self.words.is_empty(), "name the program after --, as in `-- train.py --epochs 3`");
        }
        Ok(self.build(false, namespace)?.wrapper)
    }

    /// A job whose pods wait to be entered. It does not take a file's name, which the training may have.
    pub fn render_shell(mut self, namespace: Option<&str>) -> anyhow::Result<Rendered> {
        self.name = self.name.or_else(|| fresh_name("shell"));
        if self.files.is_empty() && self.sets.is_empty() {
            self.image.get_or_insert_with(|| SHELL_IMAGE.into());
        }
        let of_batch = [
            ("--log-dir", self.log_dir.is_some()),
            ("--requeue", self.requeue),
            ("--retries", self.retries.is_some()),
            ("--hang-timeout", self.hang_timeout.is_some()),
            ("--pods MIN:MAX", matches!(self.pods, Some((Some(_), _)))),
        ];
        if let Some((flag, _)) = of_batch.iter().find(|(_, is_given)| *is_given) {
            bail!("{flag} is for jobs that run by themselves, and means nothing to a shell");
        }
        let shell = self.build(true, namespace)?;
        ensure!(
            shell.wrapper["metadata"]["annotations"][crate::api::names::ARRAY].is_null(),
            "a shell cannot be an array"
        );
        Ok(shell)
    }

    fn build(self, is_shell: bool, namespace: Option<&str>) -> anyhow::Result<Rendered> {
        let heading = match self.files.as_slice() {
            [file] => files::title(file),
            _ => "the job's settings".into(),
        };
        let explain = |problems: String| match problems.contains('\n') {
            true => anyhow!("{heading}:\n  {}", problems.replace('\n', "\n  ")),
            false => anyhow!("{heading}: {problems}"),
        };
        let files = self.files.iter().map(|path| read(path).with_context(|| files::title(path)));
        let program = self.words.iter().find(|word| word.ends_with(".py")).or(self.words.first());
        let mut request = Request {
            files: files.collect::<anyhow::Result<_>>()?,
            flags: self.values(),
            fallback_name: program.and_then(|program| fresh_name(program)),
            sets: self.sets,
            variables: self.env,
            claims: self.volumes,
            words: self.words,
            code: None,
            is_shell,
        };
        if let Some((folder, mut words)) = generator::to_ship(&request).map_err(explain)? {
            request.code = Some(ship(folder.as_ref(), words.first_mut())?);
            request.words = words;
        }
        let mut rendered = generator::render(request).map_err(explain)?;
        let metadata = &mut rendered.wrapper["metadata"];
        match (metadata["namespace"].as_str(), namespace) {
            (Some(written), Some(given)) if written != given => {
                bail!(
                    "the settings name namespace {written} and -n names {given}; add --set namespace={given}"
                )
            }
            (_, Some(given)) => metadata["namespace"] = given.into(),
            (_, None) => {}
        }
        rendered.warnings.iter().for_each(|warning| terminal::warn(warning));
        Ok(rendered)
    }

    /// The flags as settings. `--env` and `--volume` are not among them, as they add to a file's lists.
    fn values(&self) -> Values {
        let joined = |jobs: &[String]| json!((!jobs.is_empty()).then(|| jobs.join(",")));
        let flags = [
            ("jobName", json!(self.name)),
            ("containerImage", json!(self.image)),
            ("codeDir", json!(self.code)),
            ("logDir", json!(self.log_dir)),
            ("numPods", json!(self.pods.map(|(_, most)| most))),
            ("numGpusPerPod", json!(self.gpus)),
            ("gpuType", json!(self.gpu_type)),
            ("numCpusPerPod", json!(self.cpus)),
            ("totalMemoryPerPod", json!(self.memory)),
            ("queueName", json!(self.queue)),
            ("timeLimit", json!(self.time)),
            ("priorityClassName", json!(self.priority)),
            ("workloadPriority", json!(self.workload_priority)),
            ("preemptible", json!(self.preemptible.then_some(true))),
            ("array", json!(self.array)),
            ("after", joined(&self.after)),
            ("afterAny", joined(&self.after_any)),
            ("afterFailure", joined(&self.after_failure)),
            ("requeueAtLimit", json!(self.requeue.then_some(true))),
            ("checkpointNotice", json!(self.notice)),
            ("checkpointInterval", json!(self.checkpoint_interval)),
            ("retryLimit", json!(self.retries)),
            ("hangTimeout", json!(self.hang_timeout)),
        ];
        let given = flags.into_iter().filter(|(_, value)| !value.is_null());
        let mut values: Values = given.map(|(key, value)| (key.into(), value)).collect();
        // These also take away what a file says instead.
        values.extend(self.pods.map(|(fewest, _)| ("minPods".into(), json!(fewest))));
        if self.topology.is_some() || self.prefer_topology.is_some() {
            values.insert("topology".into(), json!(self.topology));
            values.insert("preferTopology".into(), json!(self.prefer_topology));
        }
        values
    }
}

/// For a shell that is given neither an image nor a file.
const SHELL_IMAGE: &str = "pytorch/pytorch";

/// A file's `codeDir` is relative to the file.
fn read(path: &Path) -> anyhow::Result<Values> {
    let mut values =
        generator::parse(&files::text(path, MOST_SETTINGS_MEBIBYTES)?).map_err(anyhow::Error::msg)?;
    if let (Some(Value::String(folder)), Some(parent)) = (values.get_mut("codeDir"), path.parent())
        && !folder.is_empty()
    {
        *folder = parent.join(&*folder).display().to_string();
    }
    Ok(values)
}

/// Keeps the text of a flag, once the rule of its settings key has passed it.
fn checked<T>(rule: fn(&str) -> Result<T, String>) -> impl Fn(&str) -> Result<String, String> + Clone {
    move |text| rule(text).map(|_| text.into())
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

fn fresh_name(program: &str) -> Option<String> {
    let stem: String = Path::new(program).file_stem()?.to_string_lossy().chars().take(36).collect();
    let ending: String =
        (0..5).filter_map(|_| fastrand::choice(*b"bcdfghjkmnpqrstvwxz2456789")).map(char::from).collect();
    generator::job_name(&format!("{stem}-{ending}")).ok()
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

fn claim(text: &str) -> Result<(String, String, bool), String> {
    match text.split(':').collect::<Vec<_>>()[..] {
        [claim, path] | [claim, path, "rw"] => Ok((scalars::name(claim)?, scalars::path(path)?, false)),
        [claim, path, "ro"] => Ok((scalars::name(claim)?, scalars::path(path)?, true)),
        _ => Err("write CLAIM:PATH, or CLAIM:PATH:ro for a claim that is only read".into()),
    }
}

#[cfg(test)]
mod tests {
    use clap::{Args, Command, FromArgMatches};

    use super::*;
    use crate::generator::keys::FLAGS;

    fn command() -> Command {
        JobFlags::augment_args(Command::new("submit"))
    }

    #[test]
    fn a_claim_is_mounted_read_only_as_docker_writes_it() {
        assert!(
            render(&["--volume=data:/d:ro"])
                .to_string()
                .contains(r#""mountPath":"/d","name":"claim-0","readOnly":true"#)
        );
        assert!(claim("data:/d:z").is_err());
    }

    fn render(words: &[&str]) -> Value {
        let base = [
            "submit",
            "--set",
            "jobName=a,containerImage=i,setupCommands={ls},numGpusPerPod=1,numCpusPerPod=8,totalMemoryPerPod=9G",
        ];
        let matches = command().try_get_matches_from(base.iter().chain(words)).unwrap();
        JobFlags::from_arg_matches(&matches).unwrap().render(None).unwrap()
    }

    #[test]
    fn every_flag_has_a_settings_key_that_makes_the_same_job() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("train.py"), "").unwrap();
        let plain = render(&[]);
        for arg in
            command().get_arguments().filter(|arg| !matches!(arg.get_long(), None | Some("filename" | "set")))
        {
            for flag in arg.get_long().into_iter().chain(arg.get_all_aliases().into_iter().flatten()) {
                let (_, key) = FLAGS
                    .iter()
                    .find(|(known, _)| *known == flag)
                    .unwrap_or_else(|| panic!("--{flag} has no key"));
                let value = match arg.get_value_names().map_or("", |names| names[0].as_str()) {
                    _ if *key == "codeDir" => folder.path().to_str().unwrap(),
                    _ if *key == "logDir" => "data:logs",
                    "N" | "INDEXES" => "3",
                    "SIZE" => "8 gb",
                    "DURATION" => "2h30",
                    _ => "other",
                };
                let (typed, set) = match *key {
                    "environmentVariables" => {
                        ("--env=A=b".into(), format!("{key}[0].name=A,{key}[0].value=b"))
                    }
                    "volumes" => (
                        "--volume=a:/b".into(),
                        format!("{key}[0].name=claim-0,{key}[0].claimName=a,{key}[0].mountPath=/b"),
                    ),
                    _ if !arg.get_action().takes_values() => (format!("--{flag}"), format!("{key}=true")),
                    _ => (format!("--{flag}={value}"), format!("{key}={value}")),
                };
                assert_eq!(render(&[&typed]), render(&["--set", &set]), "{typed}");
                assert_ne!(render(&[&typed]), plain, "{typed}");
            }
        }
        assert_eq!(
            render(&["--pods=2:4", "--", "a", "b"]),
            render(&["--set", "minPods=2,numPods=4,command={a,b}"])
        );
    }

    #[test]
    fn a_files_code_is_found_beside_it() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::create_dir(folder.path().join("src")).unwrap();
        std::fs::write(folder.path().join("src/train.py"), "").unwrap();
        let file = folder.path().join("job.yaml");
        std::fs::write(&file, "codeDir: src\ncommand: [train.py]").unwrap();
        assert_eq!(
            render(&["-f", file.to_str().unwrap()])["spec"]["components"][0]["template"]["kind"],
            "ConfigMap"
        );
    }
}
