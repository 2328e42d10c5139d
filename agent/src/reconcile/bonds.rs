//! Where the reconciler meets the bonds: uplinks, and `weirctl failover`.

use std::fmt::Display;

use tracing::warn;
use weir_api::{
    bond::BondRecord,
    bond_status::{BondListing, BondStatus, BondTarget},
    protocol::{Refusal, RefusalKind},
    record::Record,
};

use super::{Reconciler, Site, site};
use crate::{
    bond::{self, Visit},
    serve::failed,
};

impl Reconciler {
    /// It costs next to nothing while nothing has changed.
    pub(super) fn keep_uplinks(&mut self) {
        let using = self.entries.values().filter_map(|entry| match bond::wiring(&entry.record)? {
            BondRecord::Uplink { uplink, .. } => Some(uplink),
            _ => None,
        });
        let wishes = bond::wishes(self.config.current(), &self.cluster.node, using);
        match self.bonds.keep_uplinks(&mut self.kernel, &self.host, wishes) {
            Ok(repairs) => self.count_bond_repairs(&"an uplink", &repairs),
            Err(error) => warn!("cannot keep the uplinks: {error:#}"),
        }
    }

    pub(super) fn count_bond_repairs(&self, whose: &dyn Display, repairs: &[&str]) {
        for kind in repairs {
            warn!(kind, "repaired a part of {whose} that was removed or displaced");
            self.view.telemetry.repairs.with_label_values(&[kind]).inc();
        }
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
        let netns = site::find(&record.netns).map_err(failed)?.ok_or_else(gone)?;
        let slot = self.kernel.maps.slot(record.id()).ok_or_else(gone)?;
        let site = Site::open(&self.host, netns, record, self.kernel.maps.owner(slot));
        let visit = Visit { record, site: &site.map_err(failed)?, slot, is_audit: false };
        self.bonds.switch_driver(visit, to)
    }
}
