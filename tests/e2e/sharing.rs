//! Kueue's quota and fair-sharing rules, end to end.
