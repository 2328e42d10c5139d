//! Bonds of the kernel's driver. They fail over by themselves: the agent only
//! shows them, and passes on `weirctl failover`.

use anyhow::{Context, Result};
use rtnetlink::{
    LinkBond, LinkMessageBuilder,
    packet_route::{
        RouteNetlinkMessage,
        link::{BondMode, InfoBond, InfoData, InfoKind},
    },
};
use weir_api::{
    annotations::DRAINED_LINKS,
    bond::Member,
    bond_status::{BondStatus, Datapath, LinkState, LinkStatus},
    names::AttachmentId,
};
use weir_dataplane::bond::MemberIndex;
use weir_net::{
    address,
    link::{self, Link},
    netlink::{attribute, number},
};
use weir_wiring::endpoint::Endpoint;

use super::{
    announce_set::MAX_ADDRESSES,
    drains::{BondName, Drains},
    spec::MemberName,
};
use crate::status::bonds::{BondSnapshot, InterfaceFacts};

pub const NO_DRAIN: &str = "the kernel's driver runs this bond, and cannot drain a link";

const IFLA_BOND_MODE: u16 = 1;
const IFLA_BOND_ACTIVE_SLAVE: u16 = 2;
const IFLA_BOND_SLAVE_STATE: u16 = 1;
const IFLA_BOND_SLAVE_MII_STATUS: u16 = 2;
const IFLA_BOND_SLAVE_LINK_FAILURE_COUNT: u16 = 3;

pub fn snapshot(
    id: AttachmentId,
    endpoint: &Endpoint<'_>,
    members: &[Member],
    drains: &Drains,
) -> Result<BondSnapshot> {
    let links = link::list(&endpoint.netlink)?;
    let bond =
        links.iter().find(|link| link.index == endpoint.link.index).context("the bond is gone")?;
    let ports = || links.iter().filter(|link| link.controller == Some(bond.index));
    let active = attribute(&bond.data, IFLA_BOND_ACTIVE_SLAVE).and_then(number);
    let mode = attribute(&bond.data, IFLA_BOND_MODE).and_then(<[u8]>::first);
    let link_of = |member: &Member| ports().find(|it| it.name == member.name.as_str());
    let mut problems = Vec::new();
    for (index, member) in MemberIndex::all().zip(members) {
        let name = MemberName { index, name: member.name.to_string(), permanent_mac: member.mac };
        if drains.is_annotated(BondName::Attachment(id), &name, link_of(member)) {
            problems.push(format!("{DRAINED_LINKS} names {}, but {NO_DRAIN}", member.name));
        }
    }
    let status = BondStatus {
        datapath: Datapath::Kernel,
        mode: mode.map(|mode| BondMode::from(*mode).to_string()).unwrap_or_default(),
        active: ports().find(|link| Some(link.index.0) == active).map(|link| link.name.clone()),
        links: members.iter().map(|member| link_status(member, link_of(member))).collect(),
        problems,
        ..BondStatus::default()
    };
    Ok(BondSnapshot { status, ..BondSnapshot::default() })
}

pub fn facts(endpoint: &Endpoint<'_>) -> Result<InterfaceFacts> {
    let own =
        address::list(&endpoint.netlink)?.into_iter().filter(|it| it.link == endpoint.link.index);
    let addresses = own.map(|address| address.net).take(MAX_ADDRESSES).collect();
    Ok(InterfaceFacts { mac: endpoint.link.mac, addresses, ..InterfaceFacts::default() })
}

fn link_status(member: &Member, link: Option<&Link>) -> LinkStatus {
    let field = |kind| attribute(&link?.port_data, kind);
    let state = match field(IFLA_BOND_SLAVE_MII_STATUS) {
        None => LinkState::Missing,
        Some([0]) => LinkState::Up,
        Some([3]) => LinkState::Waiting,
        Some(_) => LinkState::Down,
    };
    LinkStatus {
        name: member.name.to_string(),
        active: state == LinkState::Up && field(IFLA_BOND_SLAVE_STATE) == Some(&[0]),
        mac: link.and_then(|link| link.mac),
        permanent_mac: member.mac,
        failures: field(IFLA_BOND_SLAVE_LINK_FAILURE_COUNT).and_then(number).unwrap_or(0).into(),
        state,
        ..LinkStatus::default()
    }
}

pub fn switch(endpoint: &Endpoint<'_>, to: &str) -> Result<()> {
    let member = link::by_name(&endpoint.netlink, to)?.with_context(|| format!("{to} is gone"))?;
    let change = LinkMessageBuilder::<LinkBond>::new_with_info_kind(InfoKind::Bond)
        .set_info_data(InfoData::Bond(vec![InfoBond::ActivePort(member.index.0)]))
        .index(endpoint.link.index.0);
    let message = RouteNetlinkMessage::NewLink(change.build());
    endpoint.netlink.request(format_args!("make {to} the active link"), message, 0)?;
    Ok(())
}
