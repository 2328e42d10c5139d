//! A tenant gains nothing by what it can write or send.

use std::thread;

use weir_api::{condition::Reason, sharing::Class};
use weir_tests::{
    prelude::*,
    slow_link::{TCP_OVERHEAD, UDP_OVERHEAD},
};

use super::{CAPACITY, LINK, add, ensure_near, ensure_shared, pod, start, tcp};
use crate::shaping::evasion::send_past_the_qdisc;

pub fn cases() -> Vec<Case> {
    vec![
        case!(a_class_or_a_guarantee_needs_the_operators_leave).host_only(),
        case!(more_flows_udp_and_a_lower_class_gain_nothing).host_and_newest().exclusive(),
        case!(a_pod_that_goes_round_its_queue_or_claims_an_address_is_held).host_only().exclusive(),
    ]
}

fn a_class_or_a_guarantee_needs_the_operators_leave() -> Result<()> {
    let (node, _peer) = start("link: {device: peer0, egress: 10M, trustedNamespaces: [telco]}")?;
    let asking = Conflist::chained().with(json!({"Class": "High", "egressGuarantee": "4M"}));
    let by_config = add(&node, &asking, Pod::new("config")?)?;
    let trusted = add(&node, &asking, Pod::new("trusted")?.in_namespace("telco"))?;
    let annotated = Pod::new("annotated")?.annotation("weir/egress-guarantee", "4M");
    let annotated = add(&node, &Conflist::chained(), annotated.annotation("weir/class", "high"))?;
    let low = add(&node, &Conflist::chained(), Pod::new("low")?.annotation("weir/class", "low"))?;
    for (pod, class, guarantee, overruled) in [
        (&by_config, Class::Normal, 0, 2),
        (&trusted, Class::Normal, 4_000_000, 1),
        (&annotated, Class::Normal, 0, 1),
        (&low, Class::Low, 0, 0),
    ] {
        let status = node.attachment(pod)?;
        let share = status.egress.share.context("it is in no pool")?;
        ensure!((share.class, share.guarantee_bits_per_second) == (class, guarantee), "{status:?}");
        let mut reasons: Vec<_> = status.conditions.iter().map(|it| it.reason).collect();
        if pod.name == annotated.name {
            ensure!(reasons.pop() == Some(Reason::UnknownAnnotation), "{status:?}");
        }
        ensure!(reasons == vec![Reason::ShareOverruled; overruled], "{status:?}");
        ensure!(status.error.is_none() && status.ingress.share.is_none(), "{status:?}");
    }

    for (key, value) in [("class", json!("gold")), ("ingressGuarantee", json!("4Mbps"))] {
        let list = Conflist::chained().with(json!({key: value}));
        let error = node.add(&list, &mut Pod::numbered()?).err().context("it was accepted")?;
        ensure!(error.to_string().contains(key), "{error}");
    }
    Ok(())
}

fn more_flows_udp_and_a_lower_class_gain_nothing() -> Result<()> {
    let (node, peer) = start(LINK)?;
    let [one, many, udp] = [pod(&node, "one")?, pod(&node, "many")?, pod(&node, "udp")?];
    let low = add(&node, &Conflist::chained(), Pod::new("low")?.annotation("weir/class", "low"))?;
    [&one, &many, &udp, &low].iter().try_for_each(|pod| pod.to(&peer).reach())?;
    let flood = |pod: &Pod, flows| Flood::new(CAPACITY, secs(60)).flows(flows).start(pod.to(&peer));
    let floods = [flood(&udp, 1)?, flood(&low, 64)?];
    let long = Tcp::lasting(secs(60));
    let flows = [long.start(one.to(&peer))?, long.flows(16).start(many.to(&peer))?];
    let bits = || {
        let tcp = flows.iter().map(|it| it.received() as f64 * 8.0 * TCP_OVERHEAD);
        tcp.chain(floods.iter().map(|it| it.received() as f64 * 8.0 * UDP_OVERHEAD)).collect()
    };
    thread::sleep(secs(1));
    let (before, started): (Vec<f64>, _) = (bits(), std::time::Instant::now());
    thread::sleep(secs(2));
    let whole = CAPACITY * started.elapsed().as_secs_f64();
    let after: Vec<f64> = bits();
    let parts: Vec<_> =
        after.iter().zip(before).map(|(after, before)| (after - before) / whole).collect();
    // The low pod's part is 33 packets a second, which `htb` can miss by a quarter. What counts
    // here is that it is not shut out, and is far from the 0.25 of a `normal` pod.
    ensure!((0.015..0.07).contains(&parts[3]), "{parts:.3?}");
    ensure_near("one flow, 16, and UDP", &parts[..3], &[0.32; 3])
}

fn a_pod_that_goes_round_its_queue_or_claims_an_address_is_held() -> Result<()> {
    let (node, peer) = start(LINK)?;
    let [pod, accomplice] = [pod(&node, "web")?, pod(&node, "accomplice")?];
    let load = first_conclusive("the machine offers twice the capacity", || {
        send_past_the_qdisc(&node, &pod, CAPACITY)
    })?;
    ensure!((0.5..=1.2).contains(&load), "{load} of the capacity got past PACKET_QDISC_BYPASS");
    ensure!(node.attachment(&pod)?.egress.traffic.dropped_packets.backstop > 0);

    accomplice.ip(&format!("address add {}/32 dev eth0", peer.v4()))?;
    node.weirctl("set default/accomplice --class low")?;
    let before = node.attachment(&pod)?.egress.traffic.dropped_packets;
    ensure_shared("to an address that a local pod claims", &[pod.to(&peer)], &[1.0])?;
    tcp().flows(8).run(pod.to(&peer))?;
    let after = node.attachment(&pod)?.egress.traffic.dropped_packets;
    ensure!(after.backstop == before.backstop, "honest traffic met the backstop: {after:?}");
    Ok(())
}
