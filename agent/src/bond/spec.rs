//! A bond as the reconciler wants it, for the monitor to run.

use std::{sync::Arc, time::Duration};

use weir_api::{
    bond::{BondOptions, MacPolicy},
    bond_status::Speed,
    names::Mac,
};
use weir_dataplane::bond::{BondId, MAX_SEATS, Seat, Trait};

use super::{
    facts::{Facts, Tag},
    selector::Rules,
    sockets::Wire,
    sysfs::LinkFiles,
};

#[derive(Clone)]
pub struct Spec {
    pub id: BondId,
    pub options: BondOptions,
    pub primary: Option<Seat>,
    /// `None` for an uplink.
    pub policy: Option<MacPolicy>,
    pub all_active: bool,
    /// The VLAN of an uplink's probes.
    pub probe_tag: Option<Tag>,
    pub seats: [Option<Seated>; MAX_SEATS],
    /// In the members' namespace.
    pub wire: Arc<Wire>,
}

/// A member that is there, with its hooks in place.
#[derive(Clone)]
pub struct Seated {
    pub facts: Facts,
    /// `None` where sysfs cannot be had.
    pub files: Option<Arc<LinkFiles>>,
    pub speed: Option<Speed>,
    /// For a member that has no address of its own to probe from.
    pub probe_mac: Option<Mac>,
    pub has_xdp: bool,
}

const fn millis(count: u32) -> Duration {
    Duration::from_millis(count as u64)
}

impl Spec {
    pub fn probe_interval(&self) -> Option<Duration> {
        Some(millis(self.options.arp_interval)).filter(|interval| !interval.is_zero())
    }

    pub fn rules(&self) -> Rules {
        Rules {
            primary: self.primary,
            reselect: self.options.primary_reselect,
            updelay: millis(self.options.updelay),
            downdelay: millis(self.options.downdelay),
            missed_max: self.probe_interval().map(|_| self.options.arp_missed_max),
        }
    }

    pub fn traits(&self) -> u64 {
        let traits = [
            (Trait::Probes, self.probe_interval().is_some()),
            (Trait::AllActive, self.all_active),
            (Trait::OwnAddresses, self.policy == Some(MacPolicy::Active)),
            (Trait::Patient, self.options.downdelay != 0),
            (Trait::Announces, self.options.num_grat_arp != 0),
        ];
        traits.into_iter().filter(|(_, holds)| *holds).map(|(bit, _)| bit as u64).sum()
    }

    pub fn seated(&self) -> impl Iterator<Item = (Seat, &Seated)> {
        Seat::all().filter_map(|seat| Some((seat, self.seats[seat.index()].as_ref()?)))
    }

    /// Whether only a poll sees a lost carrier in time. An uplink always is,
    /// since news waits for RTNL, which every ADD on the node takes.
    pub fn needs_poll(&self) -> bool {
        (self.seated().filter(|(_, member)| member.files.is_some()))
            .any(|(_, member)| self.id.is_uplink() || !member.facts.is_reported_promptly())
    }
}
