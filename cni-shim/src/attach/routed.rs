//! A veth pair of our own, routed by the host.

use weir_api::record::Kind;
use weir_wiring::{
    addressing,
    veth::{self, InnerEnd},
};

use super::Add;
use crate::{
    config::Interface,
    error::Result,
    result::{self, Outcome},
};

pub(super) fn routed(add: &Add<'_>, Interface { mtu, mac }: Interface) -> Result<String> {
    let (id, netns) = (add.key.id(), &add.sandbox.netns);
    let record = add.record(Kind::Routed { host_interface: veth::outer_name(id) })?;
    let lease = add.call.lease(&add.key)?;
    add.make_way(lease.as_ref())?;
    add.transact(record, &[], lease.as_ref(), |record| {
        let mut allocation = add.allocate(lease.as_ref())?;
        let inner = InnerEnd { netns, name: &add.key.interface, mac, mtu };
        let pair = addressing::routed(id, inner, &allocation.addressing)?;
        add.hand_over(record, &[])?;
        allocation.dns = result::dns(&add.call.document.root).or(allocation.dns);
        let sandbox = &add.sandbox.reference.path;
        let outcome =
            Outcome { host_end: Some(pair.host), interface: pair.pod, sandbox, allocation };
        Ok(outcome.render(add.call.config.version))
    })
}
