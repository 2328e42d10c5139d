//! Bonded attachments: their options, their part of the record, and their
//! status.

use std::net::{Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{
    bond_keys::link_name,
    json::{self, Object, Value},
    names::{IfName, Mac, UplinkName},
};

/// The most links in one bond or uplink.
pub const MAX_MEMBERS: usize = 8;
/// The most probe targets of each family, as in the kernel's bond.
pub const MAX_PROBE_TARGETS: usize = 16;
/// The longest delay or probe interval: an hour.
const MAX_MILLISECONDS: u32 = 3_600_000;

/// How a bond picks its links. The keys have the kernel bond's meanings.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct BondOptions {
    #[serde(skip_serializing_if = "BondMode::is_active_backup")]
    pub mode: BondMode,
    /// Only in `balance-xor`, where absent means `layer2`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub xmit_hash_policy: Option<XmitHashPolicy>,
    pub primary: Option<String>,
    pub primary_reselect: PrimaryReselect,
    /// Milliseconds.
    pub updelay: u32,
    /// Milliseconds.
    pub downdelay: u32,
    pub num_grat_arp: u8,
    /// Milliseconds between probes; 0 for none.
    pub arp_interval: u32,
    pub arp_ip_target: Vec<Ipv4Addr>,
    pub ns_ip6_target: Vec<Ipv6Addr>,
    pub arp_missed_max: u8,
    pub xdp: XdpMode,
}

impl Default for BondOptions {
    fn default() -> Self {
        Self {
            mode: BondMode::default(),
            xmit_hash_policy: None,
            primary: None,
            primary_reselect: PrimaryReselect::default(),
            updelay: 0,
            downdelay: 0,
            num_grat_arp: 1,
            arp_interval: 0,
            arp_ip_target: Vec::new(),
            ns_ip6_target: Vec::new(),
            arp_missed_max: 2,
            xdp: XdpMode::default(),
        }
    }
}

impl BondOptions {
    pub const KEYS: &[&str] = &[
        "primary",
        "primaryReselect",
        "updelay",
        "downdelay",
        "numGratArp",
        "arpInterval",
        "arpIpTarget",
        "nsIp6Target",
        "arpMissedMax",
        "xdp",
    ];

    /// Reads [`Self::KEYS`]. The mode is left to the caller, who may have more to choose from.
    pub fn read(object: &Object<'_>) -> json::Result<Self> {
        let default = Self::default();
        let milliseconds = |key| object.read(key, |value| value.number(0..=MAX_MILLISECONDS));
        let count = |key, least| object.read(key, |value| value.number(least..=u8::MAX));
        let options = Self {
            primary: object.read("primary", link_name)?.filter(|name| !name.is_empty()),
            primary_reselect: object.read("primaryReselect", reselect)?.unwrap_or_default(),
            updelay: milliseconds("updelay")?.unwrap_or_default(),
            downdelay: milliseconds("downdelay")?.unwrap_or_default(),
            num_grat_arp: count("numGratArp", 0)?.unwrap_or(default.num_grat_arp),
            arp_interval: milliseconds("arpInterval")?.unwrap_or_default(),
            arp_ip_target: object.list("arpIpTarget", MAX_PROBE_TARGETS, |value| {
                value.parse_as("an IPv4 address")
            })?,
            ns_ip6_target: object.list("nsIp6Target", MAX_PROBE_TARGETS, |value| {
                value.parse_as("an IPv6 address")
            })?,
            arp_missed_max: count("arpMissedMax", 1)?.unwrap_or(default.arp_missed_max),
            xdp: object.read("xdp", xdp)?.unwrap_or_default(),
            ..default
        };
        let no_target = options.arp_ip_target.is_empty() && options.ns_ip6_target.is_empty();
        if options.arp_interval != 0 && no_target {
            let problem = format!("{} needs an arpIpTarget or nsIp6Target", options.arp_interval);
            return Err(object.required("arpInterval")?.error(problem));
        }
        Ok(options)
    }
}

fn reselect(value: &Value<'_>) -> json::Result<PrimaryReselect> {
    use PrimaryReselect::{Always, Better, Failure};
    let names = [("always", Always), ("better", Better), ("failure", Failure)];
    value.choice(&[names, [("0", Always), ("1", Better), ("2", Failure)]].concat())
}

