//! What the agent tells of bonds. `weirctl bonds -o json` prints it as it is.

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{
    bond::{BondOptions, MacPolicy, VlanId},
    names::{IfName, Mac, NetworkName, PodName, UplinkName},
    protocol::Target,
};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct BondListing {
    pub bonds: Vec<BondStatus>,
}

/// A pod's own bond, or an uplink with all its pods.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BondStatus {
    pub uplink: Option<UplinkName>,
    pub datapath: Datapath,
    pub mode: String,
    /// Absent for an uplink, and for the kernel's driver.
    pub mac_policy: Option<MacPolicy>,
    /// Absent for the kernel's driver.
    pub options: Option<BondOptions>,
    pub detection: Vec<Detection>,
    /// Absent while every link is down, and in modes that use all links.
    pub active: Option<String>,
    pub links: Vec<LinkStatus>,
    pub failovers: Failovers,
    pub last_switch: Option<Switch>,
    pub attachments: Vec<BondUser>,
    pub problems: Vec<String>,
    /// Only for an uplink.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wire_floods: Option<WireFloods>,
}

/// What became of the broadcasts and multicasts that came in on an uplink.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WireFloods {
    pub copies: u64,
    /// Frames that not all pods got, since there were too many.
    pub dropped_packets: u64,
}

impl BondStatus {
    /// Such as `uplink provider` or `shop/web net1`.
    pub fn title(&self) -> String {
        match (&self.uplink, self.attachments.first()) {
            (Some(name), _) => format!("uplink {name}"),
            (None, Some(user)) => format!("{} {}", user.pod_name(), user.interface),
            (None, None) => "a bond".to_owned(),
        }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Datapath {
    #[default]
    Ebpf,
    Kernel,
}

/// A way in which a failure is noticed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Detection {
    /// In the kernel, with or without the agent.
    Tracing,
    Netlink,
    Poll,
    Probes,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LinkStatus {
    pub name: String,
    pub state: LinkState,
    pub active: bool,
    pub mac: Option<Mac>,
    /// The address that it had before it joined.
    pub permanent_mac: Option<Mac>,
    pub speed: Option<Speed>,
    /// How often it has lost carrier.
    pub failures: u64,
    pub xdp: bool,
    /// It is used only while no other link is up.
    #[serde(default)]
    pub drained: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum LinkState {
    Up,
    /// It has carrier, but waits out `updelay` or does not answer probes.
    Waiting,
    Down,
    #[default]
    Missing,
}

/// The greater is the better link.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Speed {
    pub megabits_per_second: u32,
    pub full_duplex: bool,
}

impl Speed {
    /// `None` for a speed of 0.
    pub fn rate(self) -> Option<crate::rate::Rate> {
        crate::rate::Rate::new(u64::from(self.megabits_per_second) * 1_000_000)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum SwitchReason {
    Carrier,
    Probe,
    /// The primary came back.
    Primary,
    Manual,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failovers {
    pub carrier: u64,
    pub probe: u64,
    pub primary: u64,
    pub manual: u64,
}

impl Failovers {
    pub const fn by_reason(self) -> [(&'static str, u64); 4] {
        let Self { carrier, probe, primary, manual } = self;
        [("carrier", carrier), ("probe", probe), ("primary", primary), ("manual", manual)]
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Switch {
    /// The link that last carried traffic. It equals `to` after an outage that
    /// the same link ended.
    pub from: String,
    /// Absent if no link was left.
    pub to: Option<String>,
    pub reason: SwitchReason,
    /// Whether a drain began or ended. The reason is then `manual`.
    #[serde(default)]
    pub for_drain: bool,
    /// Milliseconds since the epoch.
    pub unix_millis: u64,
}

impl Switch {
    /// The reason, for people.
    pub fn cause(&self) -> String {
        if self.for_drain { "drain".to_owned() } else { self.reason.to_string() }
    }
}

/// One pod interface on a bond.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BondUser {
    pub namespace: String,
    pub pod: String,
    pub interface: IfName,
    pub network: NetworkName,
    pub vlan: Option<VlanId>,
    pub dropped_packets: BondDrops,
    #[serde(default)]
    pub mac: Option<Mac>,
    /// Those of the VLANs and macvlans on it too.
    #[serde(default)]
    pub addresses: Vec<IpNet>,
    /// On an uplink: the copies that its broadcasts and multicasts have made for other pods.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub flood_copies: Option<u64>,
}

impl BondUser {
    pub fn pod_name(&self) -> PodName {
        PodName { namespace: self.namespace.clone(), name: self.pod.clone() }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct BondDrops {
    pub no_link: u64,
    pub standby: u64,
    pub echo: u64,
    pub spoofed: u64,
    pub tagged: u64,
    pub control: u64,
    pub error: u64,
    pub flood: u64,
}

impl BondDrops {
    /// Each count with its `reason` label.
    pub fn each(self) -> impl Iterator<Item = (&'static str, u64)> {
        self.by_reason().into_iter().chain([("flood", self.flood)])
    }

    /// The counts of [`Self::each`] that release 0.1.0 has.
    pub const fn by_reason(self) -> [(&'static str, u64); 7] {
        [
            ("no_link", self.no_link),
            ("standby", self.standby),
            ("echo", self.echo),
            ("spoofed", self.spoofed),
            ("tagged", self.tagged),
            ("control", self.control),
            ("error", self.error),
        ]
    }
}

/// The bonds that a request is about.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum BondTarget {
    Pod(Target),
    Uplink(UplinkName),
}
