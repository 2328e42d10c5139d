//! Getting the tools that the other commands need.

pub mod apt;
pub mod cache;
pub mod conda;
