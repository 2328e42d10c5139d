//! One cut under many pods: how soon the network has heard from the last.

use std::{
    collections::BTreeSet,
    io::Read,
    net::IpAddr,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::Instant,
};

use anyhow::{Context, Result, anyhow};
use nix::sys::socket::{setsockopt, sockopt};
use serde_json::{Value, json};
use socket2::{Domain, Protocol, Socket, Type};
use weir_api::bond_status::LinkState;
use weir_tests::{
    conflist::Conflist,
    lan::{Cable, Nic, uplink_config},
    pod::Pod,
    stats,
    wait::{eventually, millis, secs},
};

use super::Bench;
use crate::report::{Bound, Target};

const ARP: u16 = 0x0806;

pub fn uplink(bench: &mut Bench<'_>) -> Result<Value> {
    println!("\nCutting an uplink under {} pods, while others come and go", bench.args.pods);
    let cables = bench.lan.cables(&bench.node, Nic::Veth)?;
    bench.node.write_config(&uplink_config(&cables, json!({})))?;
    let list = Conflist::on_uplink("lan", 0);
    let add = |name: &str| {
        let mut pod = Pod::new(name)?;
        eventually("the uplink takes a pod", || Ok(bench.node.add(&list, &mut pod)?))?;
        anyhow::Ok(pod)
    };
    let pods: Vec<_> =
        (0..bench.args.pods).map(|n| add(&format!("p{n}"))).collect::<Result<_>>()?;

    let is_done = AtomicBool::new(false);
    let times: Vec<_> = thread::scope(|scope| {
        let churn = scope.spawn(|| {
            while !is_done.load(Relaxed) {
                let mut pod = add("passing")?;
                bench.node.del(&list, &mut pod)?;
                pod.remove()?;
            }
            anyhow::Ok(())
        });
        let times: Result<_> =
            (0..bench.args.cuts).map(|_| time_cut(bench, &pods, &cables)).collect();
        is_done.store(true, Relaxed);
        churn.join().map_err(|_| anyhow!("adding pods panicked"))?.and(times)
    })?;
    let (median, worst) = (stats::median(&times), stats::max(&times));
    println!("All were announced after {median:.1} ms in the median, and {worst:.1} ms at worst");
    let (what, case) = ("Worst time to announce all pods, ms", format!("{} pods", pods.len()));
    bench.targets.push(Target::new(what, &case, worst, Bound::AtMost(50.0)));
    Ok(json!({"pods": pods.len(), "announcedMs": times}))
}

/// In ms, from before the request to cut, which itself waits for RTNL.
fn time_cut(bench: &Bench<'_>, pods: &[Pod], cables: &[Cable; 2]) -> Result<f64> {
    let mut active = None;
    for cable in cables {
        active = bench.node.wait_for_link(&pods[0], cable, LinkState::Up)?.active;
    }
    let active = cables.iter().find(|it| Some(&it.name) == active.as_ref()).context("no link")?;
    // Until the last cut's repeats are over.
    thread::sleep(millis(150));
    let arp = Protocol::from(i32::from(ARP.to_be()));
    let mut listener =
        bench.lan.peer.enter(|| Ok(Socket::new(Domain::PACKET, Type::DGRAM, Some(arp))?))?;
    setsockopt(&listener, sockopt::RcvBufForce, &(8 << 20))?;
    listener.set_read_timeout(Some(secs(5)))?;
    let mut unheard: BTreeSet<_> = pods.iter().map(|pod| pod.v4()).collect();
    let start = Instant::now();
    active.cut()?;
    while !unheard.is_empty() {
        let mut packet = [0; 28];
        listener.read_exact(&mut packet).context("a pod was never announced")?;
        unheard.remove(&IpAddr::from([packet[14], packet[15], packet[16], packet[17]]));
    }
    let time = start.elapsed().as_secs_f64() * 1e3;
    active.mend()?;
    Ok(time)
}
