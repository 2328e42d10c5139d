//! Which annotations belong on which object, and what is wrong with one that does not.

use weir_api::{
    annotations::{self as keys, Annotations},
    controls::{Dscp, Frequency},
    node_config::Mode,
    rate::{Burst, Rate},
    sharing::{Capacity, Class, GUARANTEE_RESOURCES},
    text::Quoted,
};

use crate::values::{Subnets, Switch};

/// The most stray keys of one object that are kept and reported.
pub const MAX_STRAY: usize = 8;
/// A key that is at most this many edits from one of Weir's was meant to be that one.
const MAX_EDITS: usize = 2;

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Object {
    Pod,
    Namespace,
    Node,
}

#[derive(Debug, Clone, Copy)]
enum Syntax {
    Rate,
    Burst,
    Capacity,
    Class,
    Frequency,
    Dscp,
    Switch,
    Mode,
    Subnets,
    /// ADD reads it, and fails on a mistake.
    Interfaces,
    /// Only the node can tell whether they exist.
    Links,
}

const KEYS: [(Object, &str, Syntax); 26] = [
    (Object::Pod, keys::BANDWIDTH.ingress, Syntax::Rate),
    (Object::Pod, keys::BANDWIDTH.egress, Syntax::Rate),
    (Object::Pod, keys::STANDARD_BANDWIDTH.ingress, Syntax::Rate),
    (Object::Pod, keys::STANDARD_BANDWIDTH.egress, Syntax::Rate),
    (Object::Pod, keys::BURST.ingress, Syntax::Burst),
    (Object::Pod, keys::BURST.egress, Syntax::Burst),
    (Object::Pod, keys::STEER_WINDOWS, Syntax::Switch),
    (Object::Pod, keys::CLASS, Syntax::Class),
    (Object::Pod, keys::PACKET_RATE.ingress, Syntax::Frequency),
    (Object::Pod, keys::PACKET_RATE.egress, Syntax::Frequency),
    (Object::Pod, keys::CONNECTION_RATE.ingress, Syntax::Frequency),
    (Object::Pod, keys::CONNECTION_RATE.egress, Syntax::Frequency),
    (Object::Pod, keys::DSCP, Syntax::Dscp),
    (Object::Pod, keys::INTERFACES, Syntax::Interfaces),
    (Object::Namespace, keys::DEFAULT_BANDWIDTH.ingress, Syntax::Rate),
    (Object::Namespace, keys::DEFAULT_BANDWIDTH.egress, Syntax::Rate),
    (Object::Namespace, keys::MAX_BANDWIDTH.ingress, Syntax::Rate),
    (Object::Namespace, keys::MAX_BANDWIDTH.egress, Syntax::Rate),
    (Object::Namespace, keys::PER_NODE_BANDWIDTH.ingress, Syntax::Rate),
    (Object::Namespace, keys::PER_NODE_BANDWIDTH.egress, Syntax::Rate),
    (Object::Namespace, keys::MAX_CLASS, Syntax::Class),
    (Object::Namespace, keys::UNSHAPED_SUBNETS, Syntax::Subnets),
    (Object::Node, keys::MODE, Syntax::Mode),
    (Object::Node, keys::DRAINED_LINKS, Syntax::Links),
    (Object::Node, keys::LINK_BANDWIDTH.ingress, Syntax::Capacity),
    (Object::Node, keys::LINK_BANDWIDTH.egress, Syntax::Capacity),
];

