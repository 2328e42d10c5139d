//! Namespaces, rtnetlink, wiring and teardown, for the plugin and the agent.
//! Everything here is synchronous, and nothing runs `ip` or `tc`.

mod error;
pub mod link;
pub mod netlink;
pub mod netns;

pub use error::{NetError, Result};
