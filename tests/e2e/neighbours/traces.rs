//! What a link has that Weir may have changed.

use weir_net::{
    link::{self, Link},
    netlink::Netlink,
    tc::{filter, qdisc},
};
use weir_tests::prelude::*;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Settings {
    pub gso_max_segs: u32,
    pub tx_queue_len: u32,
    /// The kind and handle of each, unless it is the kernel's default.
    pub root_qdisc: Option<qdisc::Qdisc>,
    pub ingress_qdisc: Option<qdisc::Qdisc>,
    pub filters: Vec<filter::Filter>,
}

impl Settings {
    pub fn of(ns: &Ns, name: &str) -> Result<Self> {
        let netlink = ns.open()?.netlink()?;
        Self::read(&netlink, &link::by_name(&netlink, name)?.context("no such link")?)
    }

    fn read(netlink: &Netlink, link: &Link) -> Result<Self> {
        Ok(Self {
            gso_max_segs: link.gso_max_segs,
            tx_queue_len: link.tx_queue_len,
            root_qdisc: qdisc::get(netlink, link.index, qdisc::ROOT)?.filter(|it| it.handle != 0),
            ingress_qdisc: qdisc::get(netlink, link.index, qdisc::INGRESS)?,
            filters: filter::list_both_sides(netlink, link.index)?,
        })
    }
}

/// No link, qdisc, filter or nftables table in the namespace is Weir's.
pub fn ensure_none_in(ns: &Ns) -> Result<()> {
    let netlink = ns.open()?.netlink()?;
    for link in link::list(&netlink)? {
        let settings = Settings::read(&netlink, &link)?;
        let has_pacer = settings.root_qdisc.as_ref().is_some_and(|it| it.handle >> 24 == 0x57);
        let has_hook = settings.filters.iter().any(filter::Filter::is_ours);
        ensure!(
            !link.name.starts_with("weir") && !has_pacer && !has_hook,
            "{}: {settings:?}",
            link.name
        );
    }
    let tables = ns.run("nft", "list tables")?;
    ensure!(!tables.contains("weir"), "{tables}");
    Ok(())
}
