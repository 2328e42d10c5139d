//! What Weir's binaries agree on: rates, names, the attachment record, the
//! node config and the agent's protocol.

pub mod annotations;
pub mod any_case;
pub mod bond;
pub mod bond_keys;
pub mod bond_status;
pub mod client;
pub mod condition;
pub mod controls;
pub mod file;
pub mod interfaces;
pub mod json;
pub mod lease;
pub mod names;
pub mod networks;
pub mod node_config;
pub mod paths;
pub mod peer_groups;
pub mod pool_status;
pub mod protocol;
pub mod quantity;
pub mod rate;
pub mod record;
pub mod routes;
pub mod sharing;
pub mod status;
pub mod store;
mod suggestion;
pub mod text;
pub mod traffic_policy;
#[cfg(feature = "yaml")]
mod yaml;
