//! Finds the plugins of a conflist in its text.

use std::{ops::Range, path::Path};

use serde_json::{Map, Value, value::RawValue};
use weir_api::{json::Object, text::without_bom};

use crate::{ConfigError, config_file::is_list};

/// A whole config. Its text is edited in place, and so still has any byte order mark.
pub fn root(text: &str) -> Result<Object<'_>, ConfigError> {
    Ok(Object::parse_any_depth(without_bom(text))?)
}

/// One element of `plugins`, or a lone config.
pub struct Entry<'a> {
    /// Where it stands in the file's text, braces included.
    pub span: Range<usize>,
    pub object: Object<'a>,
}

impl<'a> Entry<'a> {
    /// The one plugin of a file that is no list.
    pub fn lone(text: &'a str) -> Result<Self, ConfigError> {
        let object = root(text)?;
        let start = text.find('{').unwrap_or_default();
        Ok(Self { span: start..text.trim_end().len(), object })
    }

    /// Its `type`, or nothing.
    pub fn kind(&self) -> String {
        self.object.get_as("type").unwrap_or_default()
    }

    pub fn capabilities(&self) -> Map<String, Value> {
        self.object.get_as("capabilities").unwrap_or_default()
    }
}

/// The plugins in a file of either kind.
pub fn plugins_of<'a>(path: &Path, text: &'a str) -> Result<Vec<Entry<'a>>, ConfigError> {
    if is_list(path) { inlined(text) } else { Ok(vec![Entry::lone(text)?]) }
}

/// A conflist's own plugins. One that leaves them all to drop-ins has no `plugins` key.
pub fn inlined(text: &str) -> Result<Vec<Entry<'_>>, ConfigError> {
    if root(text)?.get_raw("plugins").is_some() { entries(text) } else { Ok(Vec::new()) }
}

/// The chain, which is never empty.
pub fn entries(text: &str) -> Result<Vec<Entry<'_>>, ConfigError> {
    let plugins = root(text)?.get_raw("plugins").ok_or(ConfigError::Missing("plugins"))?;
    let plugins: Vec<&RawValue> = serde_json::from_str(plugins.get())?;
    if plugins.is_empty() {
        return Err(ConfigError::Missing("plugins"));
    }
    (plugins.into_iter().map(RawValue::get))
        .map(|raw| {
            // A raw value is a slice of the text that it was parsed from.
            let start = raw.as_ptr().addr() - text.as_ptr().addr();
            Ok(Entry { span: start..start + raw.len(), object: Object::parse_any_depth(raw)? })
        })
        .collect()
}
