//! Small typed indexes, and the tables that hand them out. Every index is reused once removed.

use std::borrow::Borrow;
use std::hash::Hash;
use std::marker::PhantomData;
use std::ops::{Index, IndexMut};

use rustc_hash::FxHashMap;
use slab::Slab;

pub trait Id: Copy {
    fn new(index: usize) -> Self;
    fn index(self) -> usize;
}

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident),* $(,)?) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(u32);

        impl Id for $name {
            fn new(index: usize) -> Self {
                Self(index as u32)
            }

            fn index(self) -> usize {
                self.0 as usize
            }
        }
    )*};
}

ids! {
    WorkloadKey, ClassId, LocalId, NodeId, UsageId, PoolId, GroupsId,
    ConditionId, FlavorId, ResourceId, PortId, TermId, ClaimsId, DeviceId, VolumeId, SourceId,
    /// A ClusterQueue, or a cohort where the text says so. Both own quota.
    OwnerId,
}

impl WorkloadKey {
    pub const LAST: Self = Self(u32::MAX);
}

impl ResourceId {
    pub const FIRST: Self = Self(0);
}

/// Values that are found by key once and by index from then on.
pub struct Table<I, K, V> {
    ids: FxHashMap<K, I>,
    rows: Slab<(K, V)>,
}

impl<I, K, V> Default for Table<I, K, V> {
    fn default() -> Self {
        Self { ids: FxHashMap::default(), rows: Slab::new() }
    }
}

impl<I: Id, K: Hash + Eq + Clone, V> Table<I, K, V> {
    pub fn find<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Option<I>
    where
        K: Borrow<Q>,
    {
        self.ids.get(key).copied()
    }

    pub fn intern(&mut self, key: &K, make: impl FnOnce() -> V) -> I {
        self.find(key).unwrap_or_else(|| {
            let id = I::new(self.rows.insert((key.clone(), make())));
            self.ids.insert(key.clone(), id);
            id
        })
    }

    pub fn remove(&mut self, id: I) -> V {
        let (key, value) = self.rows.remove(id.index());
        self.ids.remove(&key);
        value
    }

    /// Returns whether any row went.
    pub fn retain(&mut self, keep: impl Fn(I, &V) -> bool) -> bool {
        let gone: Vec<_> = self.iter().filter(|(id, _, value)| !keep(*id, value)).map(|row| row.0).collect();
        gone.iter().for_each(|&id| drop(self.remove(id)));
        !gone.is_empty()
    }

    pub fn key(&self, id: I) -> &K {
        &self.rows[id.index()].0
    }

    pub fn get(&self, id: I) -> Option<&V> {
        self.rows.get(id.index()).map(|(_, value)| value)
    }

    pub fn iter(&self) -> impl Iterator<Item = (I, &K, &V)> {
        self.rows.iter().map(|(index, (key, value))| (I::new(index), key, value))
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (I, &K, &mut V)> {
        self.rows.iter_mut().map(|(index, (key, value))| (I::new(index), &*key, value))
    }

    pub fn ids(&self) -> Vec<I> {
        self.iter().map(|(id, ..)| id).collect()
    }

    /// The index that the next new key gets.
    pub fn next_id(&self) -> I {
        I::new(self.rows.vacant_key())
    }
}

impl<I: Id, K, V> Index<I> for Table<I, K, V> {
    type Output = V;
    fn index(&self, id: I) -> &V {
        &self.rows[id.index()].1
    }
}

impl<I: Id, K, V> IndexMut<I> for Table<I, K, V> {
    fn index_mut(&mut self, id: I) -> &mut V {
        &mut self.rows[id.index()].1
    }
}

/// What one part keeps for each row of another part's table. It is the default until it is written.
#[derive(Default)]
pub struct Column<I, V> {
    rows: Vec<V>,
    blank: V,
    id: PhantomData<I>,
}

impl<I: Id, V: PartialEq> PartialEq for Column<I, V> {
    fn eq(&self, other: &Self) -> bool {
        (0..self.rows.len().max(other.rows.len())).map(I::new).all(|id| self[id] == other[id])
    }
}

impl<I: Id, V> Index<I> for Column<I, V> {
    type Output = V;
    fn index(&self, id: I) -> &V {
        self.rows.get(id.index()).unwrap_or(&self.blank)
    }
}

impl<I: Id, V: Default> IndexMut<I> for Column<I, V> {
    fn index_mut(&mut self, id: I) -> &mut V {
        if self.rows.len() <= id.index() {
            self.rows.resize_with(id.index() + 1, V::default);
        }
        &mut self.rows[id.index()]
    }
}

/// The values in order, each once.
pub fn sorted<T: Ord>(values: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut values = Vec::from_iter(values);
    values.sort_unstable();
    values.dedup();
    values
}

/// The groups that ties make of these positions, in the order of their first members.
pub fn connected(mut rest: Vec<usize>, tied: impl Fn(usize, usize) -> bool) -> Vec<Vec<usize>> {
    let mut groups = Vec::new();
    while !rest.is_empty() {
        let mut group = vec![rest.remove(0)];
        while let Some(at) = rest.iter().position(|&other| group.iter().any(|&member| tied(member, other))) {
            group.push(rest.remove(at));
        }
        groups.push(group);
    }
    groups
}
