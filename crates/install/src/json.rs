//! Finds the plugins of a conflist in its text.

use std::ops::Range;

use serde::Deserialize;
use serde_json::{Map, Value, value::RawValue};
use weir_api::text::without_bom;

use crate::ConfigError;

/// A JSON object's members, in order, with their values unparsed.
pub struct Members<'a>(Vec<(String, &'a RawValue)>);

impl<'a> Members<'a> {
    pub fn parse(text: &'a str) -> Result<Self, ConfigError> {
        Ok(Self(weir_api::json::entries(without_bom(text))?))
    }

    /// As runtimes read it: in any letter case, and the last duplicate wins.
    pub fn get(&self, key: &str) -> Option<&'a RawValue> {
        self.0.iter().rev().find(|(name, _)| name.eq_ignore_ascii_case(key)).map(|(_, raw)| *raw)
    }

    /// `None` also when the value is of another type.
    pub fn read<T: Deserialize<'a>>(&self, key: &str) -> Option<T> {
        serde_json::from_str(self.get(key)?.get()).ok()
    }

    pub fn kind(&self) -> String {
        self.read("type").unwrap_or_default()
    }

    pub fn capabilities(&self) -> Map<String, Value> {
        self.read("capabilities").unwrap_or_default()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &'a RawValue)> {
        self.0.iter().map(|(key, raw)| (key.as_str(), *raw))
    }
}

/// One element of `plugins`.
pub struct Entry<'a> {
    /// Where it stands in the conflist's text, braces included.
    pub span: Range<usize>,
    pub members: Members<'a>,
}

/// The chain, which is never empty.
pub fn entries(text: &str) -> Result<Vec<Entry<'_>>, ConfigError> {
    let plugins = Members::parse(text)?.get("plugins").ok_or(ConfigError::Missing("plugins"))?;
    let plugins: Vec<&RawValue> = serde_json::from_str(plugins.get())?;
    if plugins.is_empty() {
        return Err(ConfigError::Missing("plugins"));
    }
    (plugins.into_iter().map(RawValue::get))
        .map(|raw| {
            // A raw value is a slice of the text that it was parsed from.
            let start = raw.as_ptr().addr() - text.as_ptr().addr();
            Ok(Entry { span: start..start + raw.len(), members: Members::parse(raw)? })
        })
        .collect()
}
