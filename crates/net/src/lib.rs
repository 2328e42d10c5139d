//! Namespaces, netlink and traffic control. Everything here is synchronous, and
//! nothing runs `ip`, `tc` or `nft`.

pub mod address;
pub mod changes;
mod error;
pub mod ifb;
pub mod link;
pub mod multicast;
pub mod neighbour;
pub mod netlink;
pub mod netns;
pub mod nftables;
pub mod nsid;
pub mod packet_socket;
pub mod peer;
pub mod route;
pub mod stats;
pub mod sysctl;
pub mod sysfs;
pub mod taps;
pub mod tc;
pub mod watch;

pub use error::{NetError, Result};
