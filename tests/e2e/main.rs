//! End-to-end tests: the built `muster` against a real control plane. docs/testing.md has a tour.

mod chaos;
mod cli;
mod dashboard;
mod gang;
mod harness;
mod sandbox;
mod training;
