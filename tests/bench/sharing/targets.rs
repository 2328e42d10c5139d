//! What Weir's runs must reach. The other scenes are only reported.

use weir_api::{rate::Direction, status::Pacer};

use super::{Run, lab::Scheme, scenes::Scene};
use crate::report::{
    Bound::{AtLeast, AtMost},
    Target,
};

pub fn of(run: &Run, pacer: Pacer) -> Vec<Target> {
    let Run { link_bits_per_second: link, direction, scene, scheme, figures } = run;
    if *scheme != Scheme::Weir {
        return Vec::new();
    }
    let by_pacer = |fq: f64, htb: f64| if pacer == Pacer::Fq { fq } else { htb };
    let is_egress = *direction == Direction::Egress;
    let mut targets = Vec::new();
    let mut add = |what, measured, bound| {
        targets.push(Target::new(what, &format!("{link} {direction} {scene}"), measured, bound));
    };
    match scene {
        Scene::Pods1 | Scene::Pods4 | Scene::Pods32 => {
            let least = if is_egress { by_pacer(0.97, 0.95) } else { 0.9 };
            add("use of the capacity", figures.used, AtLeast(least));
        }
        Scene::OnOff | Scene::Bursts => {
            add("use under changing load", figures.used, AtLeast(by_pacer(0.9, 0.8)));
        }
        Scene::Mixed | Scene::Flows | Scene::Budget => {
            let most = if is_egress { by_pacer(0.03, 0.05) } else { 0.15 };
            add("error of a share over a second", figures.share_error, AtMost(most));
        }
        Scene::High | Scene::Guaranteed | Scene::HighBesideLow => {
            let most = if is_egress { by_pacer(25.0, 100.0) } else { 300.0 };
            add("ms until a pod has its share", figures.reach_ms, AtMost(most));
            if is_egress {
                add(
                    "ms until the others have the link",
                    figures.retake_ms,
                    AtMost(by_pacer(50.0, 100.0)),
                );
            }
        }
        _ => {}
    }
    if !is_egress {
        add("part retransmitted", figures.retransmitted, AtMost(0.01));
    } else if *scene == Scene::Pods4 {
        add("ms added to a round trip, median", figures.median_ms, AtMost(by_pacer(0.5, 1.0)));
        add("ms added to a round trip, p99", figures.p99_ms, AtMost(by_pacer(3.0, 10.0)));
    }
    targets
}
