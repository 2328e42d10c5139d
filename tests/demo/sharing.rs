//! Batch pods fill the node's link, and a `high` pod comes and goes.

use std::{thread, time::Instant};

use anyhow::Result;
use weir_tests::{
    conflist::Conflist,
    node::Node,
    pod::Pod,
    slow_link::SlowLink,
    traffic::{Requests, Route, Running, Tcp, TcpReport},
    wait::{PATIENCE, millis},
};

const STEP_MS: u64 = 700;

pub fn show(node: &Node) -> Result<()> {
    println!(
        "\nThree batch pods fill a link of 100M. A fourth, with weir/class: high, sends small \
         requests, and for a while all it can."
    );
    let link = SlowLink::new(node, 100e6)?;
    let add = |mut pod| node.add(&Conflist::chained(), &mut pod).map(|_| pod);
    let batch =
        [add(Pod::new("batch-1")?)?, add(Pod::new("batch-2")?)?, add(Pod::new("batch-3")?)?];
    let api = add(Pod::new("api")?.annotation("weir/class", "high"))?;
    let (routes, route) = (batch.each_ref().map(|pod| pod.to(&link.near)), api.to(&link.near));

    println!("\nWithout sharing");
    come_and_go(&routes, route)?;
    let config = "link: {egress: 95M, maxClass: high}";
    node.write_config(config)?;
    batch.iter().chain([&api]).try_for_each(|pod| node.check(&Conflist::chained(), pod))?;
    println!("\nWith {config}");
    come_and_go(&routes, route)
}

fn come_and_go(batch: &[Route<'_>], api: Route<'_>) -> Result<()> {
    let tcp = Tcp::lasting(PATIENCE);
    let batch = tcp.flows(4).start_over(batch)?;
    thread::sleep(millis(STEP_MS));
    step("batch alone", &batch, None, api)?;
    let high = tcp.start(api)?;
    // Past its slow start, as the batch pods are.
    thread::sleep(millis(STEP_MS));
    step("high sends", &batch, Some(&high), api)?;
    high.stop()?;
    step("high has stopped", &batch, None, api)?;
    batch.stop().map(drop)
}

fn step(
    title: &str,
    batch: &Running<TcpReport>,
    high: Option<&Running<TcpReport>>,
    api: Route<'_>,
) -> Result<()> {
    let received = || [batch.received(), high.map_or(0, Running::received)];
    let (requests, before, started) =
        (Requests::every(millis(10)).start(api)?, received(), Instant::now());
    thread::sleep(millis(STEP_MS));
    let (after, micros) = (received(), started.elapsed().as_micros() as f64);
    let [batch, high] = [0, 1].map(|index| (after[index] - before[index]) as f64 * 8.0 / micros);
    let round_trip = requests.stop()?.quantile_ms(0.5);
    println!(
        "  {title:<17} batch {batch:5.1} Mbit/s   high {high:5.1} Mbit/s   round trip {round_trip:5.2} ms"
    );
    Ok(())
}
