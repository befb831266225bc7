//! Jobs that grow and shrink without a restart.
