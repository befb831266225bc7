//! Field types for decoding Kubernetes objects with few allocations.
//!
//! All of them read `null` as empty, as the API server does.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt;
use std::ops::Deref;

use rustc_hash::FxHashSet;
use serde::de::{self, Deserialize, Deserializer, Visitor};

use crate::api::{Quantity, quantity};
use crate::model::{Amount, Name, Resources, Time};

/// Declares structs that name only the fields that muster reads. Any of them may be absent.
macro_rules! partial {
    ($($(#[$meta:meta])* $visibility:vis struct $name:ident $fields:tt)*) => {$(
        $(#[$meta])*
        #[derive(Clone, Debug, Default, PartialEq, serde::Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        $visibility struct $name $fields
    )*};
}
pub(super) use partial;

/// Text that many objects repeat, such as a namespace or a resource name. Equal words share memory.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Word(pub Name);

/// Forgetting the words now and then bounds the table, and costs only a second copy of those in use.
const MOST_WORDS: usize = 7000;

thread_local! {
    static WORDS: RefCell<FxHashSet<Name>> = RefCell::default();
}

impl From<&str> for Word {
    fn from(text: &str) -> Self {
        WORDS.with_borrow_mut(|words| {
            if let Some(known) = words.get(text) {
                return Self(known.clone());
            }
            if words.len() >= MOST_WORDS {
                words.clear();
            }
            let word = Name::from(text);
            words.insert(word.clone());
            Self(word)
        })
    }
}

impl Word {
    pub fn if_set(self) -> Option<Name> {
        Some(self.0).filter(|text| !text.is_empty())
    }
}

impl Deref for Word {
    type Target = str;
    fn deref(&self) -> &str {
        &self.0
    }
}

impl<'de> Deserialize<'de> for Word {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Text;
        impl Visitor<'_> for Text {
            type Value = Word;
            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a string")
            }
            fn visit_str<E>(self, text: &str) -> Result<Word, E> {
                Ok(text.into())
            }
            fn visit_unit<E>(self) -> Result<Word, E> {
                Ok(Word::default())
            }
        }
        deserializer.deserialize_any(Text)
    }
}

/// A value that is its default when absent or `null`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct OrEmpty<T>(pub T);

pub type List<T> = OrEmpty<Vec<T>>;

impl<T> Deref for OrEmpty<T> {
    type Target = T;
    fn deref(&self) -> &T {
        &self.0
    }
}

impl<'de, T: Deserialize<'de> + Default> Deserialize<'de> for OrEmpty<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self(Option::deserialize(deserializer)?.unwrap_or_default()))
    }
}

partial! {
    /// Of a pod or a node. `api::conditions` has the conditions that muster writes.
    pub struct Condition {
        pub r#type: Word,
        status: Word,
        pub reason: Word,
        pub message: OrEmpty<String>,
        pub last_transition_time: Option<Time>,
    }
}

pub type Conditions = List<Condition>;

impl Conditions {
    pub fn find(&self, kind: &str) -> Option<&Condition> {
        self.iter().find(|condition| &*condition.r#type == kind)
    }
}

impl Condition {
    pub fn holds(&self) -> bool {
        &*self.status == "True"
    }
}

/// A resource list as written. Unlike `Resources` it keeps zeros, which stop a default from applying.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Quantities(Vec<(Name, Amount)>);

impl Quantities {
    pub fn get(&self, resource: &str) -> Option<Amount> {
        self.iter().find(|(name, _)| ***name == *resource).map(|(_, amount)| amount)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Name, Amount)> {
        self.0.iter().map(|(name, amount)| (name, *amount))
    }

    /// Adds the defaults of the resources that are not listed yet.
    pub fn fill<'a>(&mut self, defaults: impl Iterator<Item = (&'a Name, Amount)>) {
        for (name, amount) in defaults {
            if self.get(name).is_none() {
                self.0.push((name.clone(), amount));
            }
        }
    }

    pub fn resources(&self) -> Resources {
        self.0.iter().cloned().collect()
    }
}

impl<'de> Deserialize<'de> for Quantities {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let OrEmpty::<BTreeMap<Word, Parsed>>(entries) = OrEmpty::deserialize(deserializer)?;
        Ok(Self(entries.into_iter().map(|(Word(name), Parsed(amount))| (name, amount)).collect()))
    }
}

struct Parsed(Amount);

impl<'de> Deserialize<'de> for Parsed {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let written = Option::<Quantity>::deserialize(deserializer)?;
        written.map_or(Ok(Amount::ZERO), |it| quantity::parse(&it.0)).map(Self).map_err(de::Error::custom)
    }
}
