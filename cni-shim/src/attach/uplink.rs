//! A bond over host links that many pods share.

use weir_api::{
    bond::{BondRecord, VlanId},
    names::{Mac, UplinkName},
    protocol::{Request, UplinkGrant},
    record::Kind,
};
use weir_net::netns::Netns;
use weir_wiring::{
    bond,
    veth::{self, InnerEnd},
};

use super::{Add, bonded};
use crate::{
    config::Interface,
    error::{Code, Result},
};

/// A place on an uplink that the agent has agreed to.
#[derive(Debug, Clone)]
pub(super) struct UplinkPort {
    uplink: UplinkName,
    vlan: Option<VlanId>,
    mac: Mac,
    mtu: u32,
}

pub(super) fn on_uplink(
    add: &Add<'_>,
    uplink: &UplinkName,
    vlan: Option<VlanId>,
    interface: Interface,
) -> Result<String> {
    let lease = add.call.lease(&add.key)?;
    add.make_way(lease.as_ref())?;
    let granted = request_port(add, uplink, vlan, interface)?;
    add.transact(add.record(uplink_kind(add, &granted, None))?, &[], lease.as_ref(), |record| {
        wire_to_uplink(add, &granted)?;
        add.hand_over(record, &[])?;
        bonded::address_bond(add, add.allocate(lease.as_ref())?)
    })
}

pub(super) fn request_port(
    add: &Add<'_>,
    uplink: &UplinkName,
    vlan: Option<VlanId>,
    interface: Interface,
) -> Result<UplinkPort> {
    let namespace = add.call.environment.pod()?.map(|pod| pod.namespace).unwrap_or_default();
    let request = Request::Uplink { uplink: uplink.clone(), vlan, namespace };
    let grant: UplinkGrant = add.agent.require(&request)?;
    let mtu = interface.mtu.unwrap_or(grant.mtu);
    if mtu > grant.mtu {
        return Err(Code::CONFIG.because(format_args!(
            "mtu: {mtu} is above the {} of the uplink \"{uplink}\"",
            grant.mtu
        )));
    }
    let mac = interface.mac.unwrap_or_else(|| veth::mac_for(add.key.id()));
    Ok(UplinkPort { uplink: uplink.clone(), vlan, mac, mtu })
}

pub(super) fn uplink_kind(add: &Add<'_>, granted: &UplinkPort, route_table: Option<u32>) -> Kind {
    let UplinkPort { uplink, vlan, mac, .. } = granted.clone();
    let port = veth::outer_name(add.key.id());
    Kind::Bonded(Box::new(BondRecord::Uplink { port, uplink, vlan, mac, route_table }))
}

pub(super) fn wire_to_uplink(add: &Add<'_>, granted: &UplinkPort) -> Result<()> {
    let (netns, name) = (&add.sandbox.netns, &add.key.interface);
    let inner = InnerEnd { netns, name, mac: Some(granted.mac), mtu: Some(granted.mtu) };
    Ok(bond::add_pair(add.key.id(), &Netns::current()?, inner)?)
}
