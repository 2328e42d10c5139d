//! What happens on the link, and the figures that come of it.

use std::{thread, time::Instant};

use anyhow::{Context, Result};
use serde::Serialize;
use weir_api::{rate::Direction, sharing::Class};
use weir_tests::{
    slow_link::TCP_OVERHEAD,
    stats,
    traffic::{Pulses, Requests, Tcp},
    wait::{eventually, millis, secs},
};

use super::{
    lab::{Lab, TEAM, Terms},
    load::{self, Sender, Timeline},
};

/// How often a pod starts and stops. The median counts.
const TURNS: usize = 5;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, clap::ValueEnum, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Scene {
    /// Backlogged pods, and a high pod's requests beside them
    #[value(name = "1-pod")]
    #[strum(to_string = "1-pod")]
    Pods1,
    #[value(name = "4-pods")]
    #[strum(to_string = "4-pods")]
    Pods4,
    #[value(name = "32-pods")]
    #[strum(to_string = "32-pods")]
    Pods32,
    /// 8 pods that each send for 40 ms of the link, and pause for 50 to 150 ms
    OnOff,
    /// 4 backlogged pods, and a high pod that sends 64 KB and pauses for 30 to 50 ms
    Bursts,
    /// A high, a normal, a guaranteed, a limited and a low pod
    Mixed,
    /// One flow, 32 flows and, on egress, a UDP flood
    Flows,
    /// Three pods with a budget of 0.3 of the link, beside one without
    Budget,
    /// A high pod starts and stops beside 4 backlogged ones
    High,
    /// The same with a normal pod that is guaranteed half of the link
    Guaranteed,
    /// The same with a high pod beside 4 low ones
    HighBesideLow,
    /// 20 pods start at once
    Crowd,
    /// The host sends all it can, beside a guaranteed pod and 3 others
    GreedyHost,
    /// A pod floods from every CPU, beside two with one flow
    AllCores,
    /// Two pods talk to each other beside 4 that fill the link
    SameNode,
    #[value(name = "100-pods")]
    #[strum(to_string = "100-pods")]
    Pods100,
}

/// NaN where a scene does not measure it.
#[derive(Debug, Clone, Copy, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Figures {
    /// Of the capacity.
    pub used: f64,
    /// The largest of any pod in any second, as a part of its ideal share.
    pub share_error: f64,
    pub reach_ms: f64,
    pub retake_ms: f64,
    /// Added to the round trip of the high pod's requests.
    pub median_ms: f64,
    pub p99_ms: f64,
    pub retransmitted: f64,
    /// In bits per second.
    pub same_node: f64,
}

const NOTHING: Figures = Figures {
    used: f64::NAN,
    share_error: f64::NAN,
    reach_ms: f64::NAN,
    retake_ms: f64::NAN,
    median_ms: f64::NAN,
    p99_ms: f64::NAN,
    retransmitted: f64::NAN,
    same_node: f64::NAN,
};

const NORMAL: Terms = Terms::of(Class::Normal);

impl Scene {
    pub fn run(self, lab: &mut Lab) -> Result<Figures> {
        let [low, high] = [Class::Low, Class::High].map(Terms::of);
        let guaranteed = |guarantee| Terms { guarantee, ..NORMAL };
        match self {
            Self::Pods1 => backlogged(lab, 1),
            Self::Pods4 => backlogged(lab, 4),
            Self::Pods32 => backlogged(lab, 32),
            Self::Pods100 => backlogged(lab, 100),
            Self::OnOff => on_off(lab),
            Self::Bursts => bursts(lab),
            Self::Mixed => {
                let terms =
                    [high, NORMAL, guaranteed(0.2), Terms { limit: Some(0.03), ..NORMAL }, low];
                let part = (1.0 - 0.2 - 0.03) / 81.0;
                let ideal = [64.0 * part, 8.0 * part, 0.2 + 8.0 * part, 0.03, part];
                lab.arrange(&terms, None)?;
                shares(lab, each_sends(lab, 5)?, &ideal)
            }
            Self::Flows => flows(lab),
            Self::Budget => budget(lab),
            Self::High => comes_and_goes(lab, NORMAL, high, 64.0 / 96.0),
            Self::Guaranteed => comes_and_goes(lab, NORMAL, guaranteed(0.5), 0.6),
            Self::HighBesideLow => comes_and_goes(lab, low, high, 64.0 / 68.0),
            Self::Crowd => crowd(lab),
            Self::GreedyHost => greedy_host(lab),
            Self::AllCores => {
                lab.arrange(&[NORMAL; 3], None)?;
                let mut senders = each_sends(lab, 2)?;
                senders.push(Sender::flood(lab.route(2), |it| it.on_all_cores(), lab.capacity)?);
                shares(lab, senders, &[1.0 / 3.0; 3])
            }
            Self::SameNode => same_node(lab),
        }
    }

