//! A bond's own interface: a veth pair for the eBPF datapath, or a device of
//! the kernel's bonding driver.

use std::io;

use nix::errno::Errno;
use rtnetlink::{
    LinkBond, LinkMessageBuilder,
    packet_route::{
        RouteNetlinkMessage,
        link::{
            BondAllPortActive, BondFailOverMac, BondPrimaryReselect, InfoBond, InfoData, InfoKind,
        },
    },
};
use weir_api::{
    bond::{BondOptions, MacPolicy, PrimaryReselect},
    names::{AttachmentId, IfName, Mac},
};
use weir_net::{
    NetError, Result,
    link::{self, Link},
    netlink::Netlink,
    netns::Netns,
    sysctl,
};

use crate::{
    addressing,
    veth::{self, InnerEnd},
};
pub use rtnetlink::packet_route::link::{
    BondLacpRate as LacpRate, BondMode as Mode, BondXmitHashPolicy as HashPolicy,
};

/// Makes the bond and its port, both up. The port only carries the bond's
/// frames: the stack in `port_netns` neither speaks nor listens on it.
pub fn add_pair(id: AttachmentId, port_netns: &Netns, bond: InnerEnd<'_>) -> Result<()> {
    let netlink = port_netns.netlink()?;
    let port = veth::add(&netlink, id, bond)?;
    port_netns.run(|| {
        sysctl::set(&sysctl::ipv6(&port.name, "disable_ipv6"), "1")?;
        // On a link without an address, this drops every IPv4 packet.
        sysctl::set(&sysctl::ipv4(&port.name, "rp_filter"), "1")?;
        sysctl::set(&sysctl::ipv4(&port.name, "forwarding"), "0")
    })??;
    let change = link::change(port.index).arp(false).up().build();
    link::set(&netlink, format_args!("bring {} up", port.name), change)?;
    addressing::bring_up(bond.netns, bond.name)
}

/// Whether the kernel has the bonding driver, or can load it. Only the driver refuses a bond for
/// its address, so this makes nothing.
pub fn has_driver(netlink: &Netlink) -> Result<bool> {
    let invalid = with_settings(Vec::new()).address(vec![0; 6]).build();
    match link::add(netlink, "look for the bonding driver", invalid) {
        Err(error) if error.is(Errno::EOPNOTSUPP) => Ok(false),
        Err(error) if error.is(Errno::EADDRNOTAVAIL) => Ok(true),
        other => other.map(|()| true),
    }
}

/// What only the kernel's driver needs to know.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct DriverOptions {
    pub mode: Mode,
    pub miimon: u32,
    pub hash_policy: Option<HashPolicy>,
    pub tlb_dynamic_lb: Option<bool>,
    pub lacp_rate: Option<LacpRate>,
}

/// A bond of the kernel's driver.
#[derive(Debug, Clone, Copy)]
pub struct KernelBond<'a> {
    pub name: &'a IfName,
    pub mtu: u32,
    pub mac: Option<Mac>,
    pub mac_policy: MacPolicy,
    pub all_members_active: bool,
    pub options: &'a BondOptions,
    pub driver: DriverOptions,
}

