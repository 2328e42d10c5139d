//! A bond over host links that many pods share.

use weir_api::{
    bond::{BondRecord, VlanId},
    names::{Mac, UplinkName},
    protocol::{Request, UplinkGrant},
    record::Kind,
};
use weir_net::{
    bond,
    netns::Netns,
    veth::{self, InnerEnd},
};

use super::Add;
use crate::{
    config::Interface,
    error::{Code, Result},
};

/// A place on an uplink that the agent has agreed to.
#[derive(Debug, Clone)]
pub(super) struct Seat {
    uplink: UplinkName,
    vlan: Option<VlanId>,
    mac: Mac,
    mtu: u32,
}

impl Add<'_> {
    pub(super) fn on_uplink(
        &self,
        uplink: &UplinkName,
        vlan: Option<VlanId>,
        interface: Interface,
    ) -> Result<String> {
        let lease = self.call.lease(&self.key)?;
        self.make_way(lease.as_ref())?;
        let seat = self.seat(uplink, vlan, interface)?;
        self.transact(self.record(self.uplink_kind(&seat, None))?, &[], lease.as_ref(), |record| {
            self.wire_to_uplink(&seat)?;
            self.hand_over(record, &[])?;
            self.address_bond(self.allocate(lease.as_ref())?)
        })
    }

    pub(super) fn seat(
        &self,
        uplink: &UplinkName,
        vlan: Option<VlanId>,
        interface: Interface,
    ) -> Result<Seat> {
        let namespace = self.call.environment.pod()?.map(|pod| pod.namespace).unwrap_or_default();
        let request = Request::Uplink { uplink: uplink.clone(), vlan, namespace };
        let grant: UplinkGrant = self.agent.require(&request)?;
        let mtu = interface.mtu.unwrap_or(grant.mtu);
        if mtu > grant.mtu {
            return Err(Code::CONFIG.because(format_args!(
                "mtu: {mtu} is above the {} of the uplink \"{uplink}\"",
                grant.mtu
            )));
        }
        let mac = interface.mac.unwrap_or_else(|| veth::mac_for(self.key.id()));
        Ok(Seat { uplink: uplink.clone(), vlan, mac, mtu })
    }

    pub(super) fn uplink_kind(&self, seat: &Seat, route_table: Option<u32>) -> Kind {
        let Seat { uplink, vlan, mac, .. } = seat.clone();
        let port = veth::outer_name(self.key.id());
        Kind::Bonded(Box::new(BondRecord::Uplink { port, uplink, vlan, mac, route_table }))
    }

    pub(super) fn wire_to_uplink(&self, seat: &Seat) -> Result<()> {
        let (netns, name) = (&self.sandbox.netns, &self.key.interface);
        let inner = InnerEnd { netns, name, mac: Some(seat.mac), mtu: Some(seat.mtu) };
        Ok(bond::add_pair(self.key.id(), &Netns::current()?, inner)?)
    }
}
