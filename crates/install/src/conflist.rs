//! Adding Weir's entry to a config's text, and taking it out. No I/O.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use weir_api::any_case;

use crate::{
    ConfigError, PLUGIN, STOCK_SHAPER,
    json::{Entry, entries, inlined, root},
};

/// Before 0.3.0 there are no chains.
const CHAINING_VERSIONS: [&str; 5] = ["0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"];
const CAPABILITIES: [&str; 2] = ["bandwidth", "io.kubernetes.cri.pod-annotations"];

const UNDO_KEY: &str = "installer";
const UNDO_VERSION: u32 = 1;

/// What happens to a stock `bandwidth` entry.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stock {
    /// Weir's entry takes its place and its static limits.
    Replace,
    /// It stays, or comes back, and Weir's entry goes last.
    Keep,
    /// An earlier choice stands; without one, as `Keep`. For a caller that does
    /// not know the node's mode yet.
    Undecided,
}

/// Marks an entry as the installer's, and holds what it displaced.
#[derive(Serialize, Deserialize)]
struct Undo {
    version: u32,
    /// The stock entry's exact text.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    replaced: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    wrapped: Option<Wrapped>,
}

/// The lone config that became the first plugin: its file's name, and the text
/// around its braces.
#[derive(Clone, Serialize, Deserialize)]
struct Wrapped {
    file: String,
    before: String,
    after: String,
}

/// What one plugin's entry is to the installer.
#[derive(Debug, PartialEq, Eq)]
pub enum Role {
    /// The stock plugin's entry.
    Stock,
    /// The installer's, in place of a stock entry with this text.
    Replacement(String),
    /// The installer's, in nobody's place.
    Added,
    /// An entry for Weir that is not the installer's.
    ByHand,
    Other,
}

/// The conflist with Weir's entry, or `None` if it is right as it is. An entry
/// that someone wrote by hand is right.
pub fn with_weir(text: &str, stock: Stock) -> Result<Option<String>, ConfigError> {
    let chain = entries(text)?;
    let Some((position, undo)) = installed(&chain)? else {
        if chain.iter().any(|entry| entry.kind() == PLUGIN) {
            return Ok(None);
        }
        return insert(text, stock, None).map(Some);
    };
    // An entry that is right stays where it is. Other installers want to be
    // last, and moving would start a fight with them. Only the stock plugin
    // cannot run behind Weir.
    let precedes_stock = chain[position..].iter().any(|entry| entry.kind() == STOCK_SHAPER);
    let right = match stock {
        Stock::Replace => undo.replaced.is_some() || stock_entry(&chain).is_none(),
        Stock::Keep => undo.replaced.is_none(),
        Stock::Undecided => true,
    };
    if right && (undo.replaced.is_some() || !precedes_stock) {
        return Ok(None);
    }
    insert(&take_out(text, &chain, position, &undo), stock, undo.wrapped).map(Some)
}

/// A conflist of the lone config in `file` and Weir's entry, or `None` if that
/// config is Weir's own.
pub fn wrap(text: &str, file: &str) -> Result<Option<String>, ConfigError> {
    let lone = Entry::lone(text)?;
    match lone.kind().as_str() {
        "" => return Err(ConfigError::Missing("type")),
        PLUGIN => return Ok(None),
        _ => {}
    }
    let name = lone.object.get_raw("name").ok_or(ConfigError::Missing("name"))?;
    let version = lone.object.get_raw("cniVersion").ok_or(ConfigError::Missing("cniVersion"))?;
    let Range { start, end } = lone.span;
    let (before, body, after) = (&text[..start], &text[start..end], &text[end..]);
    let list = format!(
        "{{\n  \"cniVersion\": {version},\n  \"name\": {name},\n  \"plugins\": [\n    {body}\n  ]\n}}\n"
    );
    let wrapped = Wrapped { file: file.into(), before: before.into(), after: after.into() };
    insert(&list, Stock::Keep, Some(wrapped)).map(Some)
}

/// Undoes [`with_weir`]. `None` if the text has no entry of the installer's.
pub fn without_weir(text: &str) -> Result<Option<String>, ConfigError> {
    let chain = inlined(text)?;
    Ok(installed(&chain)?.map(|(position, undo)| take_out(text, &chain, position, &undo)))
}

/// The name and the text of the lone config that [`wrap`] made this conflist of.
pub fn wrapped(text: &str) -> Result<Option<(String, String)>, ConfigError> {
    let chain = inlined(text)?;
    let wrapped = installed(&chain)?.and_then(|(_, undo)| undo.wrapped);
    Ok(wrapped.map(|Wrapped { file, before, after }| {
        (file, format!("{before}{}{after}", &text[chain[0].span.clone()]))
    }))
}

/// The text of a drop-in that takes the place and the limits of the stock one in `text`.
pub(crate) fn replacement(text: &str) -> Result<String, ConfigError> {
    let undo = Undo { version: UNDO_VERSION, replaced: Some(text.to_owned()), wrapped: None };
    Ok(render(Some(&Entry::lone(text)?), &undo)? + "\n")
}