    /// Ingress shares TCP from far away alone.
    pub const fn applies_to(self, direction: Direction) -> bool {
        matches!(direction, Direction::Egress)
            || matches!(
                self,
                Self::Pods1
                    | Self::Pods4
                    | Self::Mixed
                    | Self::Flows
                    | Self::Budget
                    | Self::High
                    | Self::Guaranteed
            )
    }
}

fn each_sends(lab: &Lab, pods: usize) -> Result<Vec<Sender>> {
    (0..pods).map(|pod| Sender::tcp(&[lab.route(pod)], 1)).collect()
}

fn all_send(lab: &Lab, pods: usize) -> Result<Vec<Sender>> {
    Ok(vec![Sender::tcp(&(0..pods).map(|pod| lab.route(pod)).collect::<Vec<_>>(), 1)?])
}

/// Normal pods, and behind them a high one.
fn with_a_high_pod(lab: &mut Lab, pods: usize) -> Result<()> {
    lab.arrange(&[vec![NORMAL; pods], vec![Terms::of(Class::High)]].concat(), None)
}

/// The use over `seconds`, and what that adds to the round trip of a request from `pod`.
fn use_and_latency(
    lab: &Lab,
    pod: usize,
    (warm_up, length): (u64, u64),
    start: impl FnOnce() -> Result<Vec<Sender>>,
) -> Result<Figures> {
    let requests = Requests::every(millis(5)).grace(millis(200));
    let idle = requests.count(40).run(lab.route(pod))?.quantile_ms(0.5);
    let senders = start()?;
    thread::sleep(millis(warm_up));
    let asking = requests.start(lab.route(pod))?;
    let used = load::rates(&senders, millis(length)).iter().sum::<f64>() / lab.capacity;
    let asked = asking.stop()?;
    let [median_ms, p99_ms] = [0.5, 0.99].map(|share| (asked.quantile_ms(share) - idle).max(0.0));
    Ok(Figures { used, median_ms, p99_ms, retransmitted: load::stop(senders)?, ..NOTHING })
}

fn backlogged(lab: &mut Lab, pods: usize) -> Result<Figures> {
    with_a_high_pod(lab, pods)?;
    use_and_latency(lab, pods, (1000, 2000), || all_send(lab, pods))
}

fn crowd(lab: &mut Lab) -> Result<Figures> {
    with_a_high_pod(lab, 20)?;
    use_and_latency(lab, 20, (0, 500), || all_send(lab, 20))
}

fn on_off(lab: &mut Lab) -> Result<Figures> {
    with_a_high_pod(lab, 8)?;
    let (bytes, pause) = ((lab.capacity * 0.04 / 8.0) as usize, millis(50)..millis(150));
    let pulses = |pod| Pulses { bytes, pause: pause.clone(), seed: pod as u64 };
    let start = || (0..8).map(|pod| Sender::pulses(lab.route(pod), pulses(pod))).collect();
    use_and_latency(lab, 8, (500, 3000), start)
}

fn bursts(lab: &mut Lab) -> Result<Figures> {
    with_a_high_pod(lab, 4)?;
    use_and_latency(lab, 4, (500, 3000), || {
        let mut senders = all_send(lab, 4)?;
        let pulses = Pulses { bytes: 64_000, pause: millis(30)..millis(50), seed: 1 };
        senders.push(Sender::pulses(lab.route(4), pulses)?);
        Ok(senders)
    })
}

/// Two seconds in a row, after one to settle.
fn shares(lab: &Lab, senders: Vec<Sender>, ideal: &[f64]) -> Result<Figures> {
    thread::sleep(secs(1));
    let seconds = [(); 2].map(|()| load::rates(&senders, secs(1)));
    let error = |(rate, ideal): (&f64, &f64)| (rate / lab.capacity / ideal - 1.0).abs();
    let errors: Vec<_> =
        seconds.iter().flat_map(|rates| rates.iter().zip(ideal).map(error)).collect();
    Ok(Figures {
        used: seconds.iter().flatten().sum::<f64>() / 2.0 / lab.capacity,
        share_error: stats::max(&errors),
        retransmitted: load::stop(senders)?,
        ..NOTHING
    })
}

