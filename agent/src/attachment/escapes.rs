//! Finding traffic that gets round an attachment's limits, so that none of it is shown
//! as enforced.

use std::time::Instant;

use anyhow::Result;
use weir_api::{
    condition::{Condition, Reason},
    rate::{Direction, PerDirection},
};
use weir_bpf::{CounterMaps, Datapath};
use weir_dataplane::{
    maps::{Attachment, Counters, DropReason, Flags, Slot, Volume},
    wire,
};
use weir_net::{address, nsid::NetnsId, stats, taps};
use weir_wiring::endpoint::Endpoint;

use super::audit::{Audit, Sample};

/// Where to look.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub endpoint: &'a Endpoint<'a>,
    pub nsid: NetnsId,
    pub slot: Slot,
}

/// What is known of one attachment's limited directions.
#[derive(Debug, Default)]
pub struct Escapes {
    audits: PerDirection<Audit>,
    /// Where each direction was counted when its audit began.
    flags: Flags,
}

impl Escapes {
    pub const fn has_unseen_ingress(&self) -> bool {
        self.audits.ingress.has_unseen_traffic
    }

    /// Reads the counters. `entry` is what the programs go by, and `is_rebuilt` says whether
    /// a hook or a queue has just been put in.
    pub fn sample(
        &mut self,
        subject: Subject<'_>,
        entry: &Attachment,
        maps: &CounterMaps,
        is_rebuilt: bool,
    ) -> Result<()> {
        let Subject { endpoint, nsid, slot } = subject;
        let moved = self.flags ^ entry.flags;
        self.flags = entry.flags;
        for direction in Direction::BOTH {
            if !entry.shapers[direction as usize].is_limited() {
                self.audits[direction] = Audit::default();
            }
        }
        if !entry.shapers.iter().any(|limit| limit.is_limited()) {
            return Ok(());
        }
        let indexes: Vec<_> = endpoint.pod_ends().iter().map(|(_, end)| end.link.index).collect();
        let links = stats::sum(&endpoint.host.netlink, nsid, &indexes)?;
        let Some(counted) = maps.counters(slot)? else { return Ok(()) };
        let optional = maps.optional(slot)?;
        for direction in Direction::BOTH {
            let (limit, (passed, counters)) =
                (&entry.shapers[direction as usize], &counted[direction as usize]);
            if !limit.is_limited() {
                continue;
            }
            let mut packets = dropped_behind_links(direction, entry.flags, counters);
            let is_ahead = match direction {
                Direction::Ingress => entry.flags.contains(Flags::INGRESS_CONTROLS_AT_HOST),
                Direction::Egress => !entry.flags.contains(Flags::HOST_IN),
            };
            if !is_ahead {
                let controls = &optional[direction as usize];
                packets += controls.over_packet_rate + controls.over_connection_rate;
            }
            let dropped =
                Volume { packets, bytes: packets * u64::from(endpoint.link.mtu + wire::ETHERNET) };
            let sample =
                Sample { at: Instant::now(), link: links[direction], seen: *passed + dropped };
            let audit = &mut self.audits[direction];
            audit.add(sample, limit);
            if is_rebuilt || moved.intersects(Flags::of(direction)) {
                audit.restart(sample);
                // Only a hook on a host end has a say in how much reaches the pod's link.
                audit.is_link_over_limit &= endpoint.host_end().is_none();
            }
        }
        // What came while no packet socket was open says nothing of a later one.
        let ingress = &mut self.audits.ingress;
        if ingress.is_link_over_limit {
            ingress.is_link_over_limit = taps::exist(&endpoint.netns, endpoint.link.index)?;
        }
        Ok(())
    }

    /// `has_host_out` says whether a hook on the host end holds ingress to the limit.
    pub fn conditions(
        &self,
        subject: Subject<'_>,
        datapath: &Datapath,
        has_host_out: bool,
    ) -> Result<Vec<Condition>> {
        let Subject { endpoint, slot, .. } = subject;
        let (entry, name) = (datapath.maps.attachment(slot)?, &endpoint.link.name);
        let mut found = PerDirection::from_fn(|direction| {
            (self.audits[direction].has_unseen_traffic)
                .then(|| format!("{name} counts traffic that has passed none of Weir's programs"))
        });
        if entry.shapers[Direction::Ingress as usize].is_limited() {
            let misses_host_end =
                !has_host_out || datapath.maps.shaper(slot, Direction::Ingress)?.needs_pod_queue();
            if endpoint.link.is_ipvlan_l3s() {
                found.ingress =
                    Some(format!("{name} is an ipvlan in mode l3s, whose ingress passes no hook"));
            } else if misses_host_end && self.is_read_by_packet_socket(endpoint)? {
                found.ingress =
                    Some(format!("a packet socket reads {name} ahead of Weir's programs"));
            }
        }
        let about = |direction| {
            let message = found[direction].clone()?;
            Some(Condition::new(Reason::TrafficEscapes, message).about(direction))
        };
        Ok(Direction::BOTH.into_iter().filter_map(about).collect())
    }

    /// A capture or a DHCP client has such a socket too. So it counts only on a link that the
    /// kernel has no use for, as gVisor leaves it, or once it has really read too much.
    fn is_read_by_packet_socket(&self, endpoint: &Endpoint<'_>) -> Result<bool> {
        let Endpoint { netns, netlink, link, .. } = endpoint;
        if !taps::exist(netns, link.index)? {
            return Ok(false);
        }
        let has_address =
            address::list(netlink)?.iter().any(|it| it.link == link.index && it.configured);
        Ok(self.audits.ingress.is_link_over_limit || (!has_address && link.controller.is_none()))
    }
}

/// The packets that the pod's links have counted, and a program has then dropped.
fn dropped_behind_links(direction: Direction, flags: Flags, counters: &Counters) -> u64 {
    let count =
        |reasons: &[DropReason]| reasons.iter().map(|it| counters.drops[*it as usize]).sum::<u64>();
    let queue = count(&[
        DropReason::Congestion,
        DropReason::FlowLimit,
        DropReason::Horizon,
        DropReason::Duplicate,
    ]);
    match direction {
        Direction::Ingress if flags.contains(Flags::POD_QUEUE) => {
            queue + count(&[DropReason::Policed])
        }
        Direction::Ingress => count(&[DropReason::Policed]),
        Direction::Egress if flags.contains(Flags::EGRESS_AT_HOST) => {
            queue + count(&[DropReason::Policed])
        }
        Direction::Egress => count(&[DropReason::Backstop]),
    }
}
