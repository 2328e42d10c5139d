//! What people write to limit packets and new connections, and to set a DSCP.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{
    quantity,
    rate::{PerDirection, write_quantity},
    text::Quoted,
};

/// Packets or new connections a second, from 1 to 1G.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "u64")]
pub struct Frequency(u64);

impl Frequency {
    pub const MAX: u64 = 1_000_000_000;

    pub const fn per_second(self) -> u64 {
        self.0
    }
}

impl TryFrom<u64> for Frequency {
    type Error = String;

    fn try_from(number: u64) -> Result<Self, String> {
        number.to_string().parse()
    }
}

impl FromStr for Frequency {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // Kubernetes would round 10m, which is a hundredth, up to 1.
        let number = quantity::parse(text).ok().filter(|_| !text.ends_with(['m', 'u', 'n']));
        (number.filter(|number| (1..=Self::MAX).contains(number)).map(Self)).ok_or_else(|| {
            format!("{} is not a number a second from 1 to 1G, such as 500 or 100k", Quoted(text))
        })
    }
}

impl fmt::Display for Frequency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_quantity(self.0, f)
    }
}

/// The upper six bits of a packet's traffic class.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "u8")]
pub struct Dscp(u8);

impl Dscp {
    pub const fn get(self) -> u8 {
        self.0
    }
}

impl TryFrom<u8> for Dscp {
    type Error = String;

    fn try_from(number: u8) -> Result<Self, String> {
        number.to_string().parse()
    }
}

impl FromStr for Dscp {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.trim().to_ascii_uppercase();
        let number = match *name.as_bytes() {
            [b'C', b'S', class @ b'0'..=b'7'] => Some((class - b'0') * 8),
            [b'A', b'F', class @ b'1'..=b'4', drop @ b'1'..=b'3'] => {
                Some((class - b'0') * 8 + (drop - b'0') * 2)
            }
            [b'E', b'F'] => Some(46),
            [b'V', b'A'] => Some(44),
            [b'L', b'E'] => Some(1),
            [b'B', b'E'] | [b'D', b'F'] => Some(0),
            _ => name.parse().ok().filter(|number| *number < 64),
        };
        number.map(Self).ok_or_else(|| {
            format!(
                "{} is not a DSCP; give 0 to 63, or a name such as EF, AF41 or CS1",
                Quoted(text)
            )
        })
    }
}

impl fmt::Display for Dscp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// What one source says. `None` leaves a value to the next source.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ControlTerms {
    pub packet_rate: PerDirection<Option<Frequency>>,
    pub connection_rate: PerDirection<Option<Frequency>>,
    /// Of egress.
    pub dscp: Option<Dscp>,
}

impl ControlTerms {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// These terms, and `other`'s where they say nothing.
    #[must_use]
    pub fn or(self, other: Self) -> Self {
        Self {
            packet_rate: PerDirection::from_fn(|it| self.packet_rate[it].or(other.packet_rate[it])),
            connection_rate: PerDirection::from_fn(|it| {
                self.connection_rate[it].or(other.connection_rate[it])
            }),
            dscp: self.dscp.or(other.dscp),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_and_numbers_are_read() {
        for (text, number) in
            [("EF", 46), (" af41", 34), ("AF13", 14), ("cs7", 56), ("0", 0), ("63", 63)]
        {
            assert_eq!(text.parse(), Ok(Dscp(number)));
        }
        for text in ["64", "-1", "AF44", "CS8", "0x2e", ""] {
            assert!(text.parse::<Dscp>().is_err(), "{text}");
        }
        assert_eq!("100k".parse(), Ok(Frequency(100_000)));
        for text in ["0", "10m", "2G", "10kpps"] {
            assert!(text.parse::<Frequency>().is_err(), "{text}");
        }
    }
}
