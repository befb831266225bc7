//! Reading what `-f` names, with a limit on how much.

use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use serde_json::Value;

use super::terminal::warn;
use crate::api::config::Config;

const LARGEST_DUMP_MIB: u64 = 512;

/// How messages name a file.
pub fn title(path: &Path) -> String {
    if path == "-" { "standard input".into() } else { path.display().to_string() }
}

/// The text of a file, or of standard input for `-`.
pub fn text(path: &Path, most_mebibytes: u64) -> anyhow::Result<String> {
    String::from_utf8(bytes(path, most_mebibytes)?)
        .map_err(|_| anyhow!("it is not UTF-8 text; save it with that encoding"))
}

fn bytes(path: &Path, most_mebibytes: u64) -> anyhow::Result<Vec<u8>> {
    let source: Box<dyn Read> =
        if path == "-" { Box::new(io::stdin()) } else { Box::new(fs::File::open(path)?) };
    let mut bytes = Vec::new();
    source.take((most_mebibytes << 20) + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= most_mebibytes << 20,
        "it is larger than the limit of {most_mebibytes} MiB"
    );
    Ok(bytes)
}

/// The text of a large file that a program wrote. Spreadsheets and PowerShell also write UTF-16.
pub fn dump(path: &Path) -> anyhow::Result<String> {
    let bytes = bytes(path, LARGEST_DUMP_MIB).with_context(|| format!("cannot read {}", title(path)))?;
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

/// The controller's configuration in a file, or else the default.
pub fn config(path: Option<&Path>) -> anyhow::Result<Config> {
    let Some(path) = path else { return Ok(Config::default()) };
    let (config, warnings) = Config::parse(&dump(path)?).map_err(|why| anyhow!("{}: {why}", title(path)))?;
    warnings.iter().chain(&crate::jobs::kinds::framework_warnings(&config)).for_each(|warning| warn(warning));
    Ok(config)
}

/// The Kubernetes objects in a file, or in each file of a folder.
pub fn objects(place: &Path) -> anyhow::Result<Vec<(PathBuf, Vec<Value>)>> {
    let read = |path: PathBuf| {
        let documents =
            crate::yaml::documents(&dump(&path)?).map_err(|why| anyhow!("{}: {why}", title(&path)))?;
        Ok((path, crate::translate::manifests::objects(documents)))
    };
    manifests(place).with_context(|| title(place))?.into_iter().map(read).collect()
}

/// The path itself, or the YAML and JSON files directly in it.
fn manifests(path: &Path) -> io::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let mut files = fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    files.retain(|file| {
        ["yaml", "yml", "json"].map(|ending| Some(ending.as_ref())).contains(&file.extension())
    });
    files.sort();
    Ok(files)
}
