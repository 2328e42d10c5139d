//! Rates, bursts and the two directions that they apply to.

use std::{fmt, ops, str::FromStr};

use serde::{Deserialize, Deserializer, Serialize, de};
pub use weir_dataplane::Direction;

use crate::{quantity, suggestion::Suggestion, text::Quoted};

/// One value for each direction.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, bound(deserialize = "T: Default + Deserialize<'de>"))]
pub struct PerDirection<T> {
    #[serde(default)]
    pub ingress: T,
    #[serde(default)]
    pub egress: T,
}

impl<T> PerDirection<T> {
    pub fn from_fn(mut value: impl FnMut(Direction) -> T) -> Self {
        Self { ingress: value(Direction::Ingress), egress: value(Direction::Egress) }
    }
}

impl<T> ops::Index<Direction> for PerDirection<T> {
    type Output = T;

    fn index(&self, direction: Direction) -> &T {
        match direction {
            Direction::Ingress => &self.ingress,
            Direction::Egress => &self.egress,
        }
    }
}

impl<T> ops::IndexMut<Direction> for PerDirection<T> {
    fn index_mut(&mut self, direction: Direction) -> &mut T {
        match direction {
            Direction::Ingress => &mut self.ingress,
            Direction::Egress => &mut self.egress,
        }
    }
}

/// Text that is no acceptable rate or burst. The message repeats the text and
/// says what is accepted; the caller adds the key.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum RateError {
    #[error(
        "{} is not a quantity; give bits as a number with an optional suffix \
         k, M, G, T, P, Ki, Mi, Gi, Ti or Pi, such as 10M{}",
        Quoted(.0), Suggestion(.0)
    )]
    Syntax(String),
    #[error("{} is out of range; a rate is 1k to 1P bits per second, such as 10M{}", Quoted(.0), Suggestion(.0))]
    RateRange(String),
    #[error("{} is out of range; a burst is 1 to 1P bits, such as 1M", Quoted(.0))]
    BurstRange(String),
}

fn parse_bits(text: &str) -> Result<u64, RateError> {
    quantity::parse(text).map_err(|_| RateError::Syntax(text.to_owned()))
}

/// Writes the shortest exact quantity.
pub(crate) fn write_quantity(bits: u64, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    let decimal = (1..).zip(["k", "M", "G", "T", "P"]).map(|(n, suffix)| (1000u64.pow(n), suffix));
    let binary = (1..).zip(["Ki", "Mi", "Gi", "Ti"]).map(|(n, suffix)| (1024u64.pow(n), suffix));
    let (unit, suffix) = (decimal.chain(binary))
        .filter(|(unit, _)| bits.is_multiple_of(*unit))
        .max()
        .unwrap_or((1, ""));
    f.pad(&format!("{}{suffix}", bits / unit))
}

/// Bits per second, from 1k to 1P. Stored as a number; read from a number or a
/// quantity.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Rate(u64);

impl Rate {
    pub const MIN: Self = Self(1_000);
    pub const MAX: Self = Self(1_000_000_000_000_000);

    /// `None` outside the range.
    pub fn new(bits_per_second: u64) -> Option<Self> {
        (Self::MIN.0..=Self::MAX.0).contains(&bits_per_second).then_some(Self(bits_per_second))
    }

    /// The nearest rate in the range.
    pub fn clamped(bits_per_second: u64) -> Self {
        Self(bits_per_second.clamp(Self::MIN.0, Self::MAX.0))
    }

    pub const fn bits_per_second(self) -> u64 {
        self.0
    }

    pub fn bytes_per_second(self) -> f64 {
        self.0 as f64 / 8.0
    }
}

impl FromStr for Rate {
    type Err = RateError;

    fn from_str(text: &str) -> Result<Self, RateError> {
        Self::new(parse_bits(text)?).ok_or_else(|| RateError::RateRange(text.to_owned()))
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_quantity(self.0, f)
    }
}

impl<'de> Deserialize<'de> for Rate {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor;

        impl de::Visitor<'_> for Visitor {
            type Value = Rate;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a rate from 1k to 1P bits per second, such as 10M")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Rate, E> {
                text.parse().map_err(E::custom)
            }

            fn visit_u64<E: de::Error>(self, number: u64) -> Result<Rate, E> {
                self.visit_str(&number.to_string())
            }

            fn visit_i64<E: de::Error>(self, number: i64) -> Result<Rate, E> {
                self.visit_str(&number.to_string())
            }

            fn visit_f64<E: de::Error>(self, number: f64) -> Result<Rate, E> {
                self.visit_str(&number.to_string())
            }
        }

        deserializer.deserialize_any(Visitor)
    }
}

/// How many bits an idle pod may send at once.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Burst(u64);

impl Burst {
    /// Runtimes must send some burst, and send this or more to mean none.
    pub const PLACEHOLDER: u64 = (1 << 31) - 1;

    /// A burst that a user chose.
    pub const fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    /// A burst from a CNI config: `None` for zero and for the placeholders.
    pub fn from_cni(bits: u64) -> Option<Self> {
        (1..Self::PLACEHOLDER).contains(&bits).then_some(Self(bits))
    }

    pub const fn bits(self) -> u64 {
        self.0
    }
}

impl FromStr for Burst {
    type Err = RateError;

    fn from_str(text: &str) -> Result<Self, RateError> {
        match parse_bits(text)? {
            bits if (1..=Rate::MAX.0).contains(&bits) => Ok(Self(bits)),
            _ => Err(RateError::BurstRange(text.to_owned())),
        }
    }
}

impl fmt::Display for Burst {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_quantity(self.0, f)
    }
}

/// A rate with its burst, if someone chose one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bandwidth {
    pub rate: Rate,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub burst: Option<Burst>,
}

impl From<Rate> for Bandwidth {
    fn from(rate: Rate) -> Self {
        Self { rate, burst: None }
    }
}

/// A choice that outranks the ones below it, even when it is "no limit".
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Limit {
    Unlimited,
    Limited(Bandwidth),
}

impl Limit {
    pub const fn bandwidth(self) -> Option<Bandwidth> {
        match self {
            Self::Unlimited => None,
            Self::Limited(bandwidth) => Some(bandwidth),
        }
    }
}

impl FromStr for Limit {
    type Err = RateError;

    /// A rate, or `unlimited`.
    fn from_str(text: &str) -> Result<Self, RateError> {
        if text.eq_ignore_ascii_case("unlimited") {
            return Ok(Self::Unlimited);
        }
        Ok(Self::Limited(text.parse::<Rate>()?.into()))
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unlimited => f.pad("unlimited"),
            Self::Limited(bandwidth) => bandwidth.rate.fmt(f),
        }
    }
}
