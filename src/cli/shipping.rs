//! Chooses the files that `--code` ships. Nothing that git would ignore leaves the machine.

use std::collections::BTreeSet;
use std::fs;
use std::io::{Seek, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, bail, ensure};
use ignore::WalkBuilder;

use super::terminal::warn;
use crate::generator::code::{self, Code};

/// Left out, as hidden files are, unless an ignore file names them with `!`.
const USUALLY_IGNORED: [&str; 3] = ["__pycache__", "venv", "node_modules"];

/// Packs a folder or one file, and returns the paths inside the archive.
pub fn pack(place: &Path) -> anyhow::Result<(Code, Vec<PathBuf>)> {
    let top = place.canonicalize()?;
    let root = top.parent().filter(|_| top.is_file()).unwrap_or(&top);
    let chosen = choose(&top)?;
    let (mut files, mut size) = (Vec::new(), 0_u64);
    for entry in &chosen {
        let path = entry.strip_prefix(root)?;
        // A link may lead to something private: a key in the home folder, or one that is ignored.
        if !entry.canonicalize().is_ok_and(|target| chosen.contains(&target) && target.is_file()) {
            warn(&format!(
                "{} is left out: it is neither a file nor a link to a shipped one",
                path.display()
            ));
            continue;
        }
        let metadata = entry.metadata()?;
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
        let content = fs::read(entry).with_context(|| path.display().to_string())?;
        files.push(code::File { path: path.into(), executable: is_executable(&metadata), content });
    }
    ensure!(!files.is_empty(), "it has no files to ship, other than hidden and ignored ones");
    let code = Code::pack(&files).map_err(anyhow::Error::msg)?;
    Ok((code, files.into_iter().map(|file| file.path).collect()))
}

/// All that is under `top` and not ignored, but for folders.
fn choose(top: &Path) -> anyhow::Result<BTreeSet<PathBuf>> {
    let repository = top.ancestors().find(|folder| folder.join(".git").exists());
    let base = repository.or(top.ancestors().last()).unwrap_or(top).to_owned();
    let rules = |from: &Path| {
        let mut rules = WalkBuilder::new(from);
        // In a repository the rules stop at its top. Outside one, a .gitignore still means what it says.
        rules.require_git(repository.is_some()).current_dir(&base);
        rules.ignore(false).add_custom_ignore_filename(".musterignore");
        rules
    };
    // A walk never asks whether the place where it starts is ignored.
    let mut from_base = rules(&base).hidden(false).build_matchers().remove(0);
    ensure!(
        !from_base.matched(top.strip_prefix(&base)?, top.is_dir()).is_ignore(),
        "an ignore file excludes it or a folder above it; to ship it anyway, name that with `!` in a .musterignore"
    );
    let walk = rules(top)
        .filter_entry(move |entry| {
            let is_named = |path| from_base.clone().matched(path, true).is_whitelist();
            let is_clutter =
                USUALLY_IGNORED.iter().any(|name| entry.file_name() == *name) && entry.path().is_dir();
            entry.file_name() != ".git"
                && (!is_clutter || from_base.normalize(entry.path()).is_some_and(is_named))
        })
        .build();
    let mut chosen = BTreeSet::new();
    for entry in walk {
        let entry = entry?;
        if let Some(error) = entry.error() {
            bail!("cannot tell what to leave out: {error}");
        }
        if entry.file_type().is_some_and(|kind| !kind.is_dir()) {
            chosen.insert(entry.into_path());
        }
    }
    let mut own_rules = rules(&base).standard_filters(false).build_matchers().remove(0);
    for path in
        repository.map(|repository| ignored_by_git(repository, &chosen)).transpose()?.unwrap_or_default()
    {
        let mut way = path.strip_prefix(&base)?.ancestors().enumerate();
        if !way.any(|(up, step)| own_rules.matched(step, up > 0).is_whitelist()) {
            chosen.remove(&path);
        }
    }
    Ok(chosen)
}

