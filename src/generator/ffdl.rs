//! An FfDL `manifest.yml`, as chart settings and the surroundings that its command expects.
//!
//! A data store's `connection` holds credentials. It is never read, so it cannot reach the job.

use serde_json::{Map, Value, json};

use super::fields::Fields;
use super::scalars;
use super::settings::{Settings, Volume};

pub const KEYS: [&str; 12] = [
    "name",
    "description",
    "version",
    "gpus",
    "gpu_type",
    "cpus",
    "learners",
    "memory",
    "storage",
    "data_stores",
    "framework",
    "evaluation_metrics",
];

/// The variables that differ between learners, or that depend on where the code is.
pub const PRELUDE: &str = r#"export LEARNER_ID=$((RANK + 1)) node_rank="$RANK" master_node="$MASTER_ADDR"
export MODEL_DIR="$PWD" PYTHONPATH="${PYTHONPATH:+$PYTHONPATH:}$PWD"
mkdir -p "$LOG_DIR" "$CHECKPOINT_DIR""#;

/// Each framework's image repository. With `custom`, the version is the whole image.
const REPOSITORIES: [(&str, &str); 8] = [
    ("pytorch", "pytorch/pytorch:"),
    ("tensorflow", "tensorflow/tensorflow:"),
    ("caffe", "bvlc/caffe:"),
    ("caffe2", "caffe2ai/caffe2:"),
    ("h2o3", "opsh2oai/h2o3-ffdl:"),
    ("horovod", "uber/horovod:"),
    ("pytorchmpi", "tomcli/pytorch:"),
    ("custom", ""),
];
const JOB_STATE: &str = "/job";

pub struct Manifest {
    /// What chart settings can express.
    pub values: Map<String, Value>,
    pub command: String,
    /// Claims, one for each bucket.
    data: Vec<String>,
    results: Vec<String>,
    pub warnings: Vec<String>,
}

#[derive(Default)]
struct Framework {
    name: String,
    image: String,
    command: String,
}

pub fn is_manifest(values: &Map<String, Value>) -> bool {
    let has = |key: &&str| values.keys().any(|written| written.eq_ignore_ascii_case(key));
    ["framework", "data_stores", "learners"].iter().any(has) && !["jobName", "containerImage"].iter().any(has)
}

impl Manifest {
    pub fn read(fields: &mut Fields) -> Self {
        let framework = fields.mapping("framework", framework).unwrap_or_default();
        if framework.name.is_empty() && fields.raw("framework").is_none_or(|value| *value == json!({})) {
            fields.refuse("framework", "is required, with a name, a version and a command");
        }
        let learners = fields.optional("learners", scalars::count).unwrap_or(1).max(1);
        let values = [
            ("jobName", json!(fields.required("name", job_name))),
            ("containerImage", json!(framework.image)),
            ("numPods", json!(learners)),
            ("numGpusPerPod", json!(fields.optional("gpus", scalars::count))),
            ("numCpusPerPod", json!(fields.optional("cpus", scalars::cpus).map(|cpus| cpus.text))),
            ("totalMemoryPerPod", json!(fields.optional("memory", memory))),
        ];
        let (data, results): (Vec<_>, Vec<_>) =
            fields.mappings("data_stores", data_store).into_iter().unzip();
        let mut warnings = Vec::new();
        warnings.extend(
            fields
                .raw("gpu_type")
                .map(|_| "gpu_type is left out; name this cluster's with --gpu-type".to_owned()),
        );
        for key in ["storage", "evaluation_metrics"] {
            warnings
                .extend(fields.raw(key).map(|_| format!("{key} has no counterpart here and is left out")));
        }
        if learners > 1 && matches!(framework.name.as_str(), "horovod" | "pytorchmpi") {
            warnings.push("the command runs once on each learner; no mpirun or ssh is set up".into());
        }
        fields.raw("description");
        fields.raw("version");
        Self {
            values: values.into_iter().map(|(key, value)| (key.into(), value)).collect(),
            command: framework.command,
            data: data.into_iter().flatten().collect(),
            results: results.into_iter().flatten().collect(),
            warnings,
        }
    }

