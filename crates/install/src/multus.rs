//! What Multus does with the other files in the conf dir.
//!
//! Both of its forms take the first `.conf` or `.conflist` for the primary
//! network. The thick one passes over `00-multus*`, and notes the file's path. The
//! thin one passes over `00-multus.conf*` only, and embeds the file's text.

use std::{ffi::OsString, path::Path};

use serde_json::value::RawValue;
use weir_api::json::Object;

use crate::json::{Entry, plugins_of};

/// The network that the thin Multus has embedded in `lone`, if that is the file
/// that it generates. Such a file can have no wrapper: every name that sorts ahead
/// of it is one that Multus would take for the primary network.
pub fn embedded_network(lone: &Path, text: &str) -> Option<String> {
    if lone.file_name()? != "00-multus.conf" {
        return None;
    }
    let entry = Entry::lone(text).ok().filter(|entry| entry.kind() == "multus")?;
    let delegates: Vec<&RawValue> = entry.object.get_as("delegates")?;
    let primary = Object::parse_any_depth(delegates.first()?.get()).ok()?;
    Some(primary.get_as("name").unwrap_or_default())
}

/// The name of the file that Multus, if this is its config, reads for each new pod.
/// The folder is left off, since it is as Multus's container sees it.
pub fn primary_file(path: &Path, text: &str) -> Option<OsString> {
    let plugins = plugins_of(path, text).ok()?;
    let named: String = plugins.iter().find_map(|entry| entry.object.get_as("clusterNetwork"))?;
    Path::new(&named).file_name().map(OsString::from)
}
