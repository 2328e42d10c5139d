//! The plugin's questions about uplinks and networks. It never reads the node
//! config itself.

use weir_api::{
    annotations::INTERFACES,
    bond::VlanId,
    interfaces::{self, ExtraInterface},
    names::{PodName, UplinkName},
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

    pub(super) fn plan_interfaces(
        &self,
        pod: Option<&PodName>,
        uid: Option<&str>,
        annotation: Option<&str>,
    ) -> Result<Vec<ExtraInterface>, Refusal> {
        let watched = || {
            let facts =
                self.cluster.pods.get(pod?).filter(|it| uid.is_none_or(|uid| uid == it.uid));
            facts?.annotations.get(INTERFACES).map(String::as_str)
        };
        let namespace = pod.map_or("", |pod| &pod.namespace);
        interfaces::plan(
            annotation.or_else(watched).unwrap_or(""),
            namespace,
            self.config.current(),
        )
        .map_err(|error| RefusalKind::Invalid.because(error.0))
    }
}
