//! The plugin's question about an uplink. It never reads the node
//! config itself.

use weir_api::{
    bond::VlanId,
    names::UplinkName,
    protocol::{Refusal, RefusalKind, UplinkGrant},
};

use super::Reconciler;
use crate::serve::failed;

/// For an uplink whose links are all away just now.
const DEFAULT_MTU: u32 = 1500;

impl Reconciler {
    pub(super) fn grant_uplink(
        &self,
        name: &UplinkName,
        vlan: Option<VlanId>,
        namespace: &str,
    ) -> Result<UplinkGrant, Refusal> {
        let uplink = (self.config.current().uplink_for(name, namespace, vlan))
            .map_err(|problem| RefusalKind::Invalid.because(problem))?;
        let mut mtus = Vec::from_iter(uplink.mtu);
        for link in uplink.links.iter().filter(|name| name.len() < libc::IFNAMSIZ) {
            mtus.extend(self.host.netlink.link_by_name(link).map_err(failed)?.map(|link| link.mtu));
        }
        Ok(UplinkGrant { mtu: mtus.into_iter().min().unwrap_or(DEFAULT_MTU) })
    }
}
