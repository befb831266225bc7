//! Turns what a researcher writes into an AppWrapper around one PyTorchJob.
//!
//! The input is the settings of MLBatch's `pytorchjob-generator` chart, an FfDL manifest, or flags
//! alone. Later layers win: files in order, then `--set`, then flags. Nothing here reads a file.

pub mod code;
mod ffdl;
mod fields;
pub mod keys;
mod launch;
pub mod log_dir;
mod overrides;
#[cfg(test)]
mod own_settings_tests;
pub mod placing;
pub mod queueing;
pub mod scalars;
mod settings;
mod slips;
#[cfg(test)]
mod tests;
mod wrapper;

use serde_json::{Map, Value};

use self::ffdl::Manifest;
pub use self::ffdl::job_name;
pub use self::launch::INTERACTIVE;
use self::launch::Program;
use self::settings::{Settings, Volume};
use crate::api::names;

pub type Values = Map<String, Value>;

#[derive(Default)]
pub struct Request {
    pub files: Vec<Values>,
    /// The text of each `--set`.
    pub sets: Vec<String>,
    /// Settings that were given as flags.
    pub flags: Values,
    /// Used if nothing else names the job.
    pub fallback_name: Option<String>,
    pub variables: Vec<(String, String)>,
    /// Claims, where to mount them, and whether they are only read.
    pub claims: Vec<(String, String, bool)>,
    /// The program and its arguments, in place of the file's.
    pub words: Vec<String>,
    /// What `to_ship` named.
    pub code: Option<code::Code>,
    /// The pods only wait for someone to enter them.
    pub is_shell: bool,
}

#[derive(Debug)]
pub struct Rendered {
    pub wrapper: Value,
    pub warnings: Vec<String>,
    /// The setup commands and the program. For a shell they are left for whoever enters.
    pub command: Vec<String>,
}

/// The one mapping in a settings file or manifest.
pub fn parse(text: &str) -> Result<Values, String> {
    match <[Value; 1]>::try_from(crate::yaml::as_typed(text)?) {
        Ok([Value::Object(values)]) if values.contains_key("apiVersion") && values.contains_key("kind") => {
            Err("this is a Kubernetes object, not job settings; give it to `kubectl apply`".into())
        }
        Ok([Value::Object(values)]) => Ok(values),
        Ok(_) => Err("expected `key: value` lines, with a space after each colon".into()),
        Err(documents) if documents.is_empty() => Err("it has no settings".into()),
        Err(documents) => Err(format!("it has {} YAML documents, and a job has one", documents.len())),
    }
}

/// The folder of code that the settings name, if they do, and the program that is to run in it.
pub fn to_ship(request: &Request) -> Result<Option<(String, Vec<String>)>, String> {
    let (settings, _) = settings(request)?;
    Ok(settings.code_dir.map(|folder| (folder, settings.words)))
}

/// The error has one line for each problem.
pub fn render(request: Request) -> Result<Rendered, String> {
    let (mut settings, mut manifest) = settings(&request)?;
    if let Some(manifest) = &mut manifest {
        manifest.furnish(&mut settings);
    }
    let code = request.code.map(|code| code.attach(&mut settings));
    let program = match &manifest {
        _ if !settings.words.is_empty() => Program::Words(settings.words.clone()),
        _ if request.is_shell => Program::Interactive,
        Some(manifest) if settings.main_program.is_none() => Program::Learner(manifest.command.clone()),
        _ => Program::Main,
    };
    if settings.fewest_pods.is_some() && matches!(program, Program::Learner(_)) {
        return Err("--pods: an FfDL command cannot be resized; name a program for torchrun after --".into());
    }
    let command = launch::command(&settings, &program, code.is_some());
    let of_pods = match settings.log_dir.take() {
        _ if request.is_shell => ["sh", "-c", launch::IDLE].map(String::from).into(),
        Some(folder) => folder.attach(&mut settings, command.clone())?,
        None => command.clone(),
    };
    let wrapper = wrapper::build(&settings, &of_pods, code)?;
    let mut warnings = slips::slips(&settings, &program);
    warnings.extend(manifest.into_iter().flat_map(|manifest| manifest.warnings));
    Ok(Rendered { wrapper, warnings, command })
}

fn settings(request: &Request) -> Result<(Settings, Option<Manifest>), String> {
    let (mut values, manifest) = layer(request)?;
    if request.is_shell {
        // The same file may describe the training, whose program and restarts are nothing to a shell.
        for key in ["mainProgram", "command", "minPods", "hangTimeout", "requeueAtLimit"] {
            values.remove(key);
        }
        values.insert("retryLimit".into(), 0.into());
    }
    let mut settings = fields::read(&values, Settings::read)?;
    settings.labels.extend(request.is_shell.then(|| (names::SHELL.into(), "true".into())));
    if !request.words.is_empty() {
        settings.words.clone_from(&request.words);
    }
    let variables = request.variables.iter();
    settings.env.extend(variables.map(|(name, value)| serde_json::json!({"name": name, "value": value})));
    for (claim, path, read_only) in &request.claims {
        let first = request.claims.iter().take_while(|(other, ..)| other != claim).count();
        let volume = Volume::claim(&format!("claim-{first}"), claim, path);
        settings.volumes.push(Volume { read_only: *read_only, ..volume });
    }
    Ok((settings, manifest))
}

/// All the layers as one set of chart settings, and the FfDL manifest if the first file is one.
fn layer(request: &Request) -> Result<(Values, Option<Manifest>), String> {
    let mut sets = Vec::new();
    for text in &request.sets {
        sets.extend(overrides::parse(text)?);
    }
    let mut files = request.files.iter().cloned().peekable();
    let mut manifest = None;
    if let Some(mut written) = files.next_if(ffdl::is_manifest) {
        for own in sets.extract_if(.., |set| ffdl::KEYS.contains(&set.key())) {
            own.apply(&mut written)?;
        }
        manifest = Some(fields::read(&written, Manifest::read)?);
    }
    let mut values = manifest.as_ref().map(|manifest| manifest.values.clone()).unwrap_or_default();
    if manifest.is_some() || request.files.is_empty() {
        // The chart's default names exist only on MLBatch's clusters. Leave these to the cluster.
        values.extend(["queueName", "priority"].map(|key| (key.into(), Value::Null)));
        values.insert("omitZeroRequests".into(), true.into());
    }
    if let Some(name) = &request.fallback_name {
        values.entry("jobName").or_insert(name.as_str().into());
    }
    files.for_each(|file| overrides::merge(&mut values, file));
    sets.iter().try_for_each(|set| set.apply(&mut values))?;
    overrides::merge(&mut values, request.flags.clone());
    Ok((values, manifest))
}
