//! Counting packets with nftables, apart from anything that Weir counts.

use anyhow::{Context, Result, ensure};

use crate::{ns::Ns, wait::eventually};

pub struct PacketCounter<'a> {
    ns: &'a Ns,
    table: String,
}

impl<'a> PacketCounter<'a> {
    /// Counts what matches `rule` at `hook`, from zero. `table` is a family and a name.
    pub fn add(ns: &'a Ns, table: &str, hook: &str, rule: &str) -> Result<Self> {
        let chain = format!("chain c {{ type filter hook {hook} priority 0; {rule} counter; }}");
        ns.nft(&format!("add table {table}\ndelete table {table}\ntable {table} {{ {chain}; }}"))?;
        Ok(Self { ns, table: table.to_owned() })
    }

    pub fn count(&self) -> Result<u64> {
        let listing = self.ns.nft(&format!("list table {}", self.table))?;
        let (_, rest) = listing.split_once("counter packets ").context("no counter")?;
        Ok(rest.split(' ').next().unwrap_or_default().parse()?)
    }

    pub fn reaches(&self, count: u64) -> Result<()> {
        eventually(&format!("{} has counted {count}", self.table), || {
            ensure!(self.count()? >= count, "{} so far", self.count()?);
            Ok(())
        })
    }
}
