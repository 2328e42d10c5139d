//! The bond keys that a CNI config and an uplink have in common.

use crate::{
    bond::MAX_MEMBERS,
    json::{Object, Result, Value},
};

/// A link is a name, or an object with a `name`.
pub(crate) fn link_name(value: &Value<'_>) -> Result<String> {
    match value.object() {
        Ok(object) => object.required("name")?.text(),
        Err(_) => value.text(),
    }
}

/// The `links` key, with each name checked by `parse` and none repeated.
pub fn read_links<T: PartialEq, E: std::fmt::Display>(
    object: &Object<'_>,
    parse: impl Fn(&str) -> std::result::Result<T, E>,
) -> Result<Vec<T>> {
    let mut links = Vec::new();
    object.list("links", MAX_MEMBERS, |value| {
        let name = link_name(value)?;
        let link = parse(&name).map_err(|error| value.error(error))?;
        if links.contains(&link) {
            return Err(value.error(format_args!("{} is listed twice", crate::text::Quoted(&name))));
        }
        links.push(link);
        Ok(())
    })?;
    Ok(links)
}

/// The `mtu` key. Zero means the default.
pub fn read_mtu(object: &Object<'_>) -> Result<Option<u32>> {
    let value = object.get("mtu").filter(|value| value.whole() != Some(0));
    value.map(|value| value.number(68..=65535)).transpose()
}
