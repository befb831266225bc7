//! Where entries wait while the database is away: compressed, in Secrets of muster's own.
//!
//! They are in the cluster so that they outlive the replica, and Secrets because commands can hold tokens.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{DeleteParams, ListParams, ObjectMeta, PostParams, Preconditions};
use kube::{Api, Client, ResourceExt};

use crate::api::history::Entry;
use crate::api::watch::version_number;

const LABEL: &str = "muster.dev/history-spool";
/// A Secret is added to until it has this many bytes, so that a long outage makes few objects.
const FULL: usize = 64 << 10;
/// Leaves room in a Secret's megabyte for one that is nearly full.
const LARGEST_PIECE: usize = 768 << 10;

#[derive(Clone)]
pub struct Spool {
    secrets: Api<Secret>,
    /// The one that was last written, while it has room.
    open: Option<Secret>,
}

impl Spool {
    pub fn new(client: &Client, namespace: &str) -> Self {
        Self { secrets: Api::namespaced(client.clone(), namespace), open: None }
    }

    pub async fn add(&mut self, entries: &[Entry]) -> Result<()> {
        let mut left = vec![entries];
        while let Some(some) = left.pop() {
            let mut packer = GzEncoder::new(Vec::new(), Compression::fast());
            std::io::Write::write_all(&mut packer, &serde_json::to_vec(some)?)?;
            match packer.finish()? {
                piece if piece.len() > LARGEST_PIECE && some.len() > 1 => {
                    left.extend(some.chunks(some.len().div_ceil(2)))
                }
                piece => self.put(ByteString(piece)).await.context("cannot write a Secret")?,
            }
        }
        Ok(())
    }

    /// An update is conditional, and so is the delete that follows draining, so no piece falls between them.
    async fn put(&mut self, piece: ByteString) -> kube::Result<()> {
        let params = PostParams::default();
        let updated = match self.open.take() {
            Some(mut open) => {
                let data = open.data.get_or_insert_default();
                data.insert(format!("{}.json.gz", data.len()), piece.clone());
                self.secrets.replace(&open.name_any(), &params, &open).await.ok()
            }
            None => None,
        };
        let stored = match updated {
            Some(stored) => stored,
            None => {
                let metadata = ObjectMeta {
                    generate_name: Some("muster-history-spool-".into()),
                    labels: Some([(LABEL.into(), "true".into())].into()),
                    ..ObjectMeta::default()
                };
                let data = Some(BTreeMap::from([("0.json.gz".into(), piece)]));
                self.secrets.create(&params, &Secret { metadata, data, ..Secret::default() }).await?
            }
        };
        let size: usize = stored.data.iter().flatten().map(|(_, piece)| piece.0.len()).sum();
        self.open = (size < FULL).then_some(stored);
        Ok(())
    }

    /// In the order of their last writes, so that a job's attempts are drained no later than its end.
    pub async fn names(&self) -> Result<Vec<String>> {
        let all = self.secrets.list_metadata(&ListParams::default().labels(LABEL)).await;
        let mut all = all.context("cannot list the spooled records")?.items;
        all.sort_by_cached_key(|secret| version_number(&secret.resource_version().unwrap_or_default()));
        Ok(all.iter().map(ResourceExt::name_any).collect())
    }

    /// A Secret's entries, and the version to `remove` once they are stored. One that cannot be read is left.
    pub async fn read(&self, name: &str) -> Result<Option<(Vec<Entry>, Preconditions)>> {
        let Some(secret) = self.secrets.get_opt(name).await? else { return Ok(None) };
        let mut entries = Vec::new();
        for piece in secret.data.iter().flat_map(BTreeMap::values) {
            match serde_json::from_reader::<_, Vec<Entry>>(std::io::BufReader::new(GzDecoder::new(
                &piece.0[..],
            ))) {
                Ok(more) => entries.extend(more),
                Err(error) => {
                    tracing::warn!("the Secret {name} does not hold records of jobs, and is left: {error}");
                    return Ok(None);
                }
            }
        }
        Ok(Some((entries, Preconditions { uid: secret.uid(), resource_version: secret.resource_version() })))
    }

    /// Does nothing if more has been added since it was read.
    pub async fn remove(&self, name: &str, as_read: Preconditions) -> Result<()> {
        match self.secrets.delete(name, &DeleteParams::default().preconditions(as_read)).await {
            Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => Ok(()),
            outcome => Ok(outcome.map(drop)?),
        }
    }
}