fn flows(lab: &mut Lab) -> Result<Figures> {
    lab.arrange(&[NORMAL; 3], None)?;
    let mut senders = vec![Sender::tcp(&[lab.route(0)], 1)?, Sender::tcp(&[lab.route(1)], 32)?];
    if lab.direction == Direction::Egress {
        senders.push(Sender::flood(lab.route(2), |flood| flood, lab.capacity)?);
    }
    let ideal = vec![1.0 / senders.len() as f64; senders.len()];
    shares(lab, senders, &ideal)
}

fn budget(lab: &mut Lab) -> Result<Figures> {
    lab.arrange(&[NORMAL; TEAM + 1], Some(0.3))?;
    shares(lab, each_sends(lab, TEAM + 1)?, &[0.1, 0.1, 0.1, 0.7])
}

/// The pods keep their guarantees, and a tenth of the rest.
fn greedy_host(lab: &mut Lab) -> Result<Figures> {
    let terms =
        [Terms { guarantee: 0.3, ..NORMAL }, NORMAL, NORMAL, NORMAL, Terms::of(Class::High)];
    lab.arrange(&terms, None)?;
    let host = lab.link.host(&lab.node)?;
    let mut kept = f64::NAN;
    let figures = use_and_latency(lab, 4, (0, 2000), || {
        let mut senders = each_sends(lab, 4)?;
        senders.push(Sender::tcp(&[host.to(&lab.link.near)], 1)?);
        thread::sleep(secs(1));
        kept = load::rates(&senders, secs(1))[0] / lab.capacity / terms[0].guarantee;
        Ok(senders)
    })?;
    Ok(Figures { share_error: (1.0 - kept).max(0.0), ..figures })
}

fn same_node(lab: &mut Lab) -> Result<Figures> {
    lab.arrange(&[NORMAL; 5], None)?;
    let senders = all_send(lab, 4)?;
    thread::sleep(secs(1));
    let local = Tcp::lasting(millis(1200)).start(lab.pods[0].to(&lab.pods[4]))?;
    let used = load::rates(&senders, secs(1)).iter().sum::<f64>() / lab.capacity;
    let same_node = local.wait()?.received.mean();
    Ok(Figures { used, same_node, retransmitted: load::stop(senders)?, ..NOTHING })
}

/// A rate is reached once a window begins whose mean is 90% of it.
fn comes_and_goes(lab: &mut Lab, others: Terms, newcomer: Terms, share: f64) -> Result<Figures> {
    lab.arrange(&[others, others, others, others, newcomer], None)?;
    let (window, stay) = match lab.direction {
        Direction::Egress => (millis(20), millis(300)),
        Direction::Ingress => (millis(50), millis(700)),
    };
    let senders = all_send(lab, 4)?;
    thread::sleep(millis(700));
    let (mut reach, mut retake) = (Vec::new(), Vec::new());
    for _ in 0..TURNS {
        // It sends one long burst, so that the time of its last byte is known.
        let bytes = (share * lab.capacity * stay.as_secs_f64() / 8.0) as usize;
        let pulses = Pulses { bytes, pause: stay..stay, seed: 0 };
        let (newcomer, started) = ([Sender::pulses(lab.route(4), pulses)?], Instant::now());
        let is_late = || started.elapsed() > 3 * stay;
        let is_done = || newcomer[0].bits() >= (bytes * 8) as f64 * TCP_OVERHEAD;
        let timeline = Timeline::record(&newcomer, || is_done() || is_late());
        reach.push(timeline.millis_until(0.9 * share * lab.capacity, window));
        eventually("the burst has arrived", || is_done().then_some(()).context("it has not"))?;
        let ended = Instant::now();
        let timeline = Timeline::record(&senders, || ended.elapsed() > stay.mul_f64(0.9));
        retake.push(timeline.millis_until(0.9 * lab.capacity, window));
        load::stop(newcomer.into())?;
    }
    let (reach_ms, retake_ms) = (stats::median(&reach), stats::median(&retake));
    Ok(Figures { reach_ms, retake_ms, retransmitted: load::stop(senders)?, ..NOTHING })
}
