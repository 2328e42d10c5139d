//! The node's pools: which links are shared, who is in each pool, and on what terms.
//!
//! The programs do the sharing. The agent only keeps their tables, and under `htb` it copies
//! the rates that they work out.

mod bridges;
pub mod htb_rates;
mod links;
mod locals;
mod memberships;
pub mod meters;
pub mod pools;

pub use self::links::{LinkSpecs, UplinkLinks};
