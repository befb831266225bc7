//! Cases that Kueue accepts or refuses, and status that it writes.
