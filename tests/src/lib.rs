//! Weir's test rig and end-to-end tests.
