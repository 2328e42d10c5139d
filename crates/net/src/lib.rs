//! Namespaces, rtnetlink, wiring and teardown, for the plugin and the agent.
//! Everything here is synchronous, and nothing runs `ip` or `tc`.

pub mod address;
pub mod bond;
pub mod claim;
pub mod ends;
mod error;
pub mod ipam;
pub mod link;
pub mod link_record;
pub mod member;
pub mod netlink;
pub mod netns;
pub mod nsid;
pub mod presence;
pub mod receive;
pub mod route;
mod sysctl;
pub mod tc;
pub mod teardown;
pub mod veth;
pub mod wiring;

pub use error::{NetError, Result};
