//! All that the controller asks of the kernel. Tests put a fake in its place.

use std::{collections::BTreeSet, net::IpAddr};

use anyhow::Result;
use weir_api::{
    bond_status::BondStatus,
    names::{AttachmentId, UplinkName},
    peer_groups::PeerGroups,
    protocol::Refusal,
    record::{NetnsCookie, Record},
};
use weir_dataplane::maps::Slot;
use weir_net::{link::IfIndex, netns::Netns};
use weir_policy::{limits::Plan, sharing::SharedLinks, uplinks::UplinkSpecs};
use weir_wiring::presence::Presence;

use crate::{
    attachment::{
        apply::{Applied, Stage},
        drift::Drift,
        search::Candidate,
    },
    bond::manager::DrainChange,
    sharing::pools::LinkSync,
    status::counters::RepairKind,
};

/// One pass over one attachment that should be served.
pub struct Job<'a> {
    pub record: &'a Record,
    pub plan: &'a Plan,
    pub stage: Stage,
    /// Whether the stock plugin's shaper may go.
    pub may_take_over: bool,
}

pub trait Backend {
    /// Finds the pod's namespace, or proof that it has ended. If there is neither,
    /// the backend lets go of the namespace, in case it alone keeps it alive.
    fn locate(&mut self, record: &Record) -> Result<Presence>;

    fn apply(&mut self, job: &Job<'_>, netns: Netns) -> Result<Applied>;

    /// Removes all that the agent put on an attachment, but may leave hooks that do
    /// nothing any more for [`Self::detach_retired`]. It may be repeated.
    fn release(&mut self, id: AttachmentId, record: Option<&Record>) -> Result<()>;

    /// Detaches one such hook, and says whether there was any.
    fn detach_retired(&mut self) -> bool;

    /// Undoes what ADD wired, for a pod that has ended without a DEL.
    fn unwire(&mut self, record: &Record);

    fn slot(&self, id: AttachmentId) -> Option<Slot>;

    /// The attachments that have anything in the kernel.
    fn attachments(&self) -> Result<BTreeSet<AttachmentId>>;

    /// Whether a DEL has come that the agent was not told of.
    fn has_had_del(&self, id: AttachmentId) -> bool;

    /// The attachments that `drift` may be about.
    fn affected_by(&mut self, drift: &Drift) -> Vec<AttachmentId>;

    /// Looks for each address in the namespaces that are not `claimed`.
    fn find_interfaces(
        &self,
        addresses: &[IpAddr],
        claimed: Vec<NetnsCookie>,
    ) -> Vec<Result<Candidate, String>>;

    /// Notes the index of an interface that has just been found.
    fn note_interface(&self, record: &Record, index: IfIndex) -> Result<()>;

    /// It costs next to nothing while nothing has changed. Returns what it repaired.
    fn sync_uplinks(&mut self, desired: UplinkSpecs) -> Result<Vec<RepairKind>>;

    /// The same for the pools of the links that are `shared`.
    fn sync_pools(&mut self, shared: SharedLinks) -> LinkSync;

    /// It costs nothing while they stay the same.
    fn set_peer_groups(&mut self, groups: &PeerGroups) -> Result<()>;

    /// The largest MTU that all the uplink's links carry.
    fn uplink_mtu(&self, name: &UplinkName) -> Result<u32>;

    fn fail_over_uplink(&self, name: &UplinkName, to: Option<&str>) -> Result<BondStatus, Refusal>;

    fn fail_over(&self, record: &Record, to: Option<&str>) -> Result<BondStatus, Refusal>;

    fn drain_uplink(
        &mut self,
        name: &UplinkName,
        link: &str,
        change: DrainChange,
    ) -> Result<BondStatus, Refusal>;

    fn drain(
        &mut self,
        record: &Record,
        link: &str,
        change: DrainChange,
    ) -> Result<BondStatus, Refusal>;

    /// Drains the links that the Node's annotation names, in every bond.
    fn sync_drains(&mut self, selectors: &[String]) -> Result<()>;

    fn set_bypass(&mut self, on: bool) -> Result<()>;
}
