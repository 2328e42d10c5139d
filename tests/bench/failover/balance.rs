//! `balance-xor` over two members of one speed: what it carries, and what a cut costs.

use anyhow::Result;
use serde_json::{Value, json};
use weir_tests::{
    harness::is_emulated,
    lan::{Cable, Nic},
    stats,
    traffic::{Requests, Tcp},
    wait::{millis, secs},
};

use super::{Bench, Driver, Subject};
use crate::{
    report::{Bound, Target},
    table::{Table, figure, spread},
};

const FLOWS: usize = 16;
const REPEATS: usize = 3;
const TABLE: Table = Table(&[
    ("bond", -10),
    ("both Mbit/s", 11),
    ("one Mbit/s", 10),
    ("ratio", 5),
    ("min-max", 11),
    ("median lost", 11),
    ("worst lost", 10),
]);

pub fn balance(bench: &mut Bench<'_>) -> Result<Value> {
    println!("\nbalance-xor by layer3+4, with {FLOWS} flows");
    TABLE.header();
    let mut all = Vec::new();
    for driver in [Driver::Weir].into_iter().chain(bench.has_driver.then_some(Driver::Kernel(100)))
    {
        let keys = json!({"mode": "balance-xor", "xmitHashPolicy": "layer3+4", "datapath": "ebpf"});
        let (lost, [both, one]) = bench.with_pod((driver, Nic::Veth), keys, |subject| {
            Ok((cuts(bench, subject)?, rates(bench, subject)?))
        })?;
        let ratios: Vec<_> = both.iter().zip(&one).map(|(both, one)| both / one).collect();
        let [of_both, of_one] = [&both, &one].map(|rates| figure(stats::median(rates) / 1e6));
        let [median, worst] = [stats::median(&lost), stats::max(&lost)].map(|it| it.to_string());
        TABLE.row([
            driver.label(),
            of_both,
            of_one,
            figure(stats::median(&ratios)),
            spread(&ratios),
            median,
            worst,
        ]);
        if driver == Driver::Weir {
            let case = "balance-xor";
            bench.targets.push(Target::median(
                "Two members over one",
                case,
                &ratios,
                Bound::AtLeast(1.8),
            ));
            bench.targets.push(Target::median(
                "Requests lost to the median cut",
                case,
                &lost,
                Bound::AtMost(1.0),
            ));
        }
        all.push(json!({"driver": driver, "bothBitsPerSecond": both, "oneBitsPerSecond": one, "lost": lost}));
    }
    Ok(json!(all))
}

/// With both members, and with one.
fn rates(bench: &Bench<'_>, subject: &Subject) -> Result<[Vec<f64>; 2]> {
    let rate = if is_emulated() { "20mbit" } else { "500mbit" };
    for Cable { name, .. } in subject.cables {
        subject
            .pod
            .tc(&format!("qdisc add dev {name} root tbf rate {rate} burst 128k latency 20ms"))?;
    }
    let run = || {
        let tcp = Tcp::lasting(secs(4)).warm_up(secs(1)).flows(FLOWS);
        anyhow::Ok(tcp.run(subject.pod.to(&bench.lan.peer))?.steady.goodput())
    };
    let (mut both, mut one) = (Vec::new(), Vec::new());
    for _ in 0..REPEATS {
        bench.settle(subject)?;
        both.push(run()?);
        subject.cables[1].cut()?;
        one.push(run()?);
        subject.cables[1].mend()?;
    }
    Ok([both, one])
}

/// The requests lost to each cut of the link that they take, at one a millisecond.
fn cuts(bench: &Bench<'_>, subject: &Subject) -> Result<Vec<f64>> {
    let sent = |cable: &Cable| {
        let stats = subject.pod.ip_json(&format!("-stats link show {}", cable.name))?;
        anyhow::Ok(stats[0]["stats64"]["tx"]["packets"].as_u64().unwrap_or_default())
    };
    let mut lost = Vec::new();
    for _ in 0..bench.args.cuts {
        bench.settle(subject)?;
        let requests =
            Requests::every(millis(1)).grace(millis(40)).start(subject.pod.to(&bench.lan.peer))?;
        let before = sent(&subject.cables[0])?;
        requests.wait_for_more(30)?;
        let taken = &subject.cables[usize::from(sent(&subject.cables[0])? - before < 20)];
        taken.cut()?;
        requests.wait_for_more(50)?;
        lost.push(requests.stop()?.gaps().into_iter().max().unwrap_or(0) as f64);
        taken.mend()?;
    }
    Ok(lost)
}