/// Only git knows all of its configuration: included files, the repository's own, `core.ignoreCase`.
/// Nothing, if git is not installed or does not take the folder for a repository.
fn ignored_by_git(repository: &Path, paths: &BTreeSet<PathBuf>) -> anyhow::Result<Vec<PathBuf>> {
    let mut list = tempfile::tempfile()?;
    paths.iter().try_for_each(|path| write!(list, "{}\0", path.display()))?;
    list.rewind()?;
    let mut git = Command::new("git");
    git.args(["check-ignore", "--no-index", "--stdin", "-z"]).current_dir(repository).stdin(list);
    let answer = git.output().map(|output| output.stdout).unwrap_or_default();
    Ok(String::from_utf8_lossy(&answer).split_terminator('\0').map(PathBuf::from).collect())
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
    use std::os::unix::fs::symlink;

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

    fn shipped(place: &Path) -> Vec<String> {
        pack(place).unwrap().1.iter().map(|path| path.display().to_string()).collect()
    }

    #[test]
    fn ignored_hidden_and_outside_files_are_not_shipped() {
        let outside = folder(&[("key", b"secret")]);
        let folder = folder(&[
            ("train.py", b""),
            ("lib/model.py", b""),
            ("lib/__pycache__/model.pyc", b""),
            ("lib/venv/make.py", b""),
            (".env", b"TOKEN=1"),
            (".gitignore", b"runs/\n"),
            (".musterignore", b"\xef\xbb\xbf*.pt\r\n!/lib/small.pt\r\n!/lib/venv/\r\n"),
            ("lib/small.pt", b""),
            ("runs/log", b""),
            ("weights.pt", b""),
        ]);
        symlink(outside.path().join("key"), folder.path().join("key")).unwrap();
        for (target, link) in [("train.py", "main.py"), (".env", "settings"), ("runs/log", "latest")] {
            symlink(target, folder.path().join(link)).unwrap();
        }
        assert_eq!(
            shipped(folder.path()),
            ["lib/model.py", "lib/small.pt", "lib/venv/make.py", "main.py", "train.py"]
        );
        assert_eq!(shipped(&folder.path().join("train.py")), ["train.py"]);
    }

    #[test]
    fn rules_apply_from_the_top_of_the_repository_down() {
        let home = folder(&[
            (".gitignore", b"*.py\n"),
            ("repo/.git/info/exclude", b"notes.txt\n"),
            ("repo/.gitignore", b"*.pem\n/app/data/\nprivate/\n!.git\n"),
            ("repo/app/conf/.gitignore", b"secrets.yaml\n!public.pem\n"),
            ("repo/app/conf/public.pem", b""),
            ("repo/app/conf/secrets.yaml", b""),
            ("repo/app/data/rows", b""),
            ("repo/app/key.pem", b""),
            ("repo/app/notes.txt", b""),
            ("repo/app/train.py", b""),
            ("repo/private/deep/token", b""),
        ]);
        let repo = home.path().join("repo");
        assert_eq!(shipped(&repo.join("app")), ["conf/public.pem", "train.py"]);
        assert_eq!(shipped(&repo), ["app/conf/public.pem", "app/train.py"]);
        for ignored in ["private/deep", "app/key.pem"] {
            assert!(pack(&repo.join(ignored)).err().unwrap().to_string().contains("excludes it"));
        }
        fs::write(repo.join(".musterignore"), "!private/\n").unwrap();
        assert_eq!(shipped(&repo.join("private/deep")), ["token"]);
    }

    #[test]
    fn what_git_ignores_by_its_own_configuration_is_not_shipped() {
        let repo = folder(&[
            (".gitignore", b"*.PEM\n{{name}}/\nkept/\n"),
            (".musterignore", b"!kept/\n"),
            (".excludes", b"token\n"),
            ("kept/rows", b""),
            ("key.pem", b""),
            ("token", b""),
            ("train.py", b""),
            ("vendor/.git/HEAD", b""),
            ("vendor/key.PEM", b""),
            ("{{name}}/secret", b""),
        ]);
        for line in ["init -q", "config core.ignoreCase true", "config core.excludesFile .excludes"] {
            assert!(Command::new("git").args(line.split(' ')).current_dir(&repo).status().unwrap().success());
        }
        assert_eq!(shipped(repo.path()), ["kept/rows", "train.py"]);
    }

    #[test]
    fn a_rule_that_cannot_be_read_stops_the_shipping() {
        let folder = folder(&[("a.py", b""), ("lib/.gitignore", b"[z-a].pem\n")]);
        assert!(pack(folder.path()).err().unwrap().to_string().contains("lib/.gitignore: line 1"));
    }

    #[test]
    fn too_much_code_is_refused_with_the_file_to_blame() {
        let mut noise = vec![0; 600 << 10];
        fastrand::Rng::with_seed(1).fill(&mut noise);
        for (content, limit) in [(noise, "512 KiB"), (vec![0; 9 << 20], "8 MiB")] {
            let error =
                pack(folder(&[("a.py", b""), ("data.bin", &content)]).path()).err().unwrap().to_string();
            assert!(error.contains("data.bin") && error.contains(limit), "{error}");
        }
    }
}
