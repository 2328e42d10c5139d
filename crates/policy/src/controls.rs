//! Which packet rate, connection rate and DSCP apply to an attachment.

use std::{fmt, str::FromStr};

use weir_api::{
    annotations,
    controls::{ControlTerms, Dscp, Frequency},
    rate::Direction,
    status::Sourced,
};
use weir_dataplane::controls::ControlConfig;

use crate::{annotated::Annotated, selection::Selected};

/// Those of one direction.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Controls {
    pub packet_rate: Option<Sourced<Frequency>>,
    pub connection_rate: Option<Sourced<Frequency>>,
    pub dscp: Option<Sourced<Dscp>>,
}

impl Controls {
    pub fn config(&self) -> ControlConfig {
        let rate = |it: &Option<Sourced<Frequency>>| it.as_ref().map(|it| it.value.per_second());
        let dscp = self.dscp.as_ref().map(|it| it.value.get());
        ControlConfig::new(rate(&self.packet_rate), rate(&self.connection_rate), dscp)
    }
}

/// What speaks of one direction of an attachment, and where its mistakes are noted.
pub(crate) struct Sources<'a> {
    pub direction: Direction,
    pub configured: ControlTerms,
    /// `None` for an interface that the pod's annotations do not reach.
    pub pod: Option<Annotated<'a>>,
    pub policies: &'a Selected<'a>,
    pub invalid: &'a mut Vec<String>,
    pub overruled: &'a mut Vec<String>,
}

impl Sources<'_> {
    pub fn decide(mut self) -> Controls {
        let (it, is_lower) = (self.direction, |asked: Frequency, most| asked < most);
        let (packets, connections) =
            (annotations::PACKET_RATE[it], annotations::CONNECTION_RATE[it]);
        Controls {
            packet_rate: self.choose("packet rate", packets, |all| all.packet_rate[it], is_lower),
            connection_rate: self.choose(
                "connection rate",
                connections,
                |all| all.connection_rate[it],
                is_lower,
            ),
            dscp: match it {
                Direction::Egress => {
                    self.choose("DSCP", annotations::DSCP, |all| all.dscp, |_, _| false)
                }
                Direction::Ingress => None,
            },
        }
    }

    /// The CNI config's value, or else the annotation's, unless a policy has one that it may not replace.
    fn choose<T: Copy + PartialEq + fmt::Display + FromStr<Err: fmt::Display>>(
        &mut self,
        noun: &str,
        key: &str,
        field: impl Fn(&ControlTerms) -> Option<T>,
        may_replace: impl Fn(T, T) -> bool,
    ) -> Option<Sourced<T>> {
        let asked = match field(&self.configured) {
            Some(value) => Some((value, "config")),
            None => {
                self.pod.and_then(|pod| pod.read(key, self.invalid)).map(|it| (it, "annotation"))
            }
        };
        let asked = asked.map(|(value, source)| Sourced { value, source: source.to_owned() });
        let Some((value, policy)) = self.policies.first(|it| field(&it.controls)) else {
            return asked;
        };
        match asked {
            Some(asked) if may_replace(asked.value, value) => return Some(asked),
            Some(asked) if asked.value != value => self.overruled.push(format!(
                "the {} {noun} is {value}, not {}: the policy {policy} sets it",
                self.direction, asked.value
            )),
            _ => {}
        }
        Some(Sourced { value, source: format!("policy {policy}") })
    }
}