fn xdp(value: &Value<'_>) -> json::Result<XdpMode> {
    match value.flag() {
        // YAML reads a bare `on` or `off` as a boolean.
        Ok(on) => Ok(if on { XdpMode::On } else { XdpMode::Off }),
        Err(_) => {
            value.choice(&[("auto", XdpMode::Auto), ("on", XdpMode::On), ("off", XdpMode::Off)])
        }
    }
}

/// The modes that run in eBPF.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum BondMode {
    #[default]
    ActiveBackup,
    BalanceXor,
}

impl BondMode {
    pub const NAMES: [(&str, Self); 2] =
        [("active-backup", Self::ActiveBackup), ("balance-xor", Self::BalanceXor)];

    pub const fn is_active_backup(&self) -> bool {
        matches!(self, Self::ActiveBackup)
    }
}

/// The hash policies that run in eBPF.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
pub enum XmitHashPolicy {
    #[default]
    #[serde(rename = "layer2")]
    #[strum(to_string = "layer2")]
    Layer2,
    #[serde(rename = "layer2+3")]
    #[strum(to_string = "layer2+3")]
    Layer23,
    #[serde(rename = "layer3+4")]
    #[strum(to_string = "layer3+4")]
    Layer34,
}

impl XmitHashPolicy {
    pub const NAMES: [(&str, Self); 3] =
        [("layer2", Self::Layer2), ("layer2+3", Self::Layer23), ("layer3+4", Self::Layer34)];
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PrimaryReselect {
    #[default]
    Always,
    Better,
    Failure,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum XdpMode {
    #[default]
    Auto,
    On,
    Off,
}

/// `failOverMac` 0, 1 and 2.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum MacPolicy {
    /// Every member has the bond's address.
    #[default]
    None,
    /// The bond has the active member's address.
    Active,
    /// The active member has the bond's address.
    Follow,
}

/// An 802.1Q VLAN, 1 to 4094.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "u64")]
pub struct VlanId(u16);

impl VlanId {
    pub const fn get(self) -> u16 {
        self.0
    }

    /// Zero means untagged.
    pub fn read(value: &Value<'_>) -> json::Result<Option<Self>> {
        value.number(0..=4094u64).map(|id| Self::try_from(id).ok())
    }
}

impl TryFrom<u64> for VlanId {
    type Error = String;

    fn try_from(id: u64) -> Result<Self, String> {
        match id {
            1..=4094 => Ok(Self(id as u16)),
            _ => Err(format!("{id} is not a VLAN ID from 1 to 4094")),
        }
    }
}

/// A bonded attachment's part of the record.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "over", rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum BondRecord {
    /// In eBPF, over links in the pod. The port is in the pod too.
    Links {
        port: IfName,
        members: Vec<Member>,
        /// The bond's address at ADD.
        mac: Mac,
        mac_policy: MacPolicy,
        all_members_active: bool,
        options: BondOptions,
    },
    /// In eBPF, over host links that many pods share. The port is on the host.
    Uplink {
        port: IfName,
        uplink: UplinkName,
        vlan: Option<VlanId>,
        /// The only source address that the pod may use.
        mac: Mac,
        /// The pod's table for this interface's policy routes.
        #[serde(default)]
        route_table: Option<u32>,
    },
    /// By the kernel's bonding driver.
    Kernel { members: Vec<Member> },
}

impl BondRecord {
    /// The links that this attachment has to itself.
    pub fn members(&self) -> &[Member] {
        match self {
            Self::Links { members, .. } | Self::Kernel { members } => members,
            Self::Uplink { .. } => &[],
        }
    }
}

/// A member link as it was before ADD, which is how DEL gives it back.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Member {
    pub name: IfName,
    /// Absent for links that are not Ethernet.
    pub mac: Option<Mac>,
    pub mtu: u32,
    pub origin: MemberOrigin,
    pub up: bool,
    pub arp: bool,
    pub ipv6: bool,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub alias: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<IpNet>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum MemberOrigin {
    Host,
    Pod,
}
