//! Reading what `-f` and `--code` name, with a limit on how much.

use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use glob::{MatchOptions, Pattern};
use serde_json::Value;
use walkdir::WalkDir;

use super::terminal::warn;
use crate::api::config::Config;
use crate::generator::code::{self, Code};

const LARGEST_DUMP_MIB: u64 = 512;
/// Left out of shipped code unless an ignore file says otherwise.
const USUALLY_IGNORED: &str = ".*\n__pycache__/\nvenv/\nnode_modules/";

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
    warnings.iter().for_each(|warning| warn(warning));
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

/// Packs a folder or one file, less hidden files and what `.gitignore` and `.musterignore` list.
pub fn code(place: &Path) -> anyhow::Result<(Code, Vec<PathBuf>)> {
    let top = place.canonicalize()?;
    let root = top.parent().filter(|_| top.is_file()).unwrap_or(&top);
    let ignored = Ignored::read(&top)?;
    let walk = WalkDir::new(&top).sort_by_file_name().into_iter().filter_entry(|entry| {
        let path = entry.path().strip_prefix(root).unwrap_or(entry.path());
        entry.depth() == 0 || !ignored.covers(path, entry.file_type().is_dir())
    });
    let (mut files, mut size) = (Vec::new(), 0_u64);
    for entry in walk {
        let entry = entry?;
        let path = entry.path().strip_prefix(root)?;
        if entry.file_type().is_dir() {
            continue;
        }
        // A link may lead to something private, such as a key in the home folder.
        if !entry.path().canonicalize().is_ok_and(|target| target.starts_with(root) && target.is_file()) {
            warn(&format!("{} is left out: it is not a file inside the folder", path.display()));
            continue;
        }
        let metadata = entry.path().metadata()?;
        size = size.saturating_add(metadata.len());
        ensure!(
            size <= code::MOST_UNPACKED && files.len() < code::MOST_FILES,
            "{} takes it past the limit of {} MiB and {} files ({} KiB once packed). {}",
            path.display(),
            code::MOST_UNPACKED >> 20,
            code::MOST_FILES,
            code::MOST_PACKED >> 10,
            Code::ADVICE,
        );
        let content = fs::read(entry.path()).with_context(|| path.display().to_string())?;
        files.push(code::File { path: path.into(), executable: is_executable(&metadata), content });
    }
    ensure!(!files.is_empty(), "it has no files to ship");
    let code = Code::pack(&files).map_err(anyhow::Error::msg)?;
    Ok((code, files.into_iter().map(|file| file.path).collect()))
}

/// The rules of the ignore files at the top of a folder. The last rule that matches decides.
struct Ignored(Vec<Rule>);

struct Rule {
    pattern: Pattern,
    folders_only: bool,
    keeps: bool,
}

impl Ignored {
    fn read(folder: &Path) -> anyhow::Result<Self> {
        let mut texts = vec![USUALLY_IGNORED.to_owned()];
        for file in [".gitignore", ".musterignore"].map(|name| folder.join(name)) {
            if file.is_file() {
                texts.push(text(&file, 1).with_context(|| title(&file))?);
            }
        }
        let lines = texts.iter().flat_map(|text| text.trim_start_matches('\u{feff}').lines()).map(str::trim);
        let rules = lines.filter(|line| !line.is_empty() && !line.starts_with('#')).map(|line| {
            let path = line.trim_start_matches('!').trim_end_matches('/');
            let anywhere = if path.contains('/') { "" } else { "**/" };
            let glob = format!("{anywhere}{}", path.trim_start_matches("./").trim_start_matches('/'));
            // Git reads a `**` that is not a whole folder as `*`.
            let pattern = Pattern::new(&glob)
                .or_else(|_| Pattern::new(&format!("{anywhere}{}", path.replace("**", "*"))));
            let pattern = pattern.with_context(|| format!("the ignore rule {line}"))?;
            Ok(Rule { pattern, folders_only: line.ends_with('/'), keeps: line.starts_with('!') })
        });
        rules.collect::<anyhow::Result<_>>().map(Self)
    }

    fn covers(&self, path: &Path, is_folder: bool) -> bool {
        let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
        let matches =
            |rule: &&Rule| (is_folder || !rule.folders_only) && rule.pattern.matches_path_with(path, options);
        self.0.iter().rfind(matches).is_some_and(|rule| !rule.keeps)
    }
}

#[cfg(unix)]
fn is_executable(metadata: &fs::Metadata) -> bool {
    std::os::unix::fs::PermissionsExt::mode(&metadata.permissions()) & 0o100 != 0
}

#[cfg(not(unix))]
fn is_executable(_: &fs::Metadata) -> bool {
    true
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    fn folder(files: &[(&str, &[u8])]) -> tempfile::TempDir {
        let folder = tempfile::tempdir().unwrap();
        for (path, content) in files {
            let path = folder.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
        }
        folder
    }

    #[test]
    fn ignored_hidden_and_outside_files_are_not_shipped() {
        let outside = folder(&[("key", b"secret")]);
        let folder = folder(&[
            ("train.py", b""),
            ("lib/model.py", b""),
            ("lib/__pycache__/model.pyc", b""),
            (".env", b"TOKEN=1"),
            (".gitignore", b"runs/\n"),
            (".musterignore", b"*.pt\r\n!/lib/small.pt\r\n"),
            ("lib/small.pt", b""),
            ("runs/log", b""),
            ("weights.pt", b""),
        ]);
        std::os::unix::fs::symlink(outside.path().join("key"), folder.path().join("key")).unwrap();
        std::os::unix::fs::symlink("train.py", folder.path().join("main.py")).unwrap();
        assert_eq!(
            code(folder.path()).unwrap().1,
            ["lib/model.py", "lib/small.pt", "main.py", "train.py"].map(PathBuf::from)
        );
    }

    #[test]
    fn too_much_code_is_refused_with_the_file_to_blame() {
        let mut noise = vec![0; 600 << 10];
        fastrand::Rng::with_seed(1).fill(&mut noise);
        for (content, limit) in [(noise, "512 KiB"), (vec![0; 9 << 20], "8 MiB")] {
            let error =
                code(folder(&[("a.py", b""), ("data.bin", &content)]).path()).err().unwrap().to_string();
            assert!(error.contains("data.bin") && error.contains(limit), "{error}");
        }
    }
}