    /// Adds the volumes and the variables that all learners share.
    pub fn furnish(&mut self, settings: &mut Settings) {
        let mut variables = Vec::new();
        let data = self.mount(&self.data, "DATA_DIR", "/mnt/data", settings, &mut variables);
        let results = self.mount(&self.results, "RESULT_DIR", "/mnt/results", settings, &mut variables);
        // Learners meet through files in this folder, so it is on shared storage if there is any.
        settings.volumes.push(match self.results.first() {
            Some(claim) => Volume {
                sub_path: Some(format!("{}/job-state", settings.name)),
                ..Volume::claim(&volume_name(claim), claim, JOB_STATE)
            },
            None => Volume::new("job-state", json!({"emptyDir": {}}), JOB_STATE),
        });
        let shared = [
            ("JOB_STATE_DIR", JOB_STATE.into()),
            ("LOG_DIR", format!("{JOB_STATE}/logs")),
            ("CHECKPOINT_DIR", format!("/mnt/results/{}/checkpoints", settings.name)),
            ("TRAINING_ID", settings.name.clone()),
            ("NUM_LEARNERS", settings.pods.to_string()),
            ("GPU_COUNT", settings.needs.gpus.to_string()),
            ("NUM_GPUS", settings.needs.gpus.to_string()),
        ];
        variables.extend(shared.map(|(name, value)| json!({"name": name, "value": value})));
        settings.env.splice(..0, variables);
        if !(self.data.is_empty() && self.results.is_empty()) {
            self.warnings.push(format!(
                "data stores become volume claims, which must exist, and their connections are left out: \
                 DATA_DIR is {data}, RESULT_DIR is {results}"
            ));
        }
    }

    /// Mounts the first claim at `path`, and later ones with a number. Says what is at `path`.
    fn mount(
        &self,
        claims: &[String],
        variable: &str,
        path: &str,
        settings: &mut Settings,
        env: &mut Vec<Value>,
    ) -> String {
        env.push(json!({"name": variable, "value": path}));
        for (index, claim) in claims.iter().enumerate() {
            let place = if index == 0 { path.into() } else { format!("{path}-{}", index + 1) };
            if index > 0 {
                env.push(json!({"name": format!("{variable}_{}", index + 1), "value": place}));
            }
            settings.volumes.push(Volume::claim(&volume_name(claim), claim, &place));
        }
        claims.first().cloned().unwrap_or_else(|| {
            let name = variable.to_lowercase().replace('_', "-");
            settings.volumes.push(Volume::new(&name, json!({"emptyDir": {}}), path));
            "an empty folder".into()
        })
    }
}

/// One volume for each claim: a pod that lists a claim twice never starts.
fn volume_name(claim: &str) -> String {
    format!("store-{}", dashed(claim, 57))
}

fn framework(fields: &mut Fields) -> Framework {
    let name = fields.required("name", |name| scalars::one_of(name, &REPOSITORIES.map(|(name, _)| name)));
    let version = if name == "custom" {
        fields.required("version", scalars::word)
    } else {
        fields.optional("version", scalars::word).unwrap_or("latest".into())
    };
    let tag = fields.optional("image_tag", scalars::word).filter(|_| name != "custom");
    let repository = REPOSITORIES.iter().find(|(known, _)| *known == name).map_or("", |(_, place)| place);
    let image = format!("{repository}{}", tag.unwrap_or(version));
    Framework { name, image, command: fields.required("command", scalars::text) }
}

/// The claims for its training data and its results.
fn data_store(fields: &mut Fields) -> (Option<String>, Option<String>) {
    for key in ["id", "type", "connection"] {
        fields.raw(key);
    }
    let bucket = |f: &mut Fields| f.required("container", |name| scalars::name(&dashed(name, 253)));
    (fields.mapping("training_data", bucket), fields.mapping("training_results", bucket))
}

/// FfDL takes any text as a name.
pub fn job_name(text: &str) -> Result<String, String> {
    let starts_well = dashed(text, 1).starts_with(|c: char| c.is_ascii_lowercase());
    let text = if starts_well { text.into() } else { format!("job-{text}") };
    Ok(dashed(&text, scalars::LONGEST_JOB_NAME))
}

/// Lower-case letters and digits, with a dash for each run of anything else.
fn dashed(text: &str, longest: usize) -> String {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let mut name = words.collect::<Vec<_>>().join("-").to_lowercase();
    name.truncate(longest);
    name.trim_end_matches('-').into()
}

/// FfDL's units ignore case, so to it `512m` is megabytes.
fn memory(text: &str) -> Result<String, String> {
    Ok(scalars::bytes(&text.replace('m', "M"))?.text)
}
