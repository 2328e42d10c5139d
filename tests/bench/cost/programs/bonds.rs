//! The bonds' programs, on real pods whose first link is the active one.

use anyhow::{Context, Result, ensure};
use serde_json::json;
use weir_api::{bond_status::LinkState, names::Mac};
use weir_dataplane::{bond::XDP_PROGRAM, maps::Hook};
use weir_tests::{
    conflist::Conflist,
    lan::{Cable, Lan, Nic, uplink_config},
    node::Node,
    pod::Pod,
    wait::eventually,
};

use super::{
    Timing,
    loaded::{Loaded, Stub},
    test_run::{Frame, RUNS, Verdict},
};

/// A test run's frame arrives on loopback, so this is the host's own address.
const LOOPBACK: Mac = Mac([0; 6]);
const BROADCAST: Mac = Mac([0xff; 6]);

pub fn own_links(node: &Node, lan: &Lan) -> Result<Vec<Timing>> {
    let cables = lan.cables(node, Nic::Veth)?;
    // Only this policy has `BondIn`, and it gives `PortIn` the most to do.
    let list = Conflist::bonded(&cables).with(json!({"failOverMac": 1, "xdp": "on"}));
    let mut pod = Pod::new("bonded")?;
    let stubs = Loaded::stubs_of(node, || add(node, &list, &mut pod, &cables))?;
    let mac = address(&pod)?;
    let (inbound, member) = (Frame::to(mac), Hook::MemberIn.program());
    let (bond_in, xdp) = (stubs.nth(Hook::BondIn.program(), 0)?, stubs.nth(XDP_PROGRAM, 0)?);
    // XDP would also pass a frame if it found no bond, but not drop an echo.
    xdp.run(&Frame { to: BROADCAST, from: mac }, Verdict::Drop, 1)?;
    let port = stubs.nth(Hook::PortIn.program(), 0)?;
    let timings = vec![
        port.time("own links", &Frame::from(mac), Verdict::Redirect)?,
        stubs.nth(member, 0)?.time("active", &inbound, Verdict::Redirect)?,
        standby(node, &pod, stubs.nth(member, 1)?, &inbound)?,
        xdp.time("active", &inbound, Verdict::Next)?,
        standby(node, &pod, stubs.nth(XDP_PROGRAM, 1)?, &inbound)?,
        bond_in.time("for the pod", &Frame::to(LOOPBACK), Verdict::Next)?,
        bond_in.time("for another address", &Frame::default(), Verdict::Next)?,
    ];
    node.del(&list, &mut pod)?;
    Ok(timings)
}

/// Untagged, since each run would push or pop one more tag on the same frame.
pub fn uplink(node: &Node, lan: &Lan) -> Result<Vec<Timing>> {
    let cables = lan.cables(node, Nic::Veth)?;
    let (list, mut pod) = (Conflist::on_uplink("lan", 0), Pod::new("shared")?);
    let stubs = Loaded::stubs_of(node, || {
        node.write_config(&uplink_config(&cables, json!({"primary": cables[0].name})))?;
        eventually("the uplink takes a pod", || add(node, &list, &mut pod, &cables))
    })?;
    let mac = address(&pod)?;
    let (inbound, link) = (Frame::to(mac), Hook::UplinkIn.program());
    let port = stubs.nth(Hook::PortIn.program(), 0)?;
    let timings = vec![
        port.time("uplink", &Frame::from(mac), Verdict::Redirect)?,
        stubs.nth(link, 0)?.time("active", &inbound, Verdict::Redirect)?,
        stubs.nth(link, 0)?.time("for the host", &Frame::default(), Verdict::Next)?,
        standby(node, &pod, stubs.nth(link, 1)?, &inbound)?,
    ];
    node.del(&list, &mut pod)?;
    Ok(timings)
}

pub fn add(node: &Node, list: &Conflist, pod: &mut Pod, cables: &[Cable; 2]) -> Result<()> {
    node.add(list, pod)?;
    node.wait_for_link(pod, &cables[1], LinkState::Up)?;
    node.wait_until_active(pod, &cables[0]).map(drop)
}

/// The verdict does not say why a frame was dropped, and the counter does.
fn standby(node: &Node, pod: &Pod, stub: Stub<'_>, frame: &Frame) -> Result<Timing> {
    // Just after a planned switch, the old link still takes unicast.
    eventually("the standby drops", || stub.run(frame, Verdict::Drop, 1))?;
    let dropped = || anyhow::Ok(node.bond(pod)?.attachments[0].dropped_packets.standby);
    let before = dropped()?;
    let timing = stub.time("standby", frame, Verdict::Drop)?;
    ensure!(dropped()? - before >= RUNS, "{} dropped for another reason", stub.program);
    Ok(timing)
}

fn address(pod: &Pod) -> Result<Mac> {
    let link = pod.ip_json(&format!("link show {}", pod.interface))?;
    Ok(link[0]["address"].as_str().context("the pod has no MAC")?.parse()?)
}