impl KernelBond<'_> {
    /// The driver refuses options that do not suit the mode, even at their
    /// defaults, so those are left out.
    fn settings(&self) -> Vec<InfoBond> {
        let (options, driver) = (self.options, self.driver);
        let probes = options.arp_interval != 0;
        let mac_policy = match self.mac_policy {
            MacPolicy::None => BondFailOverMac::None,
            MacPolicy::Active => BondFailOverMac::Active,
            MacPolicy::Follow => BondFailOverMac::Follow,
        };
        let reselect = match options.primary_reselect {
            PrimaryReselect::Always => BondPrimaryReselect::Always,
            PrimaryReselect::Better => BondPrimaryReselect::Better,
            PrimaryReselect::Failure => BondPrimaryReselect::Failure,
        };
        let (v4, v6) = (&options.arp_ip_target, &options.ns_ip6_target);
        let settings = [
            Some(InfoBond::Mode(driver.mode)),
            Some(InfoBond::FailOverMac(mac_policy)),
            Some(InfoBond::PrimaryReselect(reselect)),
            Some(InfoBond::NumPeerNotif(options.num_grat_arp)),
            (!probes).then_some(InfoBond::MiiMon(driver.miimon)),
            (!probes && options.updelay != 0).then_some(InfoBond::UpDelay(options.updelay)),
            (!probes && options.downdelay != 0).then_some(InfoBond::DownDelay(options.downdelay)),
            probes.then_some(InfoBond::ArpInterval(options.arp_interval)),
            probes.then_some(InfoBond::MissedMax(options.arp_missed_max)),
            (probes && !v4.is_empty()).then(|| InfoBond::ArpIpTarget(v4.clone())),
            (probes && !v6.is_empty()).then(|| InfoBond::NsIp6Target(v6.clone())),
            (self.all_members_active)
                .then_some(InfoBond::AllPortsActive(BondAllPortActive::Delivered)),
            driver.hash_policy.map(InfoBond::XmitHashPolicy),
            driver.tlb_dynamic_lb.map(InfoBond::TlbDynamicLb),
            driver.lacp_rate.map(InfoBond::AdLacpRate),
        ];
        settings.into_iter().flatten().collect()
    }

    /// Makes the bond, with no members yet.
    pub fn add(&self, pod: &Netlink) -> Result<Link> {
        let mut bond = with_settings(self.settings()).name(self.name.as_str()).mtu(self.mtu);
        if let Some(mac) = self.mac {
            bond = bond.address(mac.0.to_vec());
        }
        let action = format_args!("make the {} bond {}", self.driver.mode, self.name);
        match link::add(pod, action, bond.build()) {
            Err(error) if error.is(Errno::EOPNOTSUPP) => Err(NetError::new(
                action,
                io::Error::other(
                    "this kernel has no bonding driver; without it Weir offers only \
                     mode active-backup, and balance-xor by layer2, layer2+3 or layer3+4, \
                     over Ethernet and with datapath auto or ebpf",
                ),
            )),
            other => other.and_then(|()| link::existing(pod, self.name)),
        }
    }

    /// Adds claimed links, in order.
    pub fn add_members(
        &self,
        id: AttachmentId,
        pod: &Netlink,
        bond: &Link,
        members: &[Link],
    ) -> Result<()> {
        if matches!(self.driver.mode, Mode::BalanceTlb | Mode::BalanceAlb) {
            separate_macs(id, pod, members)?;
        }
        for member in members {
            let change = link::change(member.index).controller(bond.index.0).build();
            link::set(pod, format_args!("add {} to the bond {}", member.name, bond.name), change)?;
        }
        let primary = self.options.primary.as_ref();
        let Some(primary) = members.iter().find(|it| Some(&it.name) == primary) else {
            return Ok(());
        };
        let change = with_settings(vec![InfoBond::Primary(primary.index.0)]).index(bond.index.0);
        let action = format_args!("make {} the primary of {}", primary.name, bond.name);
        pod.request(action, RouteNetlinkMessage::NewLink(change.build()), 0).map(drop)
    }
}

/// Gives a made-up MAC to each member that has an earlier one's, for the modes in which each
/// sends under its own. DEL restores them.
fn separate_macs(id: AttachmentId, pod: &Netlink, members: &[Link]) -> Result<()> {
    for (place, member) in members.iter().enumerate() {
        if member.mac.is_some() && members[..place].iter().any(|other| other.mac == member.mac) {
            link::set_mac(pod, member, veth::member_mac(id, place))?;
        }
    }
    Ok(())
}

fn with_settings(settings: Vec<InfoBond>) -> LinkMessageBuilder<LinkBond> {
    LinkMessageBuilder::<LinkBond>::new_with_info_kind(InfoKind::Bond)
        .set_info_data(InfoData::Bond(settings))
}
