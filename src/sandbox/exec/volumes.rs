//! A pod's volumes, as folders on this machine. Only what they show of the pod itself is kept up to date.

use std::collections::HashMap;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::core::v1::{self as core, Container, DownwardAPIVolumeFile, KeyToPath};

use super::environment::{Facts, Files, Variables, expand};
use super::root::Mount;

pub struct Volume {
    path: PathBuf,
    read_only: bool,
}

/// Makes each volume under `scratch`, but claims under `claims`, where they outlast the pod.
pub async fn prepare(facts: &Facts<'_>, scratch: &Path, claims: &Path) -> Result<HashMap<String, Volume>> {
    let mut volumes = HashMap::new();
    for volume in facts.pod.spec.as_ref().and_then(|spec| spec.volumes.as_deref()).unwrap_or_default() {
        let made = make(facts, volume, scratch.join("volumes").join(&volume.name), claims).await;
        volumes.insert(volume.name.clone(), made.with_context(|| format!("volume {:?}", volume.name))?);
    }
    Ok(volumes)
}

async fn make(facts: &Facts<'_>, volume: &core::Volume, folder: PathBuf, claims: &Path) -> Result<Volume> {
    if let Some(host) = &volume.host_path {
        match host.type_.as_deref() {
            Some("DirectoryOrCreate") => fs::create_dir_all(&host.path)?,
            Some("FileOrCreate") => drop(File::options().create(true).append(true).open(&host.path)?),
            _ => ensure!(Path::new(&host.path).exists(), "{} does not exist", host.path),
        }
        return Ok(Volume { path: host.path.clone().into(), read_only: false });
    }
    if let Some(claim) = &volume.persistent_volume_claim {
        let path = below(claims, &claim.claim_name)?;
        fs::create_dir_all(&path)?;
        return Ok(Volume { path, read_only: claim.read_only == Some(true) });
    }
    fs::create_dir_all(&folder)?;
    if volume.empty_dir.is_some() || volume.ephemeral.is_some() {
        return Ok(Volume { path: folder, read_only: false });
    }
    if let Some(map) = &volume.config_map {
        write(&folder, facts.config_map(&map.name, map.optional).await?, &map.items, map.default_mode)?;
    } else if let Some(secret) = &volume.secret {
        let files = facts.secret(secret.secret_name.as_deref().unwrap_or_default(), secret.optional).await?;
        write(&folder, files, &secret.items, secret.default_mode)?;
    } else if let Some(downward) = &volume.downward_api {
        write(&folder, fields(facts, &downward.items)?, &None, downward.default_mode)?;
    } else if let Some(projected) = &volume.projected {
        for source in projected.sources.iter().flatten() {
            let (files, items) = match (&source.config_map, &source.secret, &source.downward_api) {
                (Some(map), ..) => (facts.config_map(&map.name, map.optional).await?, &map.items),
                (_, Some(secret), _) => (facts.secret(&secret.name, secret.optional).await?, &secret.items),
                (.., Some(downward)) => (fields(facts, &downward.items)?, &None),
                _ => continue,
            };
            write(&folder, files, items, projected.default_mode)?;
        }
    } else {
        bail!("the sandbox does not support this kind of volume");
    }
    Ok(Volume { path: folder, read_only: true })
}

/// Writes again the files that show the pod's own fields.
pub fn refresh(facts: &Facts, volumes: &HashMap<String, Volume>) -> Result<()> {
    for volume in facts.pod.spec.iter().flat_map(|spec| &spec.volumes).flatten() {
        let Some(Volume { path, .. }) = volumes.get(&volume.name) else { continue };
        let projected = volume.projected.iter().flat_map(|projected| {
            let sources =
                projected.sources.iter().flatten().filter_map(|source| source.downward_api.as_ref());
            sources.map(|downward| (&downward.items, projected.default_mode))
        });
        let own = volume.downward_api.iter().map(|downward| (&downward.items, downward.default_mode));
        for (items, mode) in own.chain(projected) {
            write(path, fields(facts, items)?, &None, mode)?;
        }
    }
    Ok(())
}

fn fields(facts: &Facts, items: &Option<Vec<DownwardAPIVolumeFile>>) -> Result<Files> {
    let file = |item: &DownwardAPIVolumeFile| {
        let text = match (&item.field_ref, &item.resource_field_ref) {
            (Some(field), _) => facts.field(&field.field_path)?,
            (_, resource) => facts.resource(resource.as_ref().context("an item names no field")?, "")?,
        };
        Ok((item.path.clone(), text.into_bytes()))
    };
    items.iter().flatten().map(file).collect()
}

/// Writes the files that `items` picks, or all of them.
fn write(
    folder: &Path,
    files: Files,
    items: &Option<Vec<KeyToPath>>,
    default_mode: Option<i32>,
) -> Result<()> {
    let all =
        || files.keys().map(|key| KeyToPath { key: key.clone(), path: key.clone(), mode: None }).collect();
    for item in items.clone().filter(|items| !items.is_empty()).unwrap_or_else(all) {
        let Some(contents) = files.get(&item.key) else { continue };
        let path = below(folder, &item.path)?;
        let parent = path.parent().unwrap_or(folder);
        fs::create_dir_all(parent)?;
        // A reader sees the old contents or the new, never a part.
        let file = tempfile::NamedTempFile::new_in(parent)?;
        fs::write(&file, contents)?;
        fs::set_permissions(
            &file,
            Permissions::from_mode(item.mode.or(default_mode).unwrap_or(0o644).unsigned_abs()),
        )?;
        file.persist(path)?;
    }
    Ok(())
}

pub fn mounts(
    container: &Container,
    volumes: &HashMap<String, Volume>,
    variables: &Variables,
) -> Result<Vec<Mount>> {
    let mount = |mount: &core::VolumeMount| {
        let volume = volumes.get(&mount.name).with_context(|| format!("no volume {:?}", mount.name))?;
        let part =
            mount.sub_path.clone().or(mount.sub_path_expr.as_ref().map(|text| expand(text, variables)));
        let source = part.map_or(Ok(volume.path.clone()), |part| below(&volume.path, &part))?;
        if !source.exists() {
            fs::create_dir_all(&source)?;
        }
        let read_only = volume.read_only || mount.read_only == Some(true);
        Ok(Mount { source, target: mount.mount_path.clone().into(), read_only })
    };
    container.volume_mounts.iter().flatten().map(mount).collect()
}

fn below(folder: &Path, path: &str) -> Result<PathBuf> {
    let stays =
        Path::new(path).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    ensure!(stays, "{path:?} leads out of its volume");
    Ok(folder.join(path))
}
