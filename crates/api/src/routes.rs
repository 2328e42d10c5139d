//! The agent's HTTP routes that answer in JSON. None changes anything.

pub const PREFIX: &str = "/v1/";
/// A [`crate::status::NodeStatus`].
pub const STATUS: &str = "/v1/status";
/// A [`crate::status::Listing`].
pub const ATTACHMENTS: &str = "/v1/attachments";
/// A [`crate::bond_status::BondListing`].
pub const BONDS: &str = "/v1/bonds";
/// A [`crate::status::ConfigStatus`].
pub const CONFIG: &str = "/v1/config";
