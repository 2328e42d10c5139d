//! Versions of the CNI specification.

use std::str::FromStr;

use weir_api::text::Quoted;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Version {
    /// What a config without `cniVersion` means.
    #[default]
    V0_1_0,
    V0_2_0,
    V0_3_0,
    V0_3_1,
    V0_4_0,
    V1_0_0,
    V1_1_0,
}

const ALL: [(Version, &str); 7] = [
    (Version::V0_1_0, "0.1.0"),
    (Version::V0_2_0, "0.2.0"),
    (Version::V0_3_0, "0.3.0"),
    (Version::V0_3_1, "0.3.1"),
    (Version::V0_4_0, "0.4.0"),
    (Version::V1_0_0, "1.0.0"),
    (Version::V1_1_0, "1.1.0"),
];

impl Version {
    pub const LATEST: Self = Self::V1_1_0;

    pub fn names() -> [&'static str; 7] {
        ALL.map(|(_, name)| name)
    }

    pub const fn as_str(self) -> &'static str {
        ALL[self as usize].1
    }
}

impl FromStr for Version {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.is_empty() {
            return Ok(Self::default());
        }
        ALL.iter().find(|(_, name)| *name == text).map(|(version, _)| *version).ok_or_else(|| {
            format!("{} is not supported; use one of {}", Quoted(text), Self::names().join(", "))
        })
    }
}
