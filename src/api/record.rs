//! How every API type is read, written and described, stated once.
//!
//! Reading is lenient: a missing or `null` field takes its default. Writing leaves out `None` and
//! empty collections. A schema requires and defaults only what its type spells out.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use schemars::Schema;
use serde::{Deserialize, Deserializer};
use serde_json::json;

/// The type of a field.
pub trait Field {
    fn is_absent(&self) -> bool {
        false
    }
}

impl Field for String {}
impl Field for bool {}
impl Field for i32 {}
impl Field for i64 {}
impl Field for u32 {}
impl Field for ObjectMeta {}

impl<T> Field for Option<T> {
    fn is_absent(&self) -> bool {
        self.is_none()
    }
}

impl<T> Field for Vec<T> {
    fn is_absent(&self) -> bool {
        self.is_empty()
    }
}

impl<K, V> Field for BTreeMap<K, V> {
    fn is_absent(&self) -> bool {
        self.is_empty()
    }
}

pub fn null_as_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    from: D,
) -> Result<T, D::Error> {
    Ok(Option::deserialize(from)?.unwrap_or_default())
}

/// Marks a list whose entries server-side apply merges by these keys.
pub fn keyed(keys: &'static [&'static str]) -> impl FnMut(&mut Schema) {
    move |schema| {
        schema.insert("x-kubernetes-list-type".into(), json!("map"));
        schema.insert("x-kubernetes-list-map-keys".into(), json!(keys));
    }
}

/// Declares structs that are part of an API object.
macro_rules! records {
    ($(
        $(#[$meta:meta])*
        pub struct $name:ident { $($(#[$field_meta:meta])* pub $field:ident: $type:ty $(= $default:expr)?,)* }
    )*) => {$(
        #[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
        #[serde(default, rename_all = "camelCase")]
        #[schemars(!default)]
        $(#[$meta])*
        pub struct $name {$(
            #[serde(deserialize_with = "crate::api::record::null_as_default")]
            #[serde(skip_serializing_if = "crate::api::record::Field::is_absent")]
            $(#[$field_meta])*
            pub $field: $type,
        )*}

        impl Default for $name {
            fn default() -> Self {
                Self { $($field: crate::api::record::or_default!($($default)?),)* }
            }
        }

        impl crate::api::record::Field for $name {}
    )*};
}

macro_rules! or_default {
    () => {
        Default::default()
    };
    ($value:expr) => {
        $value
    };
}

/// Declares closed sets of strings. The first of each is its default.
macro_rules! choices {
    ($(
        $(#[$meta:meta])*
        pub enum $name:ident { $($(#[$variant_meta:meta])* $variant:ident),* $(,)? }
    )*) => {$(
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[derive(serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
        $(#[$meta])*
        pub enum $name { #[default] $($(#[$variant_meta])* $variant),* }

        impl crate::api::record::Field for $name {}
    )*};
}

/// Declares a top-level kind, given its group, version, plural and scope. It also gets `metadata`.
macro_rules! kind {
    (
        $(#[$meta:meta])*
        pub struct $name:ident($group:literal, $version:literal, $plural:literal, $scope:ident) {
            $(pub $field:ident: $type:ty,)*
        }
    ) => {
        #[derive(Clone, Debug, Default, PartialEq, serde::Deserialize, schemars::JsonSchema)]
        #[serde(default)]
        #[schemars(!default)]
        $(#[$meta])*
        pub struct $name {
            #[schemars(skip)]
            pub metadata: k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta,
            $(
                #[serde(deserialize_with = "crate::api::record::null_as_default")]
                #[serde(skip_serializing_if = "crate::api::record::Field::is_absent")]
                pub $field: $type,
            )*
        }

        impl k8s_openapi::Resource for $name {
            const API_VERSION: &'static str = concat!($group, "/", $version);
            const GROUP: &'static str = $group;
            const KIND: &'static str = stringify!($name);
            const VERSION: &'static str = $version;
            const URL_PATH_SEGMENT: &'static str = $plural;
            type Scope = k8s_openapi::$scope;
        }

        impl k8s_openapi::Metadata for $name {
            type Ty = k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

            fn metadata(&self) -> &Self::Ty {
                &self.metadata
            }

            fn metadata_mut(&mut self) -> &mut Self::Ty {
                &mut self.metadata
            }
        }

        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
                use serde::ser::SerializeMap;
                let mut map = to.serialize_map(None)?;
                map.serialize_entry("apiVersion", concat!($group, "/", $version))?;
                map.serialize_entry("kind", stringify!($name))?;
                map.serialize_entry("metadata", &self.metadata)?;
                $(if !crate::api::record::Field::is_absent(&self.$field) {
                    map.serialize_entry(stringify!($field), &self.$field)?;
                })*
                map.end()
            }
        }
    };
}

pub(super) use {choices, kind, or_default, records};
