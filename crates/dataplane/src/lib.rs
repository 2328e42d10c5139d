//! Weir's map layouts and per-packet decisions.
