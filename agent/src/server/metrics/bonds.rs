//! The bonds' metrics. A pod on an uplink shows the uplink's links and counts.

use std::collections::BTreeMap;

use anyhow::Result;
use weir_api::bond_status::{BondStatus, Datapath, LinkState, LinkStatus};

use super::page::{Labels, Page, pod_labels, with};

pub fn add(page: &mut Page, bonds: &[BondStatus]) -> Result<()> {
    // Of a pod's old and new sandbox, the later one stays.
    let mut users = BTreeMap::new();
    for bond in bonds {
        for user in &bond.attachments {
            let labels = pod_labels(&user.namespace, &user.pod, &user.interface, &user.network);
            users.insert(labels, (bond, user));
        }
    }
    let pods: Vec<_> = users.iter().map(|(labels, (bond, _))| (labels.clone(), *bond)).collect();
    add_links(page, "bond", &pods)?;
    let drops = users.iter().filter(|(_, (bond, _))| bond.datapath == Datapath::Ebpf);
    page.add(
        "weir_bond_dropped_packets_total",
        "Frames to or from the pod that its bond dropped.",
        drops.flat_map(|(labels, (_, user))| {
            let counts = user.dropped_packets.each();
            counts.map(|(reason, count)| (with(labels, "reason", reason), count as f64))
        }),
    )?;
    page.add(
        "weir_bond_flood_copies_total",
        "Copies of the pod's broadcasts and multicasts for other pods on its uplink.",
        users
            .iter()
            .filter_map(|(labels, (_, user))| Some((labels.clone(), user.flood_copies? as f64))),
    )?;
    let uplinks: Vec<_> = bonds
        .iter()
        .filter_map(|bond| Some((vec![("uplink", bond.uplink.as_ref()?.as_str())], bond)))
        .collect();
    let floods =
        || uplinks.iter().filter_map(|(labels, bond)| Some((labels.clone(), bond.wire_floods?)));
    page.add(
        "weir_uplink_flood_copies_total",
        "Copies for pods of the broadcasts and multicasts that came in on the uplink.",
        floods().map(|(labels, floods)| (labels, floods.copies as f64)),
    )?;
    page.add(
        "weir_uplink_flood_dropped_packets_total",
        "Broadcasts and multicasts that came in on the uplink, and were too many to copy to every pod.",
        floods().map(|(labels, floods)| (labels, floods.dropped_packets as f64)),
    )?;
    add_links(page, "uplink", &uplinks)
}

fn add_links(page: &mut Page, noun: &str, bonds: &[(Labels<'_>, &BondStatus)]) -> Result<()> {
    let mut gauge = |name, help, value: fn(&LinkStatus) -> bool| {
        let samples = bonds.iter().flat_map(|(labels, bond)| {
            bond.links
                .iter()
                .map(move |link| (with(labels, "link", &link.name), value(link).into()))
        });
        page.add(&format!("weir_{noun}_link_{name}"), help, samples)
    };
    gauge("up", "1 if the link has carrier, answers probes and has waited out updelay.", |link| {
        link.state == LinkState::Up
    })?;
    gauge("active", "1 for each link that carries traffic.", |link| link.active)?;
    gauge("drained", "1 if the link is used only while no other is up.", |link| link.drained)?;
    let counted = bonds.iter().filter(|(_, bond)| bond.datapath == Datapath::Ebpf);
    page.add(
        &format!("weir_{noun}_failovers_total"),
        "Times that traffic moved from one link to another, other than for a drain.",
        counted.flat_map(|(labels, bond)| {
            let counts = bond.failovers.by_reason();
            counts.map(|(reason, count)| (with(labels, "reason", reason), count as f64))
        }),
    )
}
