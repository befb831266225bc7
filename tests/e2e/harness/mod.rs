//! What every end-to-end test starts from: `use crate::harness::*;`.
//!
//! A [`World`] is one test's own nodes, flavor and teams in a [`Cluster`], and a [`Team`] is a
//! namespace with a queue. Each of them dereferences to an [`Api`]. Objects are plain JSON.

#![allow(dead_code)]

mod api;
mod build;
mod cluster;
mod fleet;
mod history;
mod installed;
mod process;
mod team;
pub mod tools;
mod wait;
mod watch;
mod webhook;
mod world;

#[allow(unused_imports)]
pub use {
    api::*,
    build::*,
    cluster::*,
    fleet::*,
    history::*,
    installed::*,
    process::*,
    serde_json::{Value, json},
    team::*,
    wait::*,
    watch::*,
    webhook::*,
    world::*,
};
