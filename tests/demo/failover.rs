//! A bonded pod whose cables are cut, one after the other.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use weir_api::bond_status::LinkState;
use weir_tests::{
    conflist::Conflist,
    lan::{Lan, Nic},
    node::Node,
    pod::Pod,
    traffic::{Requests, Tcp},
    wait::{millis, secs},
};

const SPACING: Duration = Duration::from_micros(500);
const CUTS: usize = 3;

pub fn show(node: &Node) -> Result<()> {
    println!(
        "\nA pod on a bond of two links, with no bonding driver. It keeps one TCP connection \
         open, and sends a request every {SPACING:?}."
    );
    let lan = Lan::new()?;
    let cables = lan.cables(node, Nic::Veth)?;
    let (list, mut pod) =
        (Conflist::bonded(&cables).named("bonded"), Pod::new("bonded")?.egress("100M"));
    node.add(&list, &mut pod)?;
    let route = pod.to(&lan.peer);
    route.reach()?;
    let tcp = Tcp::lasting(secs(60)).start(route)?;
    for _ in 0..CUTS {
        node.wait_for_link(&pod, &cables[0], LinkState::Up)?;
        let active = node.wait_for_link(&pod, &cables[1], LinkState::Up)?.active;
        let cable =
            cables.iter().find(|it| Some(&it.name) == active.as_ref()).context("no link")?;
        let (requests, start) =
            (Requests::every(SPACING).grace(millis(100)).start(route)?, Instant::now());
        requests.wait_for_more(300)?;
        cable.cut()?;
        requests.wait_for_more(300)?;
        let (length, report) = (start.elapsed(), requests.stop()?);
        let lost = report.gaps().into_iter().max().unwrap_or(0);
        let outage = length.as_secs_f64() * 1e3 * lost as f64 / report.round_trips.len() as f64;
        tcp.wait_for_more(100_000)?;
        println!(
            "  {} cut: outage {outage:.1} ms ({lost} requests lost); the connection lives",
            cable.name
        );
        cable.mend()?;
    }
    tcp.stop()?;
    println!("\n$ weirctl bonds\n{}", node.weirctl("bonds")?.trim_end());
    Ok(node.del(&list, &mut pod)?)
}
