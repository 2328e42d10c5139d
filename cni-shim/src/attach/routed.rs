//! A veth pair of our own, routed by the host.

use weir_api::record::Kind;
use weir_net::{
    veth::{self, InnerEnd},
    wiring,
};

use super::Add;
use crate::{
    config::Interface,
    error::Result,
    result::{self, Outcome},
};

impl Add<'_> {
    pub(super) fn routed(&self, Interface { mtu, mac }: Interface) -> Result<String> {
        let (id, netns) = (self.key.id(), &self.sandbox.netns);
        let record = self.record(Kind::Routed { host_interface: veth::outer_name(id) })?;
        let lease = self.call.lease(&self.key)?;
        self.make_way(lease.as_ref())?;
        self.transact(record, &[], lease.as_ref(), |record| {
            let mut allocation = self.allocate(lease.as_ref())?;
            let inner = InnerEnd { netns, name: &self.key.interface, mac, mtu };
            let pair = wiring::routed(id, inner, &allocation.addressing)?;
            self.hand_over(record, &[])?;
            allocation.dns = result::dns(&self.call.document.root).or(allocation.dns);
            let sandbox = &self.sandbox.reference.path;
            Outcome { host_end: Some(pair.host), interface: pair.pod, sandbox, allocation }
                .render(self.call.config.version)
        })
    }
}
