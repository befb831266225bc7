//! Finds the control plane's programs, and fetches pinned conda-forge builds of those it lacks.
//!
//! A package's folder in the cache appears by one rename, after its checksum has passed. So an
//! interrupted download leaves nothing that a later run would trust.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{Cursor, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use rattler_conda_types::{Channel, ChannelConfig, Subdir};
use sha2::{Digest, Sha256};
use ureq::tls::{RootCerts, TlsConfig};

struct Package<'a> {
    file: &'a str,
    sha256: &'a str,
    bytes: u64,
    programs: &'a [&'a str],
}

const ETCD: Package = Package {
    file: "etcd-3.4.16-ha8f183a_0.tar.bz2",
    sha256: "0ecaf7feef2caa0eb0d9f7fb5054c40a54d269167020ec870f8697617361e8a4",
    bytes: 23_939_076,
    programs: &["etcd"],
};
const SERVERS: &[&str] = &["kube-apiserver", "kube-controller-manager", "kube-scheduler"];

/// The oldest and the newest release of Kubernetes that muster supports.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Version {
    #[value(name = "1.30")]
    V1_30,
    #[value(name = "1.34")]
    V1_34,
}

impl Version {
    fn packages(self) -> [Package<'static>; 2] {
        match self {
            Self::V1_30 => [
                Package {
                    file: "kubernetes-server-1.30.3-haa56f51_0.conda",
                    sha256: "f56586392571c56af013cdf364167ae8dc7d7ab93acc06bab90d5133f62a60f6",
                    bytes: 70_107_619,
                    programs: SERVERS,
                },
                Package {
                    file: "kubernetes-client-1.30.3-haa56f51_0.conda",
                    sha256: "88b0ac855600f255ae60a4c58a11ceee2258e520e3f9d2a90dead86ffe89f1a5",
                    bytes: 22_671_601,
                    programs: &["kubectl"],
                },
            ],
            Self::V1_34 => [
                Package {
                    file: "kubernetes-server-1.34.3-h6950dcc_0.conda",
                    sha256: "631a0431adb3dde7c9599b4dc0f8b8b2c53d2c7bb3b1dc558f66adef0024c907",
                    bytes: 62_080_794,
                    programs: SERVERS,
                },
                Package {
                    file: "kubernetes-client-1.34.3-h6950dcc_0.conda",
                    sha256: "1d64241b9bc5bd6513094543b98e19ce80918b9df392cee6e001aebaafadcc8e",
                    bytes: 26_335_888,
                    programs: &["kubectl"],
                },
            ],
        }
    }
}

/// Where each program of the control plane is, by name.
pub type Programs = HashMap<&'static str, PathBuf>;

