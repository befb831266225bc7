//! A container's view of the files: the machine's own, with volumes mounted over them.
//!
//! Mount points such as `/data` rarely exist, and must not be made on the machine. So the root is a
//! scratch folder into which the machine's entries are bound, and likewise every folder on the way
//! to a missing mount point.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct Mount {
    pub source: PathBuf,
    pub target: PathBuf,
    pub read_only: bool,
}

/// Builds the root in the empty folder `root` and moves this process into it.
pub fn enter(root: &Path, mut mounts: Vec<Mount>, working_dir: Option<&str>) -> Result<()> {
    let working_dir = resolve(Path::new(working_dir.unwrap_or("/")));
    for mount in &mut mounts {
        mount.target = resolve(&mount.target);
    }
    mounts.sort_by(|a, b| a.target.cmp(&b.target));
    let places = mounts.iter().map(|mount| mount.target.as_path()).chain([working_dir.as_path()]);
    let missing: Vec<_> = places.filter(|place| !place.exists()).collect();
    let inside = |path: &Path| root.join(path.strip_prefix("/").unwrap_or(path));

    // Unbindable, or binding the folder that holds the root would copy the root into itself.
    mount(&["--bind", "--make-unbindable"], root, root)?;
    mirror(Path::new("/"), root, &missing)?;
    // OpenMP names files here by process ID, and those repeat between containers.
    mount(&["--types", "tmpfs"], Path::new("tmpfs"), &inside(&resolve(Path::new("/dev/shm"))))?;
    for each in &mounts {
        bind(&each.source, &inside(&each.target))?;
    }
    // Only now, since one volume may hold the mount point of another.
    for each in mounts.iter().filter(|mount| mount.read_only) {
        run(Command::new("mount").args(["--options", "remount,bind,ro"]).arg(inside(&each.target)))?;
    }
    fs::create_dir_all(inside(&working_dir))?;
    std::os::unix::fs::chroot(root)?;
    std::env::set_current_dir(&working_dir).with_context(|| format!("cannot enter {}", working_dir.display()))
}

/// The path without symbolic links, as far as it exists.
fn resolve(path: &Path) -> PathBuf {
    let path = Path::new("/").join(path);
    let resolved = |start: &Path| {
        let mut real = start.canonicalize().ok()?;
        real.extend(path.strip_prefix(start).ok()?.iter().filter(|part| *part != ".."));
        Some(real)
    };
    path.ancestors().find_map(resolved).unwrap_or(path)
}

fn mirror(from: &Path, into: &Path, missing: &[&Path]) -> Result<()> {
    // A folder that the user may not list is shown empty.
    for entry in fs::read_dir(from).into_iter().flatten().flatten() {
        let (source, target) = (entry.path(), into.join(entry.file_name()));
        if source.is_symlink() {
            std::os::unix::fs::symlink(fs::read_link(&source)?, target)?;
        } else if missing.iter().any(|path| path.starts_with(&source)) {
            fs::create_dir(&target)?;
            mirror(&source, &target, missing)?;
        } else if let Err(error) = bind(&source, &target)
            && source.exists()
        {
            return Err(error);
        }
    }
    Ok(())
}

fn bind(source: &Path, target: &Path) -> Result<()> {
    if source.is_dir() {
        fs::create_dir_all(target)?;
    } else if !target.exists() {
        fs::create_dir_all(target.parent().unwrap_or(target))?;
        File::create(target)?;
    }
    mount(&["--rbind"], source, target)
}

fn mount(flags: &[&str], source: &Path, target: &Path) -> Result<()> {
    run(Command::new("mount").args(flags).args([source, target]))
}

fn run(mount: &mut Command) -> Result<()> {
    let output = mount.arg("--no-mtab").output().context("cannot run mount")?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}
