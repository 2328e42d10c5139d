//! A veth pair of our own, routed by the host.

use weir_api::{
    names::Mac,
    record::{Kind, Phase},
};
use weir_net::{
    veth::{self, InnerEnd},
    wiring,
};

use super::Add;
use crate::{
    error::Result,
    result::{self, Outcome},
};

impl Add<'_> {
    pub(super) fn routed(&self, mtu: Option<u32>, mac: Option<Mac>) -> Result<String> {
        let id = self.key.id();
        let kind = Kind::Routed { host_interface: veth::outer_name(id) };
        let record = self.record(kind, Phase::Wiring)?;
        let lease = self.call.lease(&self.key)?;
        self.make_way(lease.as_ref())?;
        self.wire(record, lease.as_ref(), |mut allocation| {
            let inner =
                InnerEnd { netns: &self.sandbox.netns, name: &self.key.interface, mac, mtu };
            let pair = wiring::routed(id, inner, &allocation.addressing)?;
            allocation.dns = result::dns(&self.call.document.root).or(allocation.dns);
            let sandbox = &self.sandbox.reference.path;
            Outcome { host_end: Some(pair.host), interface: pair.pod, sandbox, allocation }
                .render(self.call.config.version)
        })
    }
}