/// muster's folder in the user's cache.
pub fn cache() -> Result<PathBuf> {
    let base = setting("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
    Ok(std::path::absolute(base.context("set HOME or XDG_CACHE_HOME")?.join("muster"))?)
}

/// Takes each program from `KUBEBUILDER_ASSETS` if it is there, and otherwise from the cache.
pub fn programs(version: Version) -> Result<Programs> {
    let assets = setting("KUBEBUILDER_ASSETS").map(std::path::absolute).transpose()?;
    if let Some(assets) = &assets {
        ensure!(assets.is_dir(), "KUBEBUILDER_ASSETS is {}, which is not a folder", assets.display());
    }
    let mut programs = Programs::new();
    for package in version.packages().iter().chain([&ETCD]) {
        for &name in package.programs {
            let given = assets.as_ref().map(|folder| folder.join(name)).filter(|given| given.is_file());
            programs.insert(name, given.map_or_else(|| cached(package, name), Ok)?);
        }
    }
    Ok(programs)
}

fn setting(variable: &str) -> Option<PathBuf> {
    std::env::var_os(variable).filter(|value| !value.is_empty()).map(PathBuf::from)
}

fn cached(package: &Package, program: &str) -> Result<PathBuf> {
    ensure!(
        cfg!(all(target_os = "linux", target_arch = "x86_64")),
        "the pinned builds are for Linux on x86-64; put {program} in the folder that KUBEBUILDER_ASSETS names"
    );
    let folder = install(package, &cache()?.join("programs"), || download(package)).with_context(|| {
        format!("cannot install {} (without a network, see KUBEBUILDER_ASSETS in --help)", package.file)
    })?;
    Ok(folder.join(program))
}

fn download(package: &Package) -> Result<impl Read + use<>> {
    let name = std::env::var("MUSTER_CONDA_CHANNEL").unwrap_or_else(|_| "conda-forge".into());
    let channel = Channel::from_str(&name, &ChannelConfig::default_with_root_dir("/".into()))?;
    let address = channel.platform_url(Subdir::Linux64).join(package.file)?;
    eprintln!("Fetching {} ({} MB), once", package.file, package.bytes / 1_000_000);
    let tls = TlsConfig::builder().unversioned_rustls_crypto_provider(crate::cluster::client::crypto());
    let agent = ureq::Agent::config_builder()
        .tls_config(tls.root_certs(RootCerts::PlatformVerifier).build())
        .timeout_connect(Some(Duration::from_secs(30)))
        .timeout_recv_response(Some(Duration::from_secs(180)))
        .timeout_recv_body(Some(Duration::from_secs(1800)))
        .build()
        .new_agent();
    Ok(agent.get(address.as_str()).call()?.into_body().into_reader())
}

fn install<R: Read>(package: &Package, cache: &Path, open: impl FnOnce() -> Result<R>) -> Result<PathBuf> {
    let folder = cache.join(package.file.trim_end_matches(".conda").trim_end_matches(".tar.bz2"));
    let is_whole = || package.programs.iter().all(|program| folder.join(program).is_file());
    if is_whole() {
        return Ok(folder);
    }
    fs::create_dir_all(cache).with_context(|| format!("cannot create {}", cache.display()))?;
    let lock = File::create(cache.join("lock"))?;
    if lock.try_lock().is_err() {
        eprintln!("Waiting for another muster to finish fetching");
        lock.lock()?;
    }
    if is_whole() {
        return Ok(folder);
    }

    let mut archive = Vec::new();
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {eta}")?;
    let bar = ProgressBar::new(package.bytes).with_style(style);
    bar.wrap_read(open()?.take(package.bytes)).read_to_end(&mut archive)?;
    bar.finish_and_clear();
    let found = sha256(&archive);
    ensure!(found == package.sha256, "the download's SHA-256 is {found}, not {}", package.sha256);

    let partial = cache.join("partial");
    super::folder::remove(&partial)?;
    fs::create_dir(&partial)?;
    unpack(package, &archive, &partial)?;
    super::folder::remove(&folder)?;
    fs::rename(partial, &folder)?;
    Ok(folder)
}

fn sha256(bytes: &[u8]) -> String {
    Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect()
}

fn unpack(package: &Package, archive: &[u8], into: &Path) -> Result<()> {
    let Some(stem) = package.file.strip_suffix(".conda") else {
        return take_programs(package, bzip2::bufread::BzDecoder::new(archive), into);
    };
    let mut zip = zip::ZipArchive::new(Cursor::new(archive))?;
    let contents = zip.by_name(&format!("pkg-{stem}.tar.zst"))?;
    let tar = ruzstd::decoding::StreamingDecoder::new_with_max_window_size(contents, 1 << 30)?;
    take_programs(package, tar, into)
}

fn take_programs(package: &Package, tar: impl Read, into: &Path) -> Result<()> {
    for entry in tar::Archive::new(tar).entries()? {
        let mut entry = entry?;
        let path = entry.path()?.into_owned();
        if let Some(program) = package.programs.iter().find(|name| path == Path::new("bin").join(name)) {
            entry.unpack(into.join(program))?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    fn with_package(test: impl FnOnce(&Package, &[u8], &Path)) {
        let mut tar = tar::Builder::new(bzip2::write::BzEncoder::new(Vec::new(), Default::default()));
        for path in ["bin/tool", "bin/other"] {
            let mut header = tar::Header::new_gnu();
            header.set_size(5);
            header.set_mode(0o755);
            tar.append_data(&mut header, path, &b"hello"[..]).unwrap();
        }
        let bytes = tar.into_inner().unwrap().finish().unwrap();
        let sha256 = &sha256(&bytes);
        let package =
            Package { file: "tool-1.tar.bz2", sha256, bytes: bytes.len() as u64, programs: &["tool"] };
        test(&package, &bytes, tempfile::tempdir().unwrap().path());
    }

    #[test]
    fn a_download_that_was_cut_short_is_refused_and_the_next_one_works() {
        with_package(|package, bytes, cache| {
            let error = install(package, cache, || Ok(&bytes[..20])).unwrap_err();
            assert!(error.to_string().contains("SHA-256"), "{error}");
            assert!(!cache.join("tool-1").exists());

            fs::create_dir_all(cache.join("partial/left-over")).unwrap();
            let folder = install(package, cache, || Ok(bytes)).unwrap();
            assert_eq!(fs::read(folder.join("tool")).unwrap(), b"hello");
            assert_eq!(fs::read_dir(folder).unwrap().count(), 1);
        });
    }

    #[test]
    fn several_first_runs_at_once_download_once() {
        with_package(|package, bytes, cache| {
            let downloads = AtomicUsize::new(0);
            let open = || {
                downloads.fetch_add(1, Ordering::Relaxed);
                Ok(bytes)
            };
            std::thread::scope(|scope| {
                for _ in 0..4 {
                    scope.spawn(|| assert!(install(package, cache, open).unwrap().join("tool").is_file()));
                }
            });
            assert_eq!(downloads.into_inner(), 1);
        });
    }
}
