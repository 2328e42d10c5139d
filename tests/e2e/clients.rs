//! Weir as real clients see it: libcni's `cnitool`, `promtool`, Prometheus, podman and systemd.

mod podman;
mod systemd;

use std::{
    fs,
    io::{self, Read},
    net::{TcpListener, TcpStream},
    process::Command,
    thread,
    time::{SystemTime, UNIX_EPOCH},
};

use weir_api::{protocol::Request, status::Listing};
use weir_tests::{agent, prelude::*, prometheus, sandbox::scratch, traffic::Route};

const SENT: &str = "weir_pod_transmit_bytes_total";
const RECEIVED: &str = "weir_pod_receive_bytes_total";

pub fn cases() -> Vec<Case> {
    let mut cases = vec![
        case!(cnitool_drives_a_conflist).host_only().needs(Need::Tool("cnitool")),
        case!(promtool_accepts_the_metrics).host_only().needs(Need::Tool("promtool")),
        case!(every_alert_fires_and_stays_quiet).host_only().needs(Need::Tool("promtool")),
        case!(prometheus_rate_agrees_with_bytes_received)
            .host_only()
            .needs(Need::Tool("prometheus")),
    ];
    cases.extend(podman::cases());
    cases.extend(systemd::cases());
    cases
}

fn cnitool_drives_a_conflist() -> Result<()> {
    let node = Node::start()?;
    let peer = node.peer()?;
    let conf_dir = scratch("net.d");
    fs::create_dir(&conf_dir)?;
    for list in [Conflist::chained(), Conflist::routed()] {
        fs::write(conf_dir.join("10-test.conflist"), list.to_json().to_string())?;
        let pod = Pod::new("web")?.egress("10M");
        let cnitool = |verb| {
            (Command::new("cnitool").args([verb, &*list.name]).arg(pod.path()))
                .env("NETCONFPATH", &conf_dir)
                .env("CNI_PATH", node.cni_path())
                .env("CNI_ARGS", pod.cni_args())
                .env("CAP_ARGS", json!(pod.capability_args()).to_string())
                .text()
        };

        let result: Value = serde_json::from_str(&cnitool("add")?)?;
        let address = result["ips"][0]["address"].as_str().context("no address")?;
        ensure!(pod.ip("address show eth0")?.contains(address), "the pod lacks {address}");
        cnitool("check")?;
        let enforced = [("direction", "egress")];
        ensure!(node.metrics()?.of(&pod, "weir_pod_limit_enforced", &enforced)? == 1.0);
        let tcp = Tcp::lasting(secs(2)).flows(4).run(pod.to(&peer))?;
        ensure!((1e6..10.5e6).contains(&tcp.received.mean()), "{:?}", tcp.received);

        cnitool("del")?;
        cnitool("del")?;
        ensure!(pod.link_names()? == ["lo"]);
        ensure!(node.ask::<Listing>(Request::List)?.attachments.is_empty());
        ensure!(cnitool("check").is_err(), "CHECK passed for a deleted pod");
    }
    Ok(())
}

fn promtool_accepts_the_metrics() -> Result<()> {
    let node = Node::start()?;
    let peer = node.peer()?;
    let mut limited = Pod::new("limited")?.ingress("10M").egress("10M");
    let mut free = Pod::new("free")?;
    for pod in [&mut limited, &mut free] {
        node.add(&Conflist::chained(), pod)?;
        pod.to(&peer).reach()?;
        ensure!(node.metrics()?.of(pod, SENT, &[])? > 0.0);
    }
    let text = node.metrics()?.text;
    let checked = Command::new("promtool").args(["check", "metrics"]).feed(text.as_bytes())?;
    ensure!(checked.status.success(), "{}", String::from_utf8_lossy(&checked.stderr));
    Ok(())
}

fn every_alert_fires_and_stays_quiet() -> Result<()> {
    let (rules, tests) = (scratch("alerts.yaml"), scratch("tests.yaml"));
    let alerts = include_str!("../../deploy/helm/weir/files/alerts.yaml");
    let cases = include_str!("alerts_test.yaml");
    for alert in alerts.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        for case in [format!("- alertname: {alert}\n"), format!("- {{alertname: {alert},")] {
            ensure!(cases.contains(&case), "{alert} is not tested both firing and quiet");
        }
    }
    fs::write(rules, alerts)?;
    fs::write(&tests, cases)?;
    let output = Command::new("promtool").args(["test", "rules"]).arg(tests).output()?;
    let said = [output.stdout, output.stderr].concat();
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&said));
    Ok(())
}

fn prometheus_rate_agrees_with_bytes_received() -> Result<()> {
    let node = Node::start()?;
    let _prometheus = start_prometheus()?;
    let peer = node.peer()?;
    let (mut sender, mut receiver) = (Pod::new("sender")?.egress("10M"), Pod::new("receiver")?);
    node.add(&Conflist::chained(), &mut sender)?;
    node.add(&Conflist::chained(), &mut receiver)?;
    let sent = format!("{SENT}{{namespace='default',pod='sender'}}");
    let received = format!("{RECEIVED}{{namespace='default',pod='receiver'}}");

    let before = next_scrape(&sent)?;
    let tcp_payload = transfer(sender.to(&peer), 2_000_000)?;
    let udp = Numbered::every(millis(1)).count(1000).size(1000).run(peer.to(&receiver))?;
    let after = next_scrape(&sent)?;

    // The counters include each packet's headers, from Ethernet up.
    let tcp_bytes = tcp_payload as f64 * 1514.0 / 1448.0;
    let udp_bytes = (udp.sent - udp.lost) as f64 * 1042.0;
    // A window that just holds both scrapes leaves nothing to extrapolate.
    let window = (after - before) * 1e3 + 2.0;
    for (series, bytes) in [(sent, tcp_bytes), (received, udp_bytes)] {
        let rate = value_of(&format!("rate({series}[{window:.0}ms]@{after})"))?;
        let expected = bytes / (after - before);
        ensure!((rate / expected - 1.0).abs() < 0.03, "{series}: {rate} B/s, not {expected}");
    }
    Ok(())
}

fn start_prometheus() -> Result<Daemon> {
    let job = json!({
        "job_name": "weir",
        "scrape_interval": "500ms",
        "static_configs": [{"targets": [agent::ADDRESS]}],
    });
    prometheus::start(&json!({"scrape_configs": [job]}))
}

/// The value of the answer's first series.
fn value_of(expression: &str) -> Result<f64> {
    let series = prometheus::query(expression)?;
    let value = series.first().and_then(|series| series["value"][1].as_str());
    Ok(value.with_context(|| format!("{expression} has no value"))?.parse()?)
}

/// Waits for a scrape that starts after this call, and returns its time.
fn next_scrape(series: &str) -> Result<f64> {
    let now = SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs_f64();
    eventually("Prometheus scrapes the agent", || {
        let time = value_of(&format!("timestamp({series})"))?;
        ensure!(time > now, "the last sample is from {time}");
        Ok(time)
    })
}

/// Sends `bytes` over TCP, and returns how many arrived.
fn transfer(route: Route<'_>, bytes: u64) -> Result<u64> {
    let listener = route.to.enter(|| Ok(TcpListener::bind((route.address, 0))?))?;
    let mut stream = route.from.enter(|| Ok(TcpStream::connect(listener.local_addr()?)?))?;
    thread::spawn(move || io::copy(&mut io::repeat(0).take(bytes), &mut stream));
    let arrived = io::copy(&mut listener.accept()?.0, &mut io::sink())?;
    ensure!(arrived == bytes, "{arrived} of {bytes} bytes arrived");
    Ok(arrived)
}
