//! Takes the pages of a list apart as they arrive. A page of 250 objects can be hundreds of megabytes.

use std::pin::Pin;
use std::time::Duration;

use futures::{AsyncBufRead, AsyncBufReadExt};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ListMeta;
use kube::Client;
use kube::api::ListParams;
use kube::core::Request;
use serde::Deserialize;

use super::pool::SilenceLimit;

const PAGE: u32 = 250;
const SILENCE: SilenceLimit = SilenceLimit(Duration::from_secs(40));
/// Where an item's own braces are: inside the page's, and inside the brackets of `items`.
const ITEM_DEPTH: usize = 3;

/// A list, one object at a time. It is consistent unless its parameters name a version.
pub struct Listing<'a> {
    client: &'a Client,
    collection: Request,
    params: ListParams,
    metadata_only: bool,
    body: Option<Pin<Box<dyn AsyncBufRead + Send + 'a>>>,
    page: Page,
    items: std::vec::IntoIter<Vec<u8>>,
    /// The list's resource version, once its last page has been read.
    pub version: Option<String>,
}

impl<'a> Listing<'a> {
    pub fn new(client: &'a Client, collection: Request, params: ListParams, metadata_only: bool) -> Self {
        // The API server's cache has no pages.
        let params = if params.resource_version.is_some() { params } else { params.limit(PAGE) };
        let (page, items) = (Page::default(), Vec::new().into_iter());
        Self { client, collection, params, metadata_only, body: None, page, items, version: None }
    }

    pub async fn next(&mut self) -> anyhow::Result<Option<Vec<u8>>> {
        while self.items.len() == 0 && self.version.is_none() {
            let Some(body) = &mut self.body else {
                let mut request = match self.metadata_only {
                    true => self.collection.list_metadata(&self.params)?,
                    false => self.collection.list(&self.params)?,
                };
                request.extensions_mut().insert(SILENCE);
                self.body = Some(Box::pin(self.client.request_stream(request).await?));
                continue;
            };
            let bytes = body.fill_buf().await?;
            let length = bytes.len();
            self.items = self.page.push(bytes).into_iter();
            body.consume_unpin(length);
            if length == 0 {
                let end = std::mem::take(&mut self.page).finish()?;
                self.params.continue_token = end.continue_.filter(|token| !token.is_empty());
                let is_last = self.params.continue_token.is_none();
                (self.body, self.version) = (None, is_last.then(|| end.resource_version.unwrap_or_default()));
            }
        }
        Ok(self.items.next())
    }
}

#[derive(Default)]
pub struct Page {
    /// The page without its items.
    envelope: Vec<u8>,
    item: Vec<u8>,
    depth: usize,
    in_items: bool,
    in_string: bool,
    escaped: bool,
}

impl Page {
    /// Takes the next bytes, and returns the items that they complete.
    pub fn push(&mut self, bytes: &[u8]) -> Vec<Vec<u8>> {
        let (mut items, mut from) = (Vec::new(), 0);
        for (at, byte) in bytes.iter().enumerate() {
            match byte {
                _ if self.escaped => self.escaped = false,
                b'"' => self.in_string = !self.in_string,
                b'\\' => self.escaped = true,
                b'{' | b'[' if !self.in_string => {
                    self.depth += 1;
                    if self.depth == ITEM_DEPTH - 1 {
                        self.in_items = *byte == b'[';
                    } else if self.depth == ITEM_DEPTH && self.in_items {
                        self.envelope.extend(&bytes[from..at]);
                        self.envelope.push(b'0');
                        from = at;
                    }
                }
                b'}' | b']' if !self.in_string => {
                    if self.depth == ITEM_DEPTH && self.in_items {
                        self.item.extend(&bytes[from..=at]);
                        items.push(std::mem::take(&mut self.item));
                        from = at + 1;
                    }
                    self.depth = self.depth.saturating_sub(1);
                }
                _ => {}
            }
        }
        let is_in_item = self.in_items && self.depth >= ITEM_DEPTH;
        if is_in_item { &mut self.item } else { &mut self.envelope }.extend(&bytes[from..]);
        items
    }

    /// Fails if the page was cut short.
    pub fn finish(self) -> serde_json::Result<ListMeta> {
        #[derive(Deserialize)]
        struct Envelope {
            metadata: ListMeta,
        }
        serde_json::from_slice(&self.envelope).map(|Envelope { metadata }| metadata)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ITEMS: [&str; 2] = [r#"{"a":"}]\"\\","b":[{}]}"#, r#"{"c":"é{"}"#];

    fn page() -> String {
        format!(r#"{{"items":[{}],"metadata":{{"shard":{{}},"continue":"[next"}}}}"#, ITEMS.join(","))
    }

    #[test]
    fn items_come_out_whole_wherever_the_bytes_are_cut() {
        for size in 1..=page().len() {
            let mut reader = Page::default();
            let items: Vec<_> = page().as_bytes().chunks(size).flat_map(|chunk| reader.push(chunk)).collect();
            assert_eq!(items, ITEMS.map(str::as_bytes));
            assert_eq!(reader.finish().unwrap().continue_.as_deref(), Some("[next"));
        }
    }

    #[test]
    fn a_page_that_is_cut_short_is_no_list() {
        for end in 0..page().len() {
            let mut reader = Page::default();
            reader.push(&page().as_bytes()[..end]);
            assert!(reader.finish().is_err());
        }
    }
}