/// The text of a drop-in that only calls Weir.
pub(crate) fn own_drop_in() -> Result<String, ConfigError> {
    Ok(render(None, &Undo { version: UNDO_VERSION, replaced: None, wrapped: None })? + "\n")
}

/// Those of a conflist's own plugins, of which it may have none.
pub(crate) fn roles(text: &str) -> Result<Vec<Role>, ConfigError> {
    inlined(text)?.iter().map(role).collect()
}

/// That of a drop-in. Text that is no config is another's.
pub(crate) fn role_of(text: &str) -> Result<Role, ConfigError> {
    Entry::lone(text).map_or(Ok(Role::Other), |entry| role(&entry))
}

fn role(entry: &Entry) -> Result<Role, ConfigError> {
    Ok(match (entry.kind().as_str(), undo_of(entry)?) {
        (_, Some(Undo { replaced: Some(stock), .. })) => Role::Replacement(stock),
        (_, Some(_)) => Role::Added,
        (PLUGIN, None) => Role::ByHand,
        (STOCK_SHAPER, None) => Role::Stock,
        _ => Role::Other,
    })
}

fn undo_of(entry: &Entry) -> Result<Option<Undo>, ConfigError> {
    let Some(raw) = entry.object.get_raw(UNDO_KEY).filter(|_| entry.kind() == PLUGIN) else {
        return Ok(None);
    };
    let undo: Undo = serde_json::from_str(raw.get())?;
    if undo.version != UNDO_VERSION {
        return Err(ConfigError::EntryVersion(undo.version));
    }
    Ok(Some(undo))
}

fn installed(chain: &[Entry]) -> Result<Option<(usize, Undo)>, ConfigError> {
    // Position 0 is the primary plugin's.
    for (position, entry) in chain.iter().enumerate().skip(1) {
        if let Some(undo) = undo_of(entry)? {
            return Ok(Some((position, undo)));
        }
    }
    Ok(None)
}

/// The stock plugin's entry.
fn stock_entry<'a>(chain: &'a [Entry<'a>]) -> Option<&'a Entry<'a>> {
    chain.iter().skip(1).find(|entry| entry.kind() == STOCK_SHAPER)
}

fn insert(text: &str, stock: Stock, wrapped: Option<Wrapped>) -> Result<String, ConfigError> {
    check_version(text)?;
    let chain = entries(text)?;
    let old = stock_entry(&chain).filter(|_| stock == Stock::Replace);
    let replaced = old.map(|old| text[old.span.clone()].to_owned());
    let entry = render(old, &Undo { version: UNDO_VERSION, replaced, wrapped })?;
    if let Some(old) = old {
        return Ok(splice(text, old.span.clone(), &entry));
    }
    let last = &chain[chain.len() - 1].span;
    let indent = &text[text[..last.start].trim_end().len()..last.start];
    Ok(splice(text, last.end..last.end, &format!(",{indent}{entry}")))
}

fn take_out(text: &str, chain: &[Entry], position: usize, undo: &Undo) -> String {
    let ours = chain[position].span.clone();
    match &undo.replaced {
        Some(stock) => splice(text, ours, stock),
        None => splice(text, chain[position - 1].span.end..ours.end, ""),
    }
}

fn splice(text: &str, span: Range<usize>, new: &str) -> String {
    [&text[..span.start], new, &text[span.end..]].concat()
}

fn render(stock: Option<&Entry>, undo: &Undo) -> Result<String, ConfigError> {
    let mut capabilities = stock.map(Entry::capabilities).unwrap_or_default();
    capabilities.extend(CAPABILITIES.map(|name| (name.to_owned(), json!(true))));
    let mut entry = Map::new();
    entry.insert("type".into(), json!(PLUGIN));
    entry.insert("capabilities".into(), capabilities.into());
    for (key, raw) in stock.into_iter().flat_map(|stock| stock.object.iter_raw()) {
        if !["type", "capabilities", UNDO_KEY].iter().any(|own| any_case::matches(own, key)) {
            // Removing first keeps the last duplicate last.
            entry.shift_remove(key);
            entry.insert(key.into(), serde_json::from_str(raw.get())?);
        }
    }
    entry.insert(UNDO_KEY.into(), serde_json::to_value(undo)?);
    Ok(Value::from(entry).to_string())
}

pub(crate) fn check_version(text: &str) -> Result<(), ConfigError> {
    let list = root(text)?;
    let mut versions: Vec<String> = list.get_as("cniVersions").unwrap_or_default();
    versions.extend(list.get_as::<String>("cniVersion"));
    if versions.iter().any(|version| CHAINING_VERSIONS.contains(&version.as_str())) {
        return Ok(());
    }
    Err(versions.pop().map_or(ConfigError::Missing("cniVersion"), ConfigError::CniVersion))
}
