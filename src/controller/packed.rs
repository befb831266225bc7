//! Keeps a job or Workload that is seldom read as compressed text, so that a deep backlog takes little memory.

use std::io::read_to_string;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, OnceLock};

use flate2::bufread::DeflateDecoder;
use flate2::{Compress, Compression, FlushCompress, Status};

use crate::api::kueue::Workload;
use crate::jobs::Job;
use crate::jobs::kinds::Adapter;

pub trait Pack: Deref + Sized {
    /// What it takes to read the text again.
    type Reader;

    fn write(&self) -> Option<(String, Self::Reader)>;
    fn read(text: &str, reader: &Self::Reader) -> Option<Self>;
}

impl Pack for Box<Workload> {
    type Reader = ();

    fn write(&self) -> Option<(String, ())> {
        Some((serde_json::to_string(self).ok()?, ()))
    }

    fn read(text: &str, (): &()) -> Option<Self> {
        serde_json::from_str(text).ok()
    }
}

impl Pack for Arc<Job> {
    type Reader = &'static dyn Adapter;

    fn write(&self) -> Option<(String, Self::Reader)> {
        Some((self.text().ok()?, self.adapter))
    }

    fn read(text: &str, adapter: &Self::Reader) -> Option<Self> {
        Job::read(*adapter, text).ok().map(Arc::new)
    }
}

/// It reads the same whether or not it has been packed.
pub struct Packed<T: Pack> {
    whole: OnceLock<T>,
    text: Option<(Box<[u8]>, T::Reader)>,
}

impl<T: Pack> From<T> for Packed<T> {
    fn from(whole: T) -> Self {
        Self { whole: whole.into(), text: None }
    }
}

impl<T: Pack> Packed<T> {
    pub fn is_packed(&self) -> bool {
        self.text.is_some()
    }

    /// One that could not be read back stays whole.
    pub fn pack_if(&mut self, packer: &mut Packer, is_idle: impl FnOnce(&T::Target) -> bool) {
        if !self.is_packed() && is_idle(self) {
            let written =
                self.whole.get().and_then(T::write).filter(|(text, reader)| T::read(text, reader).is_some());
            self.text = written.and_then(|(text, reader)| Some((packer.compress(&text)?, reader)));
        }
        self.put_away();
    }

    /// Drops what was unpacked to read it.
    pub fn put_away(&mut self) {
        if self.is_packed() {
            self.whole.take();
        }
    }

    fn whole(&self) -> &T {
        let unpack = |(bytes, reader): &(Box<[u8]>, _)| {
            T::read(&read_to_string(DeflateDecoder::new(&**bytes)).ok()?, reader)
        };
        self.whole
            .get_or_init(|| self.text.as_ref().and_then(unpack).expect("it was read back when it was packed"))
    }
}

/// Making a compressor takes longer than using it.
#[derive(Default)]
pub struct Packer(Option<Compress>);

impl Packer {
    fn compress(&mut self, text: &str) -> Option<Box<[u8]>> {
        let compressor = self.0.get_or_insert_with(|| Compress::new(Compression::new(2), false));
        compressor.reset();
        let mut bytes = Vec::with_capacity(text.len());
        let status = compressor.compress_vec(text.as_bytes(), &mut bytes, FlushCompress::Finish).ok()?;
        // Shrinking it in place would leave a gap beside each.
        (status == Status::StreamEnd).then(|| bytes.as_slice().into())
    }
}

impl<T: Pack> Deref for Packed<T> {
    type Target = T::Target;

    fn deref(&self) -> &T::Target {
        self.whole()
    }
}

impl DerefMut for Packed<Box<Workload>> {
    fn deref_mut(&mut self) -> &mut Workload {
        self.whole();
        self.text = None;
        self.whole.get_mut().expect("it has just been unpacked")
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_packed_workload_reads_the_same_and_keeps_an_edit() {
        let sets = json!([{"name": "main", "count": 2, "template": {"spec": {"unknown": [1.5, null]}}}]);
        let text = json!({"metadata": {"name": "é", "resourceVersion": "7"}, "spec": {"podSets": sets}});
        let workload: Workload = serde_json::from_str(&text.to_string()).unwrap();
        let mut packed = Packed::from(Box::new(workload.clone()));
        packed.pack_if(&mut Packer::default(), |_| true);
        assert!(packed.whole.get().is_none() && *packed == workload);
        packed.spec.priority = Some(3);
        packed.put_away();
        assert_eq!(packed.spec.priority, Some(3));
    }
}
