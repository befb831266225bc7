//! End-to-end tests: the built `muster` against a real control plane. docs/testing.md has a tour.

mod chaos;
mod cli;
mod clients;
mod connections;
mod controller;
mod dashboard;
mod door;
mod faults;
mod gang;
mod harness;
mod install;
mod kubelet;
mod migration;
mod monitoring;
mod placement;
mod pytorchjob;
mod quota;
mod sandbox;
mod sharing;
mod showing;
mod training;
mod unwrapped;
mod wrapped_kinds;
