//! Puts Weir's plugin and conflist entry on a node, and takes them off again.
//!
//! The conflist belongs to the primary CNI, so it is edited as text: every byte
//! outside Weir's own entry stays. The entry carries what is needed to undo it,
//! and so cannot get out of step with the file. A lone config is not edited at all.

pub mod binary;
mod chain;
pub mod cilium;
pub mod conf_dir;
mod config_file;
pub mod conflist;
mod drop_in;
mod error;
mod file;
mod inspect;
mod json;
mod multus;
pub mod restore;
mod setup;
mod survey;
mod wrapper;

pub use error::{ConfigError, InstallError};
pub use inspect::{ActiveConfig, Plugin, drop_ins, inspect, stale_wrappers};
pub use setup::Setup;

pub const DEFAULT_BIN_DIR: &str = "/opt/cni/bin";
pub const DEFAULT_CONF_DIR: &str = "/etc/cni/net.d";

/// The plugin's file name, and its `type` in a config.
pub const PLUGIN: &str = "weir";
/// The `type` of the stock shaper.
pub const STOCK_SHAPER: &str = "bandwidth";
