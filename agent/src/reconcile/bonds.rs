//! Where the reconciler meets the bonds: uplinks, and `weirctl failover`.

use tracing::warn;
use weir_api::{
    bond::{BondRecord, VlanId},
    bond_status::{BondListing, BondStatus, BondTarget},
    names::UplinkName,
    protocol::{Refusal, RefusalKind, UplinkGrant},
    record::Record,
};

use super::Reconciler;
use crate::{bond, serve::failed, site::Site};

impl Reconciler {
    /// It costs next to nothing while nothing has changed.
    pub(super) fn keep_uplinks(&mut self) {
        let using = self.entries.values().filter_map(|entry| match bond::wiring(&entry.record)? {
            BondRecord::Uplink { uplink, .. } => Some(uplink),
            _ => None,
        });
        let wishes = bond::wishes(self.config.current(), &self.cluster.node, using);
        match self.bonds.keep_uplinks(&mut self.kernel, &self.host, wishes) {
            Ok(repairs) => self.view.telemetry.note_repairs("an uplink", &repairs),
            Err(error) => warn!("cannot keep the uplinks: {error:#}"),
        }
    }

    /// The plugin's question, since it never reads the node config itself.
    pub(super) fn grant_uplink(
        &mut self,
        name: &UplinkName,
        vlan: Option<VlanId>,
        namespace: &str,
    ) -> Result<UplinkGrant, Refusal> {
        let uplink = (self.config.current().uplink_for(name, namespace, vlan))
            .map_err(|problem| RefusalKind::Invalid.because(problem))?;
        let most = uplink.mtu.unwrap_or(u32::MAX);
        if self.bonds.uplink_mtu(name, &self.host.netlink).is_err() {
            // Its links may have come since the last tick.
            self.keep_uplinks();
        }
        let mtu = (self.bonds.uplink_mtu(name, &self.host.netlink))
            .map_err(|error| RefusalKind::Invalid.because(format!("{error:#}")))?;
        Ok(UplinkGrant { mtu: mtu.min(most) })
    }

    pub(super) fn fail_over(
        &self,
        target: &BondTarget,
        to: Option<&str>,
    ) -> Result<BondListing, Refusal> {
        let target = match target {
            BondTarget::Uplink(name) => {
                return Ok(BondListing { bonds: vec![self.bonds.switch_uplink(name, to)?] });
            }
            BondTarget::Pod(target) => target,
        };
        let ids = self.find(target)?;
        let records = ids.iter().filter_map(|id| self.entries.get(id)).map(|entry| &entry.record);
        let bonded: Vec<_> = records.filter_map(|it| Some((it, bond::wiring(it)?))).collect();
        let own = bonded.iter().filter(|(_, wiring)| !wiring.members().is_empty());
        let mut own: Vec<_> = own.collect();
        // Of several bonds, a link's name picks one.
        let has_link =
            |wiring: &BondRecord| wiring.members().iter().any(|it| Some(it.name.as_str()) == to);
        if own.iter().any(|(_, wiring)| has_link(wiring)) {
            own.retain(|(_, wiring)| has_link(wiring));
        }
        if own.is_empty() {
            return Err(RefusalKind::Invalid.because(match bonded.first() {
                Some((record, BondRecord::Uplink { uplink, .. })) => format!(
                    "{} of {} is on the uplink \"{uplink}\", whose pods move together: use --uplink {uplink}",
                    record.interface, target.pod
                ),
                _ => format!("{} has no such bond; `weirctl bonds` shows them", target.pod),
            }));
        }
        let switch = |(record, wiring): &(&Record, &BondRecord)| match wiring {
            BondRecord::Kernel { .. } => self.switch_driver(record, to),
            _ => self.bonds.switch_own(record, &self.host.netlink, to),
        };
        Ok(BondListing { bonds: own.into_iter().map(switch).collect::<Result<_, _>>()? })
    }

    fn switch_driver(&self, record: &Record, to: Option<&str>) -> Result<BondStatus, Refusal> {
        let gone = || RefusalKind::Failed.because("the bond is gone");
        let netns =
            weir_net::netns::Netns::find(&record.netns).map_err(failed)?.ok_or_else(gone)?;
        let site = Site::open(&self.host, &self.kernel.maps, netns, record, &self.dirs.run())
            .map_err(failed)?;
        self.bonds.switch_driver(record, &site, to)
    }
}
