//! The metrics, built at each scrape so that a deleted pod's
//! series end with it.

mod bonds;
mod page;
mod pools;

use anyhow::Result;
use strum::VariantArray;
use weir_api::{
    condition::Reason,
    node_config::Mode,
    rate::Direction,
    status::{AttachmentStatus, DirectionStatus},
};
use weir_dataplane::maps::MAX_ATTACHMENTS;

use self::page::{Labels, Page, pod_labels, with};
use crate::status::reader::StatusReader;

pub fn render(reader: &StatusReader) -> Result<String> {
    let mut attachments = reader.listing()?.attachments;
    // A pod's new sandbox can start before its old one has ended, and two equal
    // sets of labels would be refused. The newest comes last, and stays.
    attachments.reverse();
    attachments.dedup_by(|a, b| labels_of(a) == labels_of(b));
    attachments.reverse();

    let mut page = Page::default();
    add_traffic(&mut page, &attachments)?;
    add_shaping(&mut page, &attachments)?;
    bonds::add(&mut page, &reader.bonds.listing().bonds)?;
    pools::add(&mut page, &reader.pools()?.pools)?;
    add_agent(&mut page, reader)?;
    Ok(page.0)
}

fn labels_of(it: &AttachmentStatus) -> Labels<'_> {
    pod_labels(&it.namespace, &it.pod, &it.interface, &it.network)
}

fn add_traffic(page: &mut Page, attachments: &[AttachmentStatus]) -> Result<()> {
    for (direction, noun, verb) in
        [(Direction::Egress, "transmit", "sent"), (Direction::Ingress, "receive", "received")]
    {
        let traffic =
            || attachments.iter().map(|each| (labels_of(each), each.direction(direction).traffic));
        page.add(
            &format!("weir_pod_{noun}_bytes_total"),
            &format!("Bytes that the pod {verb}, with every segment's headers from Ethernet up."),
            traffic().map(|(labels, traffic)| (labels, traffic.bytes as f64)),
        )?;
        page.add(
            &format!("weir_pod_{noun}_packets_total"),
            &format!("Packets that the pod {verb}. A GSO packet counts as its segments."),
            traffic().map(|(labels, traffic)| (labels, traffic.packets as f64)),
        )?;
    }
    Ok(())
}

fn add_shaping(page: &mut Page, attachments: &[AttachmentStatus]) -> Result<()> {
    let sides = || {
        attachments.iter().flat_map(|each| {
            Direction::BOTH.map(|direction| {
                (with(&labels_of(each), "direction", direction.as_str()), each.direction(direction))
            })
        })
    };
    let mut add = |name, help, value: fn(&DirectionStatus) -> Option<f64>| {
        page.add(name, help, sides().filter_map(|(labels, side)| Some((labels, value(side)?))))
    };
    add(
        "weir_pod_bandwidth_limit_bytes_per_second",
        "The limit. Absent where there is none.",
        |side| side.limit_bits_per_second.map(|rate| rate.bytes_per_second()),
    )?;
    add(
        "weir_pod_limit_enforced",
        "1 if the limit holds; 0 if one was asked for and does not.",
        |side| {
            (side.limit_bits_per_second.is_some() || side.invalid.is_some())
                .then_some(side.enforced.into())
        },
    )?;
    add("weir_pod_throttled_packets_total", "Packets that had to wait for the limit.", |side| {
        Some(side.traffic.throttled_packets as f64)
    })?;
    add(
        "weir_pod_ecn_marked_packets_total",
        "Packets given an ECN mark to slow their flow.",
        |side| Some(side.traffic.ecn_marked_packets as f64),
    )?;
    add(
        "weir_pod_queue_delay_seconds",
        "How long a bulk packet that arrives now would wait.",
        |side| Some(side.traffic.queue_delay_seconds),
    )?;
    add(
        "weir_pod_guarantee_bytes_per_second",
        "What the pod gets before any class counts. Absent outside of any pool.",
        |side| Some(side.share?.guarantee_bits_per_second as f64 / 8.0),
    )?;
    add(
        "weir_pod_share_bytes_per_second",
        "What the pod gets of its pools now, or would get if it began to send.",
        |side| Some(side.share?.share_bits_per_second as f64 / 8.0),
    )?;
    add(
        "weir_pod_exempt_bytes_total",
        "The part of the pod's bytes whose peer is exempt from the limit.",
        |side| Some(side.traffic.exempt_bytes as f64),
    )?;
    add(
        "weir_pod_packet_limit_per_second",
        "The limit on packets. Absent where there is none.",
        |side| Some(side.packet_rate.as_ref()?.value.per_second() as f64),
    )?;
    add(
        "weir_pod_connection_limit_per_second",
        "The limit on new TCP connections. Absent where there is none.",
        |side| Some(side.connection_rate.as_ref()?.value.per_second() as f64),
    )?;
    let by_group = sides().flat_map(|(labels, side)| {
        side.peer_bytes
            .iter()
            .map(move |(group, bytes)| (with(&labels, "group", group), *bytes as f64))
    });
    page.add(
        "weir_pod_peer_bytes_total",
        "The pod's bytes, by the group of their peer.",
        by_group,
    )?;
    let info = sides().filter(|(_, side)| side.source_name().is_some() || side.share.is_some());
    page.add(
        "weir_pod_limit_info",
        "Always 1. The labels say where the limit comes from, and the class in a pool.",
        info.map(|(labels, side)| {
            let labels = with(&labels, "source", side.source_name().unwrap_or_default());
            (with(&labels, "class", side.share.map_or("", |share| share.class.into())), 1.0)
        }),
    )?;
    page.add(
        "weir_pod_steered_packets_total",
        "TCP packets of the pod's whose receive window was lowered, to slow its ingress.",
        attachments.iter().map(|it| (labels_of(it), it.ingress.traffic.steered_packets as f64)),
    )?;
    let drops = sides().flat_map(|(labels, side)| {
        let by_reason = side.traffic.dropped_packets.each();
        by_reason.map(move |(reason, count)| (with(&labels, "reason", reason), count as f64))
    });
    page.add("weir_pod_dropped_packets_total", "Packets dropped to hold the limit.", drops)
}

