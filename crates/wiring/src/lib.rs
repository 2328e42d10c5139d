//! Making pods' interfaces, finding them again, and taking them apart, for the
//! plugin and the agent.

pub mod addressing;
pub mod bond;
pub mod claim;
pub mod endpoint;
pub mod ipam;
pub mod link_record;
pub mod member;
pub mod presence;
pub mod queue_len;
pub mod teardown;
pub mod tso_sizing;
pub mod veth;
