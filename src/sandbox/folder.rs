//! The folder that one sandbox keeps its files in, and holds a lock on while it runs.
//!
//! Only the entries named here are ever removed. Logs and volume claims outlast the sandbox, until
//! the next one starts in the same folder.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

const LOCK: &str = "sandbox.lock";
const GO_WHEN_STOPPED: [&str; 4] = ["state", "bin", "kubeconfig", "controller.kubeconfig"];
const STAY_WHEN_STOPPED: [&str; 3] = ["logs", "claims", "workers"];

pub struct Folder {
    path: PathBuf,
    _lock: File,
}

impl Folder {
    /// Takes `wanted`, or else the first folder in the cache that no running sandbox has.
    pub fn take(wanted: Option<&Path>) -> Result<Self> {
        if let Some(path) = wanted {
            return Self::try_take(std::path::absolute(path)?)?
                .with_context(|| format!("another sandbox is running in {}", path.display()));
        }
        let cache = super::install::cache()?;
        let names = std::iter::once("sandbox".to_owned()).chain((2..).map(|n| format!("sandbox-{n}")));
        names
            .filter_map(|name| Self::try_take(cache.join(name)).transpose())
            .next()
            .context("no free folder")?
    }

    fn try_take(path: PathBuf) -> Result<Option<Self>> {
        fs::create_dir_all(&path).with_context(|| format!("cannot create {}", path.display()))?;
        ensure!(
            fs::read_dir(&path)?.next().is_none() || path.join(LOCK).exists(),
            "{} holds other files; give the sandbox a new or empty folder",
            path.display()
        );
        let lock = File::create(path.join(LOCK))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(None),
            other => other?,
        }
        for name in GO_WHEN_STOPPED.iter().chain(&STAY_WHEN_STOPPED) {
            remove(&path.join(name)).with_context(|| format!("cannot clear {name} in {}", path.display()))?;
        }
        for name in ["state", "bin", "logs", "claims"] {
            DirBuilder::new().mode(0o700).create(path.join(name))?;
        }
        Ok(Some(Self { path, _lock: lock }))
    }

    pub fn join(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        for name in GO_WHEN_STOPPED {
            // What cannot go now is cleared by the next sandbox.
            let _ = remove(&self.join(name));
        }
    }
}

/// Removes a file or a folder, if it exists.
pub fn remove(path: &Path) -> io::Result<()> {
    match fs::symlink_metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        _ => fs::remove_file(path),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_with_someone_elses_files_is_refused_and_left_alone() {
        let home = tempfile::tempdir().unwrap();
        fs::write(home.path().join("kubeconfig"), "precious").unwrap();
        assert!(Folder::take(Some(home.path())).err().unwrap().to_string().contains("holds other files"));
        assert_eq!(fs::read_to_string(home.path().join("kubeconfig")).unwrap(), "precious");
    }

    #[test]
    fn a_folder_serves_one_sandbox_at_a_time() {
        let place = tempfile::tempdir().unwrap();
        let first = Folder::take(Some(place.path())).unwrap();
        assert!(Folder::take(Some(place.path())).err().unwrap().to_string().contains("another sandbox"));
        assert!(first.join("state").is_dir());
    }
}
