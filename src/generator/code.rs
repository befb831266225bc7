//! A small folder of code, packed to travel inside the job as a ConfigMap.

use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};

use super::settings::{Settings, Volume};

/// In base64 this stays well inside the 1.5 MiB that etcd allows the AppWrapper.
pub const MOST_PACKED: usize = 512 << 10;
/// Source code shrinks about fivefold, so more than this cannot fit and is not read.
pub const MOST_UNPACKED: u64 = 8 << 20;
pub const MOST_FILES: usize = 5000;

pub const UNPACK: &str = r#"code=`mktemp -d` && tar -xzf "$MUSTER_CODE" -C "$code" && cd "$code" || exit
export PYTHONPATH="${PYTHONPATH:+$PYTHONPATH:}${MUSTER_CODE%/*}""#;
const FOLDER: &str = "/muster/code";
const ARCHIVE: &str = "code.tar.gz";
/// muster's Python modules, which are mounted beside the archive.
const HELPERS: [(&str, &str); 2] = [
    ("muster_checkpoint.py", include_str!("../../python/muster_checkpoint.py")),
    ("muster_transformers.py", include_str!("../../python/muster_transformers.py")),
];

pub struct File {
    /// Relative to the folder.
    pub path: std::path::PathBuf,
    pub executable: bool,
    pub content: Vec<u8>,
}

/// A gzipped tar archive that fits in a job.
pub struct Code(Vec<u8>);

impl Code {
    /// Times and owners are left out, so the same files always give the same bytes.
    pub fn pack(files: &[File]) -> Result<Self, String> {
        let archive = archive(files).map_err(|error| format!("cannot pack the code: {error}"))?;
        if archive.len() <= MOST_PACKED {
            return Ok(Self(archive));
        }
        let largest = files.iter().max_by_key(|file| file.content.len());
        Err(format!(
            "the code packs to {} KiB and the limit is {} KiB; its largest file is {}. {}",
            archive.len().div_ceil(1024),
            MOST_PACKED >> 10,
            largest.map(|file| file.path.display().to_string()).unwrap_or_default(),
            Self::ADVICE,
        ))
    }

    pub const ADVICE: &str = "List what to leave out in .musterignore, and keep data on a volume.";

    /// Mounts the archive and the helpers in the pods, and returns the ConfigMap that holds them.
    pub(super) fn attach(&self, settings: &mut Settings) -> Value {
        let name = format!("{}-muster-code", settings.name);
        settings.volumes.push(Volume::new("muster-code", json!({"configMap": {"name": name}}), FOLDER));
        settings.env.push(json!({"name": "MUSTER_CODE", "value": format!("{FOLDER}/{ARCHIVE}")}));
        let helpers = HELPERS.map(|(name, text)| (name, text.as_bytes()));
        let files = helpers.into_iter().chain([(ARCHIVE, self.0.as_slice())]);
        let files: Value = files.map(|(name, bytes)| (name, BASE64_STANDARD.encode(bytes))).collect();
        json!({
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": name},
            "binaryData": files,
        })
    }
}

fn archive(files: &[File]) -> std::io::Result<Vec<u8>> {
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::default()));
    for file in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(file.content.len() as u64);
        header.set_mode(if file.executable { 0o755 } else { 0o644 });
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(tar::DETERMINISTIC_TIMESTAMP);
        archive.append_data(&mut header, &file.path, file.content.as_slice())?;
    }
    archive.into_inner()?.finish()
}
