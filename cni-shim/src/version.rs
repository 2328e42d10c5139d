//! Versions of the CNI specification.

use strum::{EnumString, IntoStaticStr, VariantNames};
use weir_api::text::Quoted;

#[derive(
    Debug,
    Clone,
    Copy,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    EnumString,
    IntoStaticStr,
    VariantNames,
)]
#[strum(parse_err_ty = String, parse_err_fn = unsupported)]
pub enum Version {
    /// What a config without `cniVersion` means.
    #[default]
    #[strum(to_string = "0.1.0", serialize = "")]
    V0_1_0,
    #[strum(to_string = "0.2.0")]
    V0_2_0,
    #[strum(to_string = "0.3.0")]
    V0_3_0,
    #[strum(to_string = "0.3.1")]
    V0_3_1,
    #[strum(to_string = "0.4.0")]
    V0_4_0,
    #[strum(to_string = "1.0.0")]
    V1_0_0,
    #[strum(to_string = "1.1.0")]
    V1_1_0,
}

impl Version {
    pub const LATEST: Self = Self::V1_1_0;

    pub fn names() -> &'static [&'static str] {
        Self::VARIANTS
    }

    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

fn unsupported(text: &str) -> String {
    format!("{} is not supported; use one of {}", Quoted(text), Version::names().join(", "))
}
