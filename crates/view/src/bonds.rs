//! A bond, with its links.

use std::time::{Duration, SystemTime};

use weir_api::{
    bond::{BondOptions, MacPolicy},
    bond_status::{BondStatus, BondUser, Datapath, LinkStatus, Switch, WireFloods},
};

use crate::{output, table::Table};

/// How many of an interface's addresses the text names.
const NAMED_ADDRESSES: usize = 16;

pub fn describe(bond: &BondStatus) -> Vec<String> {
    let active = list(bond.links.iter().filter(|link| link.active).map(|link| &link.name));
    let mut facts = vec![("Active", if active.is_empty() { "none".to_owned() } else { active })];
    if bond.datapath == Datapath::Ebpf {
        let counts = bond.failovers.by_reason().map(|(reason, count)| format!("{count} {reason}"));
        facts.extend([
            ("Last switch", bond.last_switch.as_ref().map_or("never".to_owned(), switch)),
            ("Failovers", counts.join(", ")),
            ("Detection", list(&bond.detection)),
        ]);
    }
    facts.extend(bond.options.as_ref().map(|options| ("Options", settings(bond, options))));
    if bond.uplink.is_some() {
        facts.push(("Pods", bond.attachments.len().to_string()));
    } else {
        facts.extend(bond.attachments.iter().map(|user| ("Addresses", addresses(user))));
    }
    facts.extend(bond.wire_floods.map(|WireFloods { copies, dropped_packets }| {
        ("Broadcasts", format!("{copies} copies made, {dropped_packets} frames over the bound"))
    }));
    facts.extend(bond.problems.iter().map(|problem| ("Problem", problem.clone())));

    let mut table =
        Table::new(["LINK", "STATE", "ROLE", "SPEED", "FAILURES", "MAC", "PERMANENT", "XDP"]);
    let width = output::width();
    bond.links.iter().for_each(|link| table.row(cells(link, width.is_some())));
    let mut lines = vec![format!("{}: {} ({})", bond.title(), bond.mode, bond.datapath)];
    for (name, value) in facts {
        lines.extend(output::wrapped(&format!("  {:13}{value}", format!("{name}:")), 15));
    }
    let rows = table.lines(width.map(|it| it.saturating_sub(2)));
    lines.extend(rows.iter().map(|row| format!("  {row}")));
    if bond.uplink.is_some() {
        for user in &bond.attachments {
            let vlan = user.vlan.map(|vlan| format!(" (VLAN {})", vlan.get())).unwrap_or_default();
            let line =
                format!("  {} {}{vlan}: {}", user.pod_name(), user.interface, addresses(user));
            lines.extend(output::wrapped(&line, 4));
        }
    }
    lines
}

fn list<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

fn switch(switch: &Switch) -> String {
    let (reason, Switch { from, to, unix_millis, .. }) = (switch.cause(), switch);
    let then = SystemTime::UNIX_EPOCH + Duration::from_millis(*unix_millis);
    let age = match then.elapsed().unwrap_or_default().as_secs() {
        seconds @ ..120 => format!("{seconds} s"),
        seconds @ 120..7200 => format!("{} min", seconds / 60),
        seconds @ 7200..172_800 => format!("{} h", seconds / 3600),
        seconds => format!("{} days", seconds / 86_400),
    };
    format!("{age} ago, {from} -> {} ({reason})", to.as_deref().unwrap_or("none"))
}

/// With the keys of the config.
fn settings(bond: &BondStatus, options: &BondOptions) -> String {
    let policy = bond.mac_policy.map(|policy| match policy {
        MacPolicy::None => 0,
        MacPolicy::Active => 1,
        MacPolicy::Follow => 2,
    });
    let reselect = format!("{:?}", options.primary_reselect).to_lowercase();
    let v4 = options.arp_ip_target.iter().map(ToString::to_string);
    let targets: Vec<_> = v4.chain(options.ns_ip6_target.iter().map(ToString::to_string)).collect();
    let BondOptions { updelay, downdelay, num_grat_arp, arp_interval, arp_missed_max, .. } =
        options;
    let settings = [
        options.xmit_hash_policy.map(|policy| format!("xmitHashPolicy {policy}")),
        policy.map(|policy| format!("failOverMac {policy}")),
        options.primary.as_ref().map(|name| format!("primary {name}, primaryReselect {reselect}")),
        Some(format!("updelay {updelay}, downdelay {downdelay}, numGratArp {num_grat_arp}")),
        (*arp_interval != 0).then(|| {
            let targets = targets.join(" ");
            format!("arpInterval {arp_interval}, arpMissedMax {arp_missed_max}, targets {targets}")
        }),
    ];
    list(settings.into_iter().flatten())
}

fn addresses(user: &BondUser) -> String {
    let named = user.addresses.iter().take(NAMED_ADDRESSES).map(ToString::to_string);
    let rest = user
        .addresses
        .len()
        .checked_sub(NAMED_ADDRESSES + 1)
        .map(|it| format!("and {} more", it + 1));
    let all = list(named.chain(rest).chain(user.mac.map(|mac| mac.to_string())));
    if all.is_empty() { "not known".to_owned() } else { all }
}

/// A terminal has no room to say that a link is full duplex.
fn cells(link: &LinkStatus, is_on_terminal: bool) -> [String; 8] {
    let speed = link.speed.map(|speed| {
        let duplex = match (speed.full_duplex, is_on_terminal) {
            (true, true) => "",
            (true, false) => "/full",
            (false, _) => "/half",
        };
        format!("{}M{duplex}", speed.megabits_per_second)
    });
    let role = match (link.active, link.drained) {
        (true, true) => "active,drained",
        (true, false) => "active",
        (false, true) => "drained",
        (false, false) => "standby",
    };
    [
        link.name.clone(),
        link.state.to_string(),
        role.to_owned(),
        speed.unwrap_or_default(),
        link.failures.to_string(),
        list(link.mac),
        list(link.permanent_mac),
        if link.xdp { "on" } else { "off" }.to_owned(),
    ]
}