impl Object {
    /// Its keys, but for those of a node's uplinks.
    pub fn keys(self) -> impl Iterator<Item = &'static str> {
        KEYS.iter().filter(move |(object, ..)| *object == self).map(|(_, key, _)| *key)
    }

    /// Whether Weir reads the key on this object.
    pub fn has(self, key: &str) -> bool {
        self.keys().any(|own| own == key)
            || (self == Self::Node && key.starts_with(keys::UPLINK_PREFIX))
    }

    /// Whether the key was meant for Weir, which does not read it on this object.
    pub fn is_stray(self, key: &str) -> bool {
        let key_in_lower_case = key.to_ascii_lowercase();
        !self.has(key)
            && (key_in_lower_case.starts_with("weir/") || meant(&key_in_lower_case).is_some())
    }

    /// Whether Weir reads the key on this object, and cannot read the value.
    pub fn refuses(self, key: &str, value: &str) -> bool {
        let found = KEYS.iter().find(|(object, own, _)| (*object, *own) == (self, key));
        found.is_some_and(|(.., syntax)| !syntax.accepts(value))
    }

    /// What is wrong with each stray key, and what to write instead.
    pub fn stray_keys(self, annotations: &Annotations) -> Vec<String> {
        let stray = annotations.keys().filter(|key| self.is_stray(key)).take(MAX_STRAY);
        let message =
            |key: &String| format!("the {self}'s {} is ignored: {}", Quoted(key), self.advice(key));
        stray.map(message).collect()
    }

    fn advice(self, key: &str) -> String {
        if [GUARANTEE_RESOURCES.ingress, GUARANTEE_RESOURCES.egress].contains(&key) {
            return "it is no annotation; a container requests it under resources.limits".into();
        }
        if key.starts_with(keys::UPLINK_PREFIX) {
            return "it belongs on a node".into();
        }
        let own = self.keys().collect::<Vec<_>>().join(", ");
        match meant(&key.to_ascii_lowercase()) {
            Some((object, meant)) if object == self => format!("did you mean {meant}?"),
            Some((object, meant)) => format!("{meant} belongs on a {object}; a {self} takes {own}"),
            None => format!("a {self} takes {own}"),
        }
    }
}

impl Syntax {
    fn accepts(self, value: &str) -> bool {
        match self {
            Self::Rate => value.parse::<Rate>().is_ok(),
            Self::Burst => value.parse::<Burst>().is_ok(),
            Self::Capacity => value.parse::<Capacity>().is_ok(),
            Self::Class => value.parse::<Class>().is_ok(),
            Self::Frequency => value.parse::<Frequency>().is_ok(),
            Self::Dscp => value.parse::<Dscp>().is_ok(),
            Self::Switch => value.parse::<Switch>().is_ok(),
            Self::Mode => value.parse::<Mode>().is_ok(),
            Self::Subnets => Subnets::read(value).problem.is_none(),
            Self::Interfaces | Self::Links => true,
        }
    }
}

/// The key of Weir's that `key`, in lower case, is a slip for. People also give Weir a domain.
fn meant(key: &str) -> Option<(Object, &'static str)> {
    let key = match key.split_once('/') {
        Some((domain, name)) if domain.starts_with("weir.") => &format!("weir/{name}"),
        _ => key,
    };
    let candidates = KEYS.iter().filter(|(_, own, _)| own.len().abs_diff(key.len()) <= MAX_EDITS);
    let edits = candidates.map(|(object, own, _)| (strsim::osa_distance(key, own), *object, *own));
    let (edits, object, own) = edits.min_by_key(|(edits, ..)| *edits)?;
    (edits <= MAX_EDITS).then_some((object, own))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn said(object: Object, key: &str) -> String {
        object.stray_keys(&[(key.to_owned(), "1M".to_owned())].into()).concat()
    }

    #[test]
    fn a_stray_key_gets_the_right_one() {
        for (object, key, advice) in [
            (Object::Pod, "weir/egress-bandwith", "did you mean weir/egress-bandwidth?"),
            (Object::Pod, "weir/ingres-bandwidth", "did you mean weir/ingress-bandwidth?"),
            (Object::Pod, "wier/egress-bandwidth", "did you mean weir/egress-bandwidth?"),
            (Object::Pod, "Weir/Class", "did you mean weir/class?"),
            (Object::Pod, "weir.io/class", "did you mean weir/class?"),
            (Object::Pod, "kubernetes.io/egress-bandwith", "mean kubernetes.io/egress-bandwidth?"),
            (Object::Pod, "weir/max-egress-bandwidth", "belongs on a namespace; a pod takes"),
            (Object::Pod, "weir/egress-guarantee", "under resources.limits"),
            (Object::Pod, "weir/uplink.a", "belongs on a node"),
            (Object::Pod, "weir/speed", "a pod takes weir/ingress-bandwidth"),
            (Object::Namespace, "kubernetes.io/egress-bandwidth", "weir/default-egress-bandwidth"),
            (Object::Node, "weir/mdoe", "did you mean weir/mode?"),
        ] {
            assert!(said(object, key).contains(advice), "{key}: {}", said(object, key));
        }
    }

    #[test]
    fn the_right_keys_and_those_of_others_are_left_alone() {
        for (object, key, _) in KEYS {
            assert_eq!(said(object, key), "");
        }
        assert_eq!(said(Object::Node, "weir/uplink.provider"), "");
        for key in ["kubernetes.io/ingress.class", "qos.projectcalico.org/egressBandwidth", "mode"]
        {
            assert_eq!(said(Object::Pod, key), "");
        }
    }
}
