//! Namespaces, rtnetlink and traffic control. Everything here is synchronous, and
//! nothing runs `ip` or `tc`.

pub mod address;
pub mod changes;
mod error;
pub mod link;
pub mod multicast;
pub mod netlink;
pub mod netns;
pub mod nsid;
pub mod packet_socket;
pub mod peer;
pub mod route;
pub mod sysctl;
pub mod sysfs;
pub mod tc;
pub mod watch;

pub use error::{NetError, Result};
