//! What Weir's binaries agree on: rates, names, the attachment record, the
//! node config and the agent's protocol.

pub mod annotations;
pub mod any_case;
pub mod bond;
pub mod bond_keys;
pub mod bond_status;
pub mod client;
pub mod condition;
pub mod file;
pub mod interfaces;
pub mod json;
pub mod lease;
pub mod names;
pub mod networks;
pub mod node_config;
pub mod paths;
pub mod protocol;
pub mod quantity;
pub mod rate;
pub mod record;
pub mod status;
pub mod store;
pub mod text;
