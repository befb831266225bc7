//! Turns what a researcher writes into an AppWrapper around one PyTorchJob.
//!
//! The input is the settings of MLBatch's `pytorchjob-generator` chart, an FfDL manifest, or flags
//! alone. Later layers win: files in order, then `--set`, then flags. Nothing here reads a file.

pub mod code;
mod ffdl;
mod fields;
mod launch;
mod overrides;
pub mod scalars;
mod settings;
#[cfg(test)]
mod tests;
mod wrapper;

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use self::ffdl::Manifest;
pub use self::ffdl::job_name;
use self::launch::Program;
use self::settings::{Settings, Volume};

pub type Values = Map<String, Value>;

#[derive(Default)]
pub struct Request {
    pub files: Vec<Values>,
    /// The text of each `--set`.
    pub sets: Vec<String>,
    /// Chart settings that were given as flags.
    pub flags: Values,
    /// Used if nothing else names the job.
    pub fallback_name: Option<String>,
    /// Any PriorityClass, where the chart's `priority` takes three.
    pub priority: Option<String>,
    /// Makes it an elastic gang, of which `numPods` is the most.
    pub fewest_pods: Option<u32>,
    pub variables: Vec<(String, String)>,
    /// Claims and where to mount them.
    pub claims: Vec<(String, String)>,
    /// For the AppWrapper alone.
    pub labels: BTreeMap<&'static str, String>,
    pub annotations: BTreeMap<&'static str, String>,
    /// The program and its arguments, in place of the file's.
    pub words: Vec<String>,
    pub code: Option<code::Code>,
}

#[derive(Debug)]
pub struct Rendered {
    pub wrapper: Value,
    pub warnings: Vec<String>,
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

/// The error has one line for each problem.
pub fn render(request: Request) -> Result<Rendered, String> {
    let (values, mut manifest) = layer(&request)?;
    let mut settings = fields::read(&values, Settings::read)?;
    settings.priority = request.priority.or(settings.priority);
    settings.fewest_pods = request.fewest_pods;
    let variables = request.variables.iter();
    settings.env.extend(variables.map(|(name, value)| serde_json::json!({"name": name, "value": value})));
    for (claim, path) in &request.claims {
        let first = request.claims.iter().take_while(|(other, _)| other != claim).count();
        settings.volumes.push(Volume::claim(&format!("claim-{first}"), claim, path));
    }
    if let Some(manifest) = &mut manifest {
        manifest.furnish(&mut settings);
    }
    let code = request.code.map(|code| code.attach(&mut settings));
    let program = match &manifest {
        _ if !request.words.is_empty() => Program::Words(request.words),
        Some(manifest) if settings.main_program.is_none() => Program::Learner(manifest.command.clone()),
        _ => Program::Main,
    };
    if settings.fewest_pods.is_some() && matches!(program, Program::Learner(_)) {
        return Err("--pods: an FfDL command cannot be resized; name a program for torchrun after --".into());
    }
    let mut wrapper = wrapper::build(&settings, &launch::command(&settings, &program, code.is_some()), code)?;
    for (place, entries) in [("labels", request.labels), ("annotations", request.annotations)] {
        for (key, value) in entries {
            wrapper["metadata"][place][key] = value.into();
        }
    }
    let mut warnings = slips(&settings, &program);
    warnings.extend(manifest.into_iter().flat_map(|manifest| manifest.warnings));
    Ok(Rendered { wrapper, warnings })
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

/// What the chart accepts but is unlikely to be meant.
fn slips(settings: &Settings, program: &Program) -> Vec<String> {
    let needs = &settings.needs;
    let idle =
        matches!(program, Program::Main) && settings.main_program.is_none() && settings.setup.is_empty();
    let checks = [
        (idle, "the job runs nothing: it has no mainProgram and no setupCommands".into()),
        (
            needs.gpu_limit != needs.gpus,
            "Kubernetes refuses pods whose limitGpusPerPod differs from numGpusPerPod".into(),
        ),
        (
            needs.cpu_limit.amount < needs.cpus.amount || needs.memory_limit.amount < needs.memory.amount,
            "Kubernetes refuses pods whose limitCpusPerPod or limitMemoryPerPod is below the request".into(),
        ),
    ];
    checks.into_iter().filter(|(applies, _)| *applies).map(|(_, warning)| warning).collect()
}
