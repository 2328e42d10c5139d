//! A bond as the controller wants it, for the monitor to run.

use std::{sync::Arc, time::Duration};

use rtnetlink::packet_route::link::LinkFlags;
use weir_api::{
    bond::{BondMode, BondOptions, MacPolicy, XmitHashPolicy},
    bond_status::{BondStatus, LinkStatus, Speed},
    names::Mac,
};
use weir_dataplane::bond::{BondFlags, BondId, MAX_MEMBERS, MemberIndex, MemberMask};
use weir_net::{
    link::{Link, VlanTag},
    packet_socket::PacketSocket,
    sysfs::LinkFiles,
};

use super::failover::selector::{Carrier, Rules, Sample};
use crate::status::bonds::BondSnapshot;

#[derive(Clone)]
pub struct BondSpec {
    pub id: BondId,
    pub options: BondOptions,
    pub primary: Option<MemberIndex>,
    /// `None` for an uplink.
    pub policy: Option<MacPolicy>,
    pub all_active: bool,
    pub drained: MemberMask,
    /// For an uplink: the most that the node config lets a pod set.
    pub max_mtu: Option<u32>,
    /// The VLAN of an uplink's probes.
    pub probe_tag: Option<VlanTag>,
    pub members: [Option<MemberLink>; MAX_MEMBERS],
    /// Every member that is configured, whether or not it is there.
    pub names: Vec<MemberName>,
    pub problems: Vec<String>,
    /// In the members' namespace.
    pub socket: Arc<PacketSocket>,
}

#[derive(Clone)]
pub struct MemberName {
    pub index: MemberIndex,
    pub name: String,
    /// The address that its link came with.
    pub permanent_mac: Option<Mac>,
}

/// A member that is there, with its hooks in place.
#[derive(Clone)]
pub struct MemberLink {
    pub link: Link,
    /// `None` where sysfs cannot be had.
    pub files: Option<Arc<LinkFiles>>,
    pub speed: Option<Speed>,
    /// For a member that has no address of its own to probe from.
    pub probe_mac: Option<Mac>,
    pub has_xdp: bool,
}

impl MemberLink {
    pub fn sample(&self) -> Sample {
        let Self { link, files, speed, .. } = self;
        let changes = files.as_ref().map_or(Some(link.carrier_changes), |it| it.carrier_changes());
        // Each change since the last event has turned the carrier over.
        let has_carrier = changes.map(|now| link.carrier ^ ((now ^ link.carrier_changes) & 1 == 1));
        let carrier = match has_carrier.filter(|_| link.is(LinkFlags::Up)) {
            None => Carrier::Off,
            Some(false) => Carrier::Lost,
            Some(true) if link.is(LinkFlags::Running) => Carrier::On,
            Some(true) => Carrier::Starting,
        };
        Sample { carrier, changes: changes.unwrap_or_default(), speed: *speed }
    }

    /// Whether both are one link, which has not been away in between.
    pub fn is_same(&self, other: &Self) -> bool {
        let files = |member: &Self| member.files.as_ref().map(Arc::as_ptr);
        self.link.index == other.link.index && files(self) == files(other)
    }
}

const fn millis(count: u32) -> Duration {
    Duration::from_millis(count as u64)
}

impl BondSpec {
    /// With no members yet.
    pub fn new(id: BondId, options: BondOptions, socket: Arc<PacketSocket>) -> Self {
        Self {
            primary: None,
            policy: None,
            all_active: false,
            drained: MemberMask::NONE,
            max_mtu: None,
            probe_tag: None,
            members: Default::default(),
            names: Vec::new(),
            problems: Vec::new(),
            id,
            options,
            socket,
        }
    }

    pub fn probe_interval(&self) -> Option<Duration> {
        Some(millis(self.options.arp_interval)).filter(|interval| !interval.is_zero())
    }

    pub fn is_balanced(&self) -> bool {
        self.options.mode == BondMode::BalanceXor
    }

    pub fn rules(&self) -> Rules {
        Rules {
            mode: self.options.mode,
            drained: self.drained,
            primary: self.primary.filter(|_| !self.is_balanced()),
            reselect: self.options.primary_reselect,
            updelay: millis(self.options.updelay),
            downdelay: millis(self.options.downdelay),
            missed_max: self.probe_interval().map(|_| self.options.arp_missed_max),
        }
    }

    pub fn flags(&self) -> BondFlags {
        let mut flags = BondFlags::empty();
        flags.set(BondFlags::PROBES, self.probe_interval().is_some());
        flags.set(BondFlags::ALL_ACTIVE, self.all_active || self.is_balanced());
        flags.set(BondFlags::BALANCE, self.is_balanced());
        flags |= match self.options.xmit_hash_policy.unwrap_or_default() {
            XmitHashPolicy::Layer2 => BondFlags::empty(),
            XmitHashPolicy::Layer23 => BondFlags::HASH_ADDRESSES,
            XmitHashPolicy::Layer34 => BondFlags::HASH_PORTS,
        };
        flags.set(BondFlags::OWN_ADDRESSES, self.policy == Some(MacPolicy::Active));
        flags.set(BondFlags::HAS_DOWNDELAY, self.options.downdelay != 0);
        flags.set(BondFlags::ANNOUNCES, self.options.num_grat_arp != 0);
        flags
    }

    pub fn member(&self, index: MemberIndex) -> Option<&MemberLink> {
        self.members[index.get()].as_ref()
    }

    pub fn link(&self, index: MemberIndex) -> Option<&Link> {
        self.member(index).map(|member| &member.link)
    }

    pub fn snapshot(&self) -> BondSnapshot {
        let mut links = Vec::new();
        for MemberName { index, name, permanent_mac } in self.names.iter().cloned() {
            let (speed, xdp) =
                self.member(index).map_or((None, false), |it| (it.speed, it.has_xdp));
            links.push(LinkStatus { name, permanent_mac, speed, xdp, ..LinkStatus::default() });
        }
        let status = BondStatus {
            mode: self.options.mode.to_string(),
            mac_policy: self.policy,
            options: Some(self.options.clone()),
            problems: self.problems.clone(),
            links,
            ..BondStatus::default()
        };
        let members = self.names.iter().map(|name| name.index).collect();
        let is_bond =
            |member: &MemberLink| member.link.is_kind("bond") || member.link.is_kind("team");
        let is_over_bond = self.present().any(|(_, member)| is_bond(member));
        BondSnapshot { status, members, is_polled: self.needs_poll(), is_over_bond }
    }

    pub fn present(&self) -> impl Iterator<Item = (MemberIndex, &MemberLink)> {
        MemberIndex::all().filter_map(|index| Some((index, self.member(index)?)))
    }

    /// Whether only a poll sees a lost carrier in time. An uplink always is,
    /// since events wait for RTNL, which every ADD on the node takes.
    pub fn needs_poll(&self) -> bool {
        (self.present().filter(|(_, member)| member.files.is_some()))
            .any(|(_, member)| self.id.is_uplink() || !member.link.is_reported_promptly())
    }
}
