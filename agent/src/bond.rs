//! Bonds in eBPF. Four threads share the work:
//!
//! - the controller, through [`manager`], puts programs and map entries in place;
//! - the monitor of [`failover`] chooses each bond's active member, and announces a switch;
//! - the [`worker`] does what follows a switch but may have to wait for RTNL;
//! - the [`flooder`] copies the broadcasts that the programs leave to it.

mod announce_set;
pub mod drains;
pub mod failover;
pub mod flooder;
mod frames;
mod kernel_bond;
mod listening;
mod mac_policy;
pub mod manager;
mod members;
pub mod port;
mod settings;
mod spec;
mod timer;
mod uplink;
mod worker;

use weir_api::{
    bond::BondRecord,
    names::UplinkName,
    record::{Kind, Record},
};

pub use self::uplink::restore::restore_uplinks;

pub fn wiring(record: &Record) -> Option<&BondRecord> {
    match &record.kind {
        Kind::Bonded(wiring) => Some(wiring),
        _ => None,
    }
}

pub fn uplink_of(record: &Record) -> Option<&UplinkName> {
    match wiring(record)? {
        BondRecord::Uplink { uplink, .. } => Some(uplink),
        _ => None,
    }
}
