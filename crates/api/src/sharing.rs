//! What people write to share a link: classes, guarantees and capacities.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::{
    rate::{Direction, PerDirection, Rate, RateError},
    text::Quoted,
};

/// The extended resources by which a pod asks for a guarantee, in bits per second.
pub const GUARANTEE_RESOURCES: PerDirection<&str> =
    PerDirection { ingress: "weir/ingress-guarantee", egress: "weir/egress-guarantee" };

/// How much a pod gets of what no guarantee takes.
#[derive(
    Debug,
    Clone,
    Copy,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::Display,
    strum::IntoStaticStr,
)]
#[serde(rename_all = "lowercase", try_from = "String")]
#[strum(serialize_all = "lowercase")]
pub enum Class {
    Low,
    #[default]
    Normal,
    High,
}

impl Class {
    pub const fn weight(self) -> u64 {
        match self {
            Self::Low => 1,
            Self::Normal => 8,
            Self::High => 64,
        }
    }
}

impl FromStr for Class {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        ([Self::Low, Self::Normal, Self::High].into_iter())
            .find(|class| text.trim().eq_ignore_ascii_case(class.into()))
            .ok_or_else(|| format!("{} is not a class; use high, normal or low", Quoted(text)))
    }
}

impl TryFrom<String> for Class {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

/// The bits per second that a pod gets before any class counts. The default is none.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "u64")]
pub struct Guarantee(u64);

impl Guarantee {
    pub const NONE: Self = Self(0);

    pub const fn bits_per_second(self) -> u64 {
        self.0
    }
}

impl From<u64> for Guarantee {
    fn from(bits_per_second: u64) -> Self {
        Self(bits_per_second.min(Rate::MAX.bits_per_second()))
    }
}

impl FromStr for Guarantee {
    type Err = RateError;

    /// A rate, or `0` or `none`.
    fn from_str(text: &str) -> Result<Self, RateError> {
        if text == "0" || text.eq_ignore_ascii_case("none") {
            return Ok(Self::NONE);
        }
        Ok(Self(text.parse::<Rate>()?.bits_per_second()))
    }
}

impl fmt::Display for Guarantee {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match Rate::new(self.0) {
            _ if *self == Self::NONE => f.pad("none"),
            Some(rate) => rate.fmt(f),
            None => self.0.fmt(f),
        }
    }
}

/// What one source says of an interface's share. `None` leaves a value to the next source.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ShareTerms {
    pub class: Option<Class>,
    pub guarantee: PerDirection<Option<Guarantee>>,
}

impl ShareTerms {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// These terms, and `other`'s where they say nothing.
    #[must_use]
    pub fn or(self, other: Self) -> Self {
        let guarantee = PerDirection::from_fn(|it| self.guarantee[it].or(other.guarantee[it]));
        Self { class: self.class.or(other.class), guarantee }
    }
}

/// How much of a link is shared in one direction.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Capacity {
    /// [`Self::AUTO_PERCENT`] of the speed that the link reports.
    Auto,
    Fixed(Rate),
}

impl Capacity {
    pub const AUTO_PERCENT: u64 = 95;

    /// `None` for `auto` without a speed.
    pub fn resolve(self, speed: Option<Rate>) -> Option<Rate> {
        match self {
            Self::Auto => Rate::new(speed?.bits_per_second() / 100 * Self::AUTO_PERCENT),
            Self::Fixed(rate) => Some(rate),
        }
    }
}

impl FromStr for Capacity {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.trim().eq_ignore_ascii_case("auto") {
            return Ok(Self::Auto);
        }
        text.trim()
            .parse()
            .map(Self::Fixed)
            .map_err(|error| format!("{error}; auto is accepted too"))
    }
}

impl Serialize for Capacity {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Auto => serializer.serialize_str("auto"),
            Self::Fixed(rate) => rate.serialize(serializer),
        }
    }
}

impl<'de> Deserialize<'de> for Capacity {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = match serde_json::Value::deserialize(deserializer)? {
            serde_json::Value::String(text) => text,
            other => other.to_string(),
        };
        text.parse().map_err(de::Error::custom)
    }
}

/// The node config's `link`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct LinkConfig {
    /// By default, the link of the default route.
    pub device: Option<String>,
    pub egress: Option<Capacity>,
    pub ingress: Option<Capacity>,
    /// The highest class that an annotation or a CNI config can give.
    pub max_class: Class,
    /// Where a CNI config's guarantees count. `*` stands for all.
    pub trusted_namespaces: Vec<String>,
    /// Whether the Node offers [`GUARANTEE_RESOURCES`].
    pub advertise: bool,
}

impl LinkConfig {
    pub const fn capacity(&self, direction: Direction) -> Option<Capacity> {
        match direction {
            Direction::Ingress => self.ingress,
            Direction::Egress => self.egress,
        }
    }

    pub fn trusts(&self, namespace: &str) -> bool {
        self.trusted_namespaces.iter().any(|trusted| trusted == "*" || trusted == namespace)
    }
}
