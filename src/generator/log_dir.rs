//! Keeps all that each pod prints in a file on a volume, as well as in the pod's log.

use std::path::Path;

use serde_json::json;

use super::scalars;
use super::settings::{Settings, Volume};

/// Runs its arguments. It stays as the container's first process, because the last lines would be lost
/// if the container ended with the program. So it passes SIGTERM on, and exits as the program did. A
/// process that is left behind may keep the pipe open, and is given ten seconds.
const COPY: &str = r#"log="$MUSTER_LOG_DIR/$MUSTER_POD.attempt-${MUSTER_ATTEMPT:-1}.log"
mkdir -p "$MUSTER_LOG_DIR" && : >>"$log" && pipe=`mktemp -d`/log && mkfifo "$pipe" || exit
(trap '' TERM; exec tee -a "$log" <"$pipe") &
copier=$!
trap 'told=1; kill -TERM $program 2>/dev/null' TERM INT
"$@" >"$pipe" 2>&1 &
program=$!
[ -z "$told" ] || kill -TERM $program
while told=; wait $program; code=$?; [ "$told" ] && [ $code -gt 128 ]; do :; done
trap '' TERM INT
(sleep 10; kill -KILL $copier) >/dev/null 2>&1 &
wait $copier
exit $code
"#;
/// Where a claim is mounted if only the logs need it.
const MOUNT: &str = "/muster/logs";

#[derive(Clone)]
pub struct LogDir {
    /// If there is one, the path is within it.
    claim: Option<String>,
    path: String,
}

/// `/PATH` in the container, or `CLAIM:FOLDER`.
pub fn parse(text: &str) -> Result<LogDir, String> {
    let text = scalars::text(text.trim())?;
    let (claim, path) = match text.split_once(':') {
        _ if text.starts_with('/') => (None, text.as_str()),
        Some((claim, path)) => (Some(scalars::name(claim)?), path),
        None => return Err(format!("{text:?} is neither a path from / nor CLAIM:FOLDER")),
    };
    if path.split('/').any(|part| part == "..") {
        return Err(format!("{text:?} must not contain \"..\""));
    }
    Ok(LogDir { claim, path: path.into() })
}

impl LogDir {
    /// The command to run in place of `command`.
    pub fn attach(&self, settings: &mut Settings, command: Vec<String>) -> Result<Vec<String>, String> {
        let folder = match &self.claim {
            Some(claim) => format!("{}/{}", mount(settings, claim), self.path.trim_start_matches('/')),
            None => self.path.clone(),
        };
        let around = settings.volumes.iter().filter(|volume| Path::new(&folder).starts_with(&volume.path));
        if around.max_by_key(|volume| volume.path.len()).and_then(Volume::claim_name).is_none() {
            return Err(format!(
                "logDir: {folder} is on no volume claim, so the logs would go with the pods; mount one there, or write CLAIM:FOLDER"
            ));
        }
        settings.env.extend([
            json!({"name": "MUSTER_LOG_DIR", "value": folder.replace('$', "$$")}),
            json!({"name": "MUSTER_POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}),
        ]);
        Ok(["sh", "-c", COPY, "log-dir"].map(String::from).into_iter().chain(command).collect())
    }
}

/// Where the whole claim is mounted. A pod that lists a claim twice never starts.
fn mount(settings: &mut Settings, claim: &str) -> &'static str {
    let known = settings.volumes.iter().find(|volume| volume.claim_name() == Some(claim));
    let name = known.map_or("muster-logs".into(), |volume| volume.name.clone());
    settings.volumes.push(Volume::claim(&name, claim, MOUNT));
    MOUNT
}
