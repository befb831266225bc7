//! muster's connections to the API server, and what other teams can do to them.
