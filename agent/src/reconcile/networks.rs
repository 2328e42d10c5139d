//! The plugin's question about an uplink. It never reads the node
//! config itself.

use weir_api::{
    bond::VlanId,
    names::UplinkName,
    protocol::{Refusal, RefusalKind, UplinkGrant},
};

use super::Reconciler;

impl Reconciler {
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
}
