//! What Weir's TCP runs must reach. What must hold always is judged by the
//! worst repeat, and the rest by the median one.

use weir_api::rate::Direction;
use weir_tests::{harness::is_emulated, shaper::Shaper, stats, traffic::Congestion};

use super::{Case, FAR_EXTRA_SECONDS, Load, bulk::Run, distinct};
use crate::report::{
    Bound::{AtLeast, AtMost},
    Target,
};

type Figure = fn(&Run) -> f64;

/// The repeats of one case.
struct Repeats<'a> {
    case: Case,
    all: &'a [Run],
}

pub fn of_tcp(all: &[Run]) -> Vec<Target> {
    let cases = distinct(all.iter().filter(|run| run.shaper == Shaper::Weir).map(|run| run.case));
    let of_case = |case| {
        let repeats = Repeats { case, all };
        [repeats.rate(), repeats.bulk_flows(), repeats.ingress(), repeats.requests()]
            .into_iter()
            .flatten()
    };
    cases.into_iter().flat_map(of_case).collect()
}

impl Repeats<'_> {
    fn of(&self, shaper: Shaper, figure: Figure) -> Vec<f64> {
        let runs = self.all.iter().filter(|run| run.case == self.case && run.shaper == shaper);
        runs.map(figure).collect()
    }

    fn weir(&self, figure: Figure) -> Vec<f64> {
        self.of(Shaper::Weir, figure)
    }

    /// One ratio for each repeat in which both ran.
    fn ratios(&self, over: Shaper, under: Shaper, figure: Figure) -> Vec<f64> {
        self.of(over, figure).iter().zip(self.of(under, figure)).map(|(a, b)| a / b).collect()
    }

    fn rate(&self) -> Vec<Target> {
        let (name, mean) = (&self.case.name(), self.weir(|run| stats::mean(&run.seconds)));
        if self.case.load == Load::Far {
            // A longer run must not hide a slow start.
            let mean =
                self.weir(|run| stats::mean(&run.seconds[..run.seconds.len() - FAR_EXTRA_SECONDS]));
            return vec![Target::median("mean over a 20 ms path", name, &mean, AtLeast(0.9))];
        }
        if self.case.load.is_far() {
            return Vec::new();
        }
        let is_slow = self.case.bits() < 10e6;
        let later = self.weir(|run| stats::mean(&run.seconds[1..]));
        let peak = self.weir(|run| stats::max(&run.seconds));
        let mut targets = vec![
            Target::median("mean", name, &mean, AtLeast(0.93)),
            Target::median("mean after the first second", name, &later, AtLeast(0.92)),
            Target::worst("fullest second", name, &peak, AtMost(if is_slow { 1.15 } else { 1.02 })),
        ];
        if !is_slow {
            let low = self.weir(|run| stats::min(&run.seconds));
            targets.push(Target::worst("emptiest second", name, &low, AtLeast(0.85)));
        }
        targets
    }

    fn bulk_flows(&self) -> Vec<Target> {
        let Case { direction, load, congestion, flows, .. } = self.case;
        let (name, is_100m, mut targets) = (&self.case.name(), self.case.bits() == 100e6, vec![]);
        if flows == 8 {
            let jain = self.weir(|run| run.jain_index);
            targets.push(Target::median("Jain's index", name, &jain, AtLeast(0.95)));
        }
        if flows != 4 || load.is_far() {
            return targets;
        }
        if is_100m {
            let delay = self.weir(|run| run.bulk_rtt_median_ms - run.idle_least_ms);
            targets.push(Target::median("own queueing delay, ms", name, &delay, AtMost(8.0)));
        }
        // BBR does not heed ECN.
        if direction == Direction::Egress || (load, congestion) == (Load::Ecn, Congestion::Cubic) {
            let count = self.weir(|run| run.retransmits as f64);
            targets.push(Target::worst("retransmits", name, &count, AtMost(0.0)));
        } else if is_100m {
            let share = self.weir(|run| run.retransmit_share * 100.0);
            targets.push(Target::median("retransmits without ECN, %", name, &share, AtMost(2.0)));
        }
        targets
    }

    /// Without ECN, ingress must still lose next to nothing.
    fn ingress(&self) -> Vec<Target> {
        let Case { direction, load, flows, .. } = self.case;
        let (name, mut targets) = (&self.case.name(), vec![]);
        if direction != Direction::Ingress || load == Load::Ecn {
            return targets;
        }
        let megabits = self.case.bits() / 1e6;
        let (most_retransmits, least_jain) = match (flows, megabits, load.is_far()) {
            (1 | 4, 10.0 | 100.0, _) | (1 | 4, 1000.0, false) => (0.2, 0.95),
            (128, 100.0, false) => (1.0, 0.9),
            (128, 10.0, false) => (3.0, 0.9),
            _ => return targets,
        };
        let mut judge = |what, figure, bound| {
            targets.push(Target::median(what, name, &self.weir(figure), bound));
        };
        let retransmits: Figure = |run| run.retransmit_share * 100.0;
        judge("ingress retransmits, %", retransmits, AtMost(most_retransmits));
        if flows > 1 {
            judge("ingress Jain's index, steady", |run| run.steady_jain_index, AtLeast(least_jain));
        }
        if flows <= 4 {
            judge("ingress goodput, steady", |run| run.steady_goodput, AtLeast(0.94));
        }
        if flows <= 4 && megabits == 100.0 {
            let paths = load.paths_ms().iter().cycle().take(flows.into());
            let path_ms = paths.sum::<u64>() as f64 / f64::from(flows);
            let delay: Figure = |run| stats::mean(&run.added_delays_ms);
            judge("ingress added delay, ms", delay, AtMost(7.0 + path_ms / 5.0));
        }
        targets
    }

    fn requests(&self) -> Vec<Target> {
        use Shaper::{Cake, Tuned, Weir};
        let Case { load, congestion, flows, .. } = self.case;
        let (name, mut targets) = (&self.case.name(), vec![]);
        if load != Load::Tcp || self.case.bits() < 10e6 {
            return targets;
        }
        let is_headline = self.case.bits() == 100e6
            && congestion == Congestion::Cubic
            && matches!(flows, 4 | 128);
        let (median, p99): (Figure, Figure) =
            (|run| run.request_median_ms, |run| run.request_p99_ms);
        let mut compare = |what, over, under, figure, bound| {
            let ratios = self.ratios(over, under, figure);
            if !ratios.is_empty() {
                targets.push(Target::median(what, name, &ratios, bound));
            }
        };
        // Under emulation even an idle round trip is over a hundredth of the tuned queue.
        let times = match (is_emulated(), is_headline) {
            (true, _) => 10.0,
            (false, true) => 100.0,
            (false, false) => 30.0,
        };
        compare("request median, times quicker than tuned", Tuned, Weir, median, AtLeast(times));
        if is_headline {
            if !is_emulated() {
                let times = if flows == 128 { 50.0 } else { 20.0 };
                compare("request p99, times quicker than tuned", Tuned, Weir, p99, AtLeast(times));
            }
            compare("request median over cake's", Weir, Cake, median, AtMost(1.2));
            compare("request p99 over cake's", Weir, Cake, p99, AtMost(1.2));
            let lost = self.weir(|run| run.requests_lost as f64);
            targets.push(Target::worst("requests lost", name, &lost, AtMost(0.0)));
        }
        targets
    }
}
