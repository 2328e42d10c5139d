//! Probing each member with ARP requests and neighbour solicitations.

use std::{net::IpAddr, time::Instant};

use weir_api::{bond::MacPolicy, names::Mac};
use weir_dataplane::bond::{MAX_MEMBERS, MemberIndex, MemberMask};

use super::announce::BondContext;
use crate::bond::{announce_set::AnnounceSet, frames::FrameBuilder};

/// What came of one round of probes.
#[derive(Clone, Copy)]
pub struct Round {
    pub probed: MemberMask,
    pub answered: MemberMask,
}

/// The round of probes that is out.
#[derive(Default)]
pub struct ArpMonitor {
    due: Option<Instant>,
    probed: MemberMask,
    /// Each member's count of replies before it.
    replies: [u64; MAX_MEMBERS],
}

impl ArpMonitor {
    pub const fn due(&self) -> Option<Instant> {
        self.due
    }

    /// Ends the last round and sends the next, if that is due. A round always has a
    /// whole interval, however late it left.
    pub fn probe(&mut self, context: &BondContext<'_>, now: Instant) -> Option<Round> {
        let Some(interval) = context.spec.probe_interval() else {
            self.due = None;
            return None;
        };
        if self.due.is_some_and(|due| now < due) {
            return None;
        }
        let replies = context.bond.members.each_ref().map(|member| member.replies.get());
        let answered =
            MemberIndex::all().filter(|it| replies[it.get()] != self.replies[it.get()]).collect();
        let round = Round { probed: self.probed, answered };
        let probed = send_probes(context);
        *self = Self { due: Some(Instant::now() + interval), probed, replies };
        Some(round)
    }
}

fn send_probes(context: &BondContext<'_>) -> MemberMask {
    let (state, options) = (context.bond.state(), &context.spec.options);
    let own = context.ports.values().next().filter(|_| !context.spec.id.is_uplink());
    let announce_set = own.map(|port| port.announce_set()).unwrap_or_default();
    let v4 = options.arp_ip_target.iter().copied().map(IpAddr::from);
    let targets = v4.chain(options.ns_ip6_target.iter().copied().map(IpAddr::from));
    let mut probed = MemberMask::NONE;
    for (member_index, member) in
        context.spec.present().filter(|(member_index, _)| state.carrier().has(*member_index))
    {
        let Some(mac) = member.probe_mac.or(member.link.mac) else { continue };
        // Until an old member has given up the pod's address, a probe from
        // it would draw the pod's traffic back.
        if is_stale(context, &announce_set, mac) && state.active() != Some(member_index) {
            continue;
        }
        for target in targets.clone() {
            let on_uplink = context.spec.probe_tag.as_slice();
            let tags = if own.is_some() { announce_set.tags_toward(target) } else { on_uplink };
            context.spec.socket.send(member.link.index, &FrameBuilder { mac, tags }.probe(target));
        }
        probed = probed.with(member_index);
    }
    probed
}

fn is_stale(context: &BondContext<'_>, announce_set: &AnnounceSet, mac: Mac) -> bool {
    context.spec.policy == Some(MacPolicy::Follow) && announce_set.mac.is_none_or(|own| own == mac)
}
