//! The bond keys that a CNI config and an uplink have in common.

use crate::{
    bond::{BondOptions, MAX_MEMBERS, MAX_PROBE_TARGETS, PrimaryReselect, VlanId, XdpMode},
    json::{Object, Result, Value},
};

/// The longest delay or probe interval: an hour.
const MAX_MILLISECONDS: u32 = 3_600_000;

impl BondOptions {
    pub const KEYS: &[&str] = &[
        "primary",
        "primaryReselect",
        "updelay",
        "downdelay",
        "numGratArp",
        "arpInterval",
        "arpIpTarget",
        "nsIp6Target",
        "arpMissedMax",
        "xdp",
    ];

    pub fn read(object: &Object<'_>) -> Result<Self> {
        let default = Self::default();
        let milliseconds = |key| object.read(key, |value| value.number(0..=MAX_MILLISECONDS));
        let count = |key, least| object.read(key, |value| value.number(least..=u8::MAX));
        let options = Self {
            primary: object.read("primary", link_name)?.filter(|name| !name.is_empty()),
            primary_reselect: object.read("primaryReselect", reselect)?.unwrap_or_default(),
            updelay: milliseconds("updelay")?.unwrap_or_default(),
            downdelay: milliseconds("downdelay")?.unwrap_or_default(),
            num_grat_arp: count("numGratArp", 0)?.unwrap_or(default.num_grat_arp),
            arp_interval: milliseconds("arpInterval")?.unwrap_or_default(),
            arp_ip_target: object.list("arpIpTarget", MAX_PROBE_TARGETS, |value| {
                value.parse_as("an IPv4 address")
            })?,
            ns_ip6_target: object.list("nsIp6Target", MAX_PROBE_TARGETS, |value| {
                value.parse_as("an IPv6 address")
            })?,
            arp_missed_max: count("arpMissedMax", 1)?.unwrap_or(default.arp_missed_max),
            xdp: object.read("xdp", xdp)?.unwrap_or_default(),
        };
        let no_target = options.arp_ip_target.is_empty() && options.ns_ip6_target.is_empty();
        if options.arp_interval != 0 && no_target {
            let problem = format!("{} needs an arpIpTarget or nsIp6Target", options.arp_interval);
            return Err(object.required("arpInterval")?.error(problem));
        }
        Ok(options)
    }
}

fn reselect(value: &Value<'_>) -> Result<PrimaryReselect> {
    use PrimaryReselect::{Always, Better, Failure};
    let names = [("always", Always), ("better", Better), ("failure", Failure)];
    value.choice(&[names, [("0", Always), ("1", Better), ("2", Failure)]].concat())
}

fn xdp(value: &Value<'_>) -> Result<XdpMode> {
    match value.flag() {
        // YAML reads a bare `on` or `off` as a boolean.
        Ok(on) => Ok(if on { XdpMode::On } else { XdpMode::Off }),
        Err(_) => {
            value.choice(&[("auto", XdpMode::Auto), ("on", XdpMode::On), ("off", XdpMode::Off)])
        }
    }
}

/// A link is a name, or an object with a `name`.
fn link_name(value: &Value<'_>) -> Result<String> {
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

impl VlanId {
    /// Zero means untagged.
    pub fn read(value: &Value<'_>) -> Result<Option<Self>> {
        value.number(0..=4094u64).map(|id| Self::try_from(id).ok())
    }
}

/// The `mtu` key. Zero means the default.
pub fn read_mtu(object: &Object<'_>) -> Result<Option<u32>> {
    let value = object.get("mtu").filter(|value| value.whole() != Some(0));
    value.map(|value| value.number(68..=65535)).transpose()
}
