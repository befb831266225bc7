//! The index of open nodes by free GPUs. A search is a few bit sets intersected with a pool.
//!
//! Buckets are numbered in the order in which packing prefers them: nodes without GPUs, then
//! partly used nodes from fullest to emptiest, then untouched nodes from smallest to largest.

use std::ops::Range;

use fixedbitset::FixedBitSet;

use crate::model::Amount;
use crate::scheduler::base::{Column, Id, NodeId, ONE, times_in};

/// Nodes with this many free GPUs or more share a bucket.
const TOP: usize = 16;
const PARTLY_USED: usize = 1;
const UNTOUCHED: usize = PARTLY_USED + TOP + 1;
const BUCKETS: usize = UNTOUCHED + TOP + 1;

fn level(gpus: Amount) -> usize {
    (times_in(gpus, ONE) as usize).min(TOP)
}

pub const NO_GPUS: Range<usize> = 0..PARTLY_USED;

/// The buckets of partly used nodes that may have this many free GPUs.
pub fn partly_used_buckets(gpus: Amount) -> Range<usize> {
    PARTLY_USED + level(gpus)..UNTOUCHED
}

pub fn untouched_buckets(gpus: Amount) -> Range<usize> {
    UNTOUCHED + level(gpus)..BUCKETS
}

/// Every bucket that may hold a pod with this many GPUs, tightest first.
pub fn buckets_holding(gpus: Amount) -> impl Iterator<Item = usize> {
    let without = NO_GPUS.filter(move |_| gpus == Amount::ZERO);
    without.chain(partly_used_buckets(gpus)).chain(untouched_buckets(gpus))
}

/// How many pods with this many GPUs each node of a bucket has GPUs for, if that is the same for all.
pub fn pods_in_bucket(bucket: usize, gpus: Amount) -> Option<u32> {
    let (free, each) = (bucket.checked_sub(PARTLY_USED)? % (TOP + 1), level(gpus));
    let is_exact = free < TOP && ONE * each as u32 == gpus;
    free.checked_div(each).filter(|_| is_exact).map(|pods| pods as u32)
}

pub struct FreeGpuIndex {
    buckets: [(usize, FixedBitSet); BUCKETS],
    /// Each node's bucket and free GPUs.
    places: Column<NodeId, Option<(usize, Amount)>>,
}

impl Default for FreeGpuIndex {
    fn default() -> Self {
        Self { buckets: std::array::from_fn(|_| Default::default()), places: Column::default() }
    }
}

impl FreeGpuIndex {
    /// Files a node by all its GPUs and its free ones, or takes it out.
    pub fn file(&mut self, node: NodeId, gpus: Option<(Amount, Amount)>) {
        let place = gpus.map(|(all, free)| match all {
            Amount::ZERO => (NO_GPUS.start, free),
            _ if free >= all => (UNTOUCHED + level(free), free),
            _ => (PARTLY_USED + level(free), free),
        });
        if let Some((bucket, _)) = std::mem::replace(&mut self.places[node], place) {
            self.buckets[bucket].0 -= 1;
            self.buckets[bucket].1.remove(node.index());
        }
        if let Some((bucket, _)) = place {
            self.buckets[bucket].0 += 1;
            self.buckets[bucket].1.grow_and_insert(node.index());
        }
    }

    /// The free GPUs of an open node.
    pub fn gpus_of(&self, node: NodeId) -> Option<Amount> {
        self.places[node].map(|place| place.1)
    }

    pub fn has_nodes(&self, bucket: usize) -> bool {
        self.buckets[bucket].0 > 0
    }

    pub fn nodes<'a>(&'a self, bucket: usize, pool: &'a FixedBitSet) -> impl Iterator<Item = NodeId> + 'a {
        let words = self.buckets[bucket].1.as_slice();
        let common = words.iter().zip(pool.as_slice()).map(|(ours, theirs)| ours & theirs).enumerate();
        common.filter(|(_, word)| *word != 0).flat_map(|(at, word)| {
            let rests =
                std::iter::successors(Some(word), |rest| Some(rest & (rest - 1)).filter(|rest| *rest != 0));
            rests.map(move |rest| NodeId::new(at * usize::BITS as usize + rest.trailing_zeros() as usize))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_bucket_holds_is_what_each_of_its_nodes_holds() {
        let halves = || (0..40).map(|halves| Amount::from_millis(halves * 500));
        let (mut index, node, mut known) = (FreeGpuIndex::default(), NodeId::new(0), 0);
        for (all, free) in halves().flat_map(|free| [(free, free), (free + ONE, free)]) {
            index.file(node, Some((all, free)));
            let (bucket, _) = index.places[node].unwrap();
            for (gpus, pods) in halves().filter_map(|gpus| Some((gpus, pods_in_bucket(bucket, gpus)?))) {
                assert_eq!(pods, times_in(free, gpus), "{free} of {all} free, {gpus} each");
                known += 1;
            }
        }
        assert!(known > 0);
    }
}