fn add_agent(page: &mut Page, reader: &StatusReader) -> Result<()> {
    let status = reader.node();
    let (pacer, attach) = (status.pacer.to_string(), status.attach.to_string());
    let build = vec![("version", status.version.as_str()), ("pacer", &pacer), ("attach", &attach)];
    page.add(
        "weir_build_info",
        "Always 1. The labels say what runs on this node.",
        [(build, 1.0)],
    )?;
    let node = match &status.kubernetes {
        Some(kubernetes) => kubernetes.node.clone(),
        None => nix::unistd::gethostname()?.to_string_lossy().into_owned(),
    };
    page.add(
        "weir_node_info",
        "Always 1. The label is the Node's name, or without Kubernetes the host's.",
        [(vec![("node", node.as_str())], 1.0)],
    )?;
    let count = |reason| {
        status.conditions.iter().chain(&status.warnings).filter(|it| it.reason == reason).count()
    };
    let reasons = Reason::VARIANTS.iter().filter(|reason| **reason != Reason::Unknown);
    page.add(
        "weir_agent_conditions",
        "Problems and warnings that weirctl status lists, by their reason.",
        reasons.map(|reason| (vec![("reason", reason.into())], count(*reason) as f64)),
    )?;
    let config_is_valid = count(Reason::InvalidConfig) == 0;
    for (name, help, value) in [
        (
            "weir_agent_attachments",
            "Pod interfaces that the agent lists.",
            status.attachments as f64,
        ),
        (
            "weir_agent_attachments_max",
            "The most pod interfaces that fit on a node.",
            MAX_ATTACHMENTS.into(),
        ),
        (
            "weir_agent_bypass",
            "1 while every limit is lifted by weirctl bypass.",
            status.bypass.into(),
        ),
        (
            "weir_agent_enforcing",
            "1 in enforce mode, 0 in observe mode.",
            (status.mode == Mode::Enforce).into(),
        ),
        (
            "weir_agent_config_valid",
            "0 while the node config is refused and an older one is in use.",
            config_is_valid.into(),
        ),
        (
            "weir_agent_problems",
            "Problems that weirctl status lists.",
            status.problems.len() as f64,
        ),
    ] {
        page.add(name, help, [(Vec::new(), value)])?;
    }
    page.add(
        "weir_agent_kubernetes_connected",
        "1 while the watch of the API server works. Absent without Kubernetes.",
        status.kubernetes.map(|kubernetes| (Vec::new(), kubernetes.connected.into())),
    )?;
    reader.store.counters.collect().into_iter().try_for_each(|family| page.encode(family))
}
