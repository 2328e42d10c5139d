//! The things that the agent puts in the kernel for one attachment.

use weir_api::rate::Direction;
use weir_dataplane::maps::Hook;

/// The link on which a pacer sits.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Place {
    PodEnd,
    HostEnd,
    /// In the pod for ingress, and on the host for egress.
    Ifb(Direction),
    /// The tap to which a VM's runtime mirrors the pod's interface.
    Tap,
}

impl Place {
    /// The limit that a pacer there serves.
    pub const fn direction(self) -> Direction {
        match self {
            Self::PodEnd => Direction::Egress,
            Self::HostEnd | Self::Tap => Direction::Ingress,
            Self::Ifb(direction) => direction,
        }
    }
}

/// One that belongs on the pod's interface or its host end goes on those of every sibling too.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Resource {
    Hook(Hook),
    FlowTable(Direction),
    /// The connections whose receive windows are steered.
    WindowTable,
    Pacer(Place),
    /// On the pod's interface.
    GsoCap,
    /// The pod's sysctl that has TCP size its packets by their rate.
    TsoSizing,
    Ifb(Direction),
    /// The nftables rule that sends packets to that ifb.
    Forwarding(Direction),
    /// The ifb that release 0.1.0 made in the pod.
    FormerIfb,
    UnshapedSubnets,
    /// A direction's packet rate, connection rate and DSCP.
    Controls(Direction),
    /// Those of exempt bytes, of peer groups, and of what the controls drop.
    OptionalCounters,
    /// The note of which links had a `txqueuelen` of 0 before they got a qdisc.
    QueueLen,
}

impl Resource {
    /// Every one, in an order in which they can be removed.
    pub const ALL: [Self; 26] = [
        Self::GsoCap,
        Self::TsoSizing,
        Self::Pacer(Place::PodEnd),
        Self::Hook(Hook::PodOut),
        Self::Forwarding(Direction::Egress),
        Self::Pacer(Place::Ifb(Direction::Egress)),
        Self::Ifb(Direction::Egress),
        Self::FlowTable(Direction::Egress),
        Self::Pacer(Place::HostEnd),
        Self::Hook(Hook::HostOut),
        Self::Hook(Hook::PodQueue),
        Self::FormerIfb,
        Self::Forwarding(Direction::Ingress),
        Self::Hook(Hook::IfbOut),
        Self::Pacer(Place::Ifb(Direction::Ingress)),
        Self::Ifb(Direction::Ingress),
        Self::Pacer(Place::Tap),
        Self::FlowTable(Direction::Ingress),
        Self::WindowTable,
        Self::UnshapedSubnets,
        Self::Controls(Direction::Ingress),
        Self::Controls(Direction::Egress),
        Self::OptionalCounters,
        Self::Hook(Hook::HostIn),
        Self::Hook(Hook::PodIn),
        Self::QueueLen,
    ];

    /// An ifb with its pacer, and the way there.
    pub const fn ifb_queue(direction: Direction) -> [Self; 3] {
        [Self::Ifb(direction), Self::Pacer(Place::Ifb(direction)), Self::Forwarding(direction)]
    }

    /// The traffic that it serves.
    pub const fn direction(self) -> Option<Direction> {
        match self {
            Self::FlowTable(direction) | Self::Ifb(direction) | Self::Forwarding(direction) => {
                Some(direction)
            }
            Self::Pacer(place) => Some(place.direction()),
            Self::GsoCap | Self::TsoSizing | Self::Hook(Hook::PodOut | Hook::HostIn) => {
                Some(Direction::Egress)
            }
            Self::FormerIfb | Self::WindowTable | Self::Hook(_) => Some(Direction::Ingress),
            Self::UnshapedSubnets | Self::Controls(_) | Self::OptionalCounters | Self::QueueLen => {
                None
            }
        }
    }
}
