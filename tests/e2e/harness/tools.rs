//! Programs that only the ignored tests need, installed once into the user's cache.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use super::{command, run};

/// The `bin` folder of an environment with these conda-forge packages. Needs `micromamba` on `PATH`.
pub fn conda(name: &str, packages: &[&str]) -> PathBuf {
    environment(name, packages, |folder| {
        let flags =
            ["create", "--quiet", "--yes", "--override-channels", "--channel", "conda-forge", "--prefix"];
        run(command("micromamba").args(flags).arg(folder).args(packages), "").ok();
    })
}

/// The `bin` folder of a Python virtual environment with these PyPI packages. Needs `python3`.
pub fn venv(name: &str, packages: &[&str]) -> PathBuf {
    venv_from(Path::new("python3"), &[], name, packages)
}

fn venv_from(python: &Path, flags: &[&str], name: &str, packages: &[&str]) -> PathBuf {
    environment(name, packages, |folder| {
        run(command(python).args(["-m", "venv"]).args(flags).arg(folder), "").ok();
        run(command(folder.join("bin/pip")).args(["install", "--quiet"]).args(packages), "").ok();
    })
}

/// A folder into which these Debian packages are unpacked, without their dependencies. Nothing is
/// installed on the system. Needs `apt-get`.
pub fn debian(name: &str, packages: &[&str]) -> PathBuf {
    let bin = environment(name, packages, |folder| {
        let downloads = tempfile::tempdir().unwrap();
        fs::create_dir_all(downloads.path().join("lists/partial")).unwrap();
        let lists = format!("-oDir::State::Lists={}", downloads.path().join("lists").display());
        for action in [&["update"], &[&["download"], packages].concat()[..]] {
            run(command("apt-get").current_dir(&downloads).arg(&lists).args(action), "").ok();
        }
        let files = fs::read_dir(&downloads).unwrap().map(|file| file.unwrap().path());
        for package in files.filter(|file| file.is_file()) {
            run(command("dpkg-deb").arg("--extract").arg(package).arg(folder), "").ok();
        }
    });
    bin.parent().unwrap().to_owned()
}

/// Has `python` and `torchrun`.
pub fn pytorch() -> PathBuf {
    conda("pytorch", &["python=3.12", "pytorch-cpu"])
}

/// Has a `python` with [`pytorch`]'s packages and Hugging Face's.
pub fn transformers() -> PathBuf {
    let packages = ["transformers==5.27.1", "accelerate==1.16.0"];
    venv_from(&pytorch().join("python"), &["--system-site-packages"], "transformers", &packages)
}

/// `PATH` with `folder` in front.
pub fn path_with(folder: &Path) -> String {
    format!("{}:{}", folder.display(), std::env::var("PATH").unwrap_or_default())
}

fn environment(name: &str, packages: &[&str], install: impl FnOnce(&Path)) -> PathBuf {
    let cache = std::env::var_os("XDG_CACHE_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
    let all = cache.unwrap_or_else(|| std::env::home_dir().unwrap().join(".cache")).join("muster/envs");
    fs::create_dir_all(&all).unwrap();
    let lock = File::create(all.join(format!("{name}.lock"))).unwrap();
    lock.lock().unwrap();
    let (folder, wanted) = (all.join(name), packages.join(" "));
    let receipt = folder.join("installed-packages");
    if fs::read_to_string(&receipt).ok() != Some(wanted.clone()) {
        if folder.exists() {
            fs::remove_dir_all(&folder).unwrap();
        }
        install(&folder);
        fs::write(receipt, wanted).unwrap();
    }
    folder.join("bin")
}
