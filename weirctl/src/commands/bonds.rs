//! `weirctl bonds`

use std::time::{Duration, SystemTime};

use anyhow::Result;
use weir_api::{
    bond::{BondOptions, MacPolicy},
    bond_status::{BondListing, BondStatus, Datapath, LinkStatus, Switch},
    protocol::Request,
};

use crate::{Context, table::Table};

/// How many of an uplink's pods the text names.
const NAMED_PODS: usize = 8;

pub fn run(context: &Context) -> Result<()> {
    let listing: BondListing = context.agent.ask(Request::Bonds)?;
    context.out.show(&listing, || match listing.bonds.as_slice() {
        [] => vec!["There are no bonds on this node.".to_owned()],
        bonds => bonds.iter().map(describe).collect::<Vec<_>>().join(&String::new()),
    })
}

fn describe(bond: &BondStatus) -> Vec<String> {
    let mut facts = vec![("Active", bond.active.clone().unwrap_or_else(|| "none".to_owned()))];
    if bond.datapath == Datapath::Ebpf {
        let counts = bond.failovers.by_reason().map(|(reason, count)| format!("{count} {reason}"));
        facts.extend([
            ("Last switch", bond.last_switch.as_ref().map_or("never".to_owned(), switch)),
            ("Failovers", counts.join(", ")),
            ("Detection", list(&bond.detection)),
        ]);
    }
    facts.extend(bond.options.as_ref().map(|options| ("Options", settings(bond, options))));
    facts.extend(bond.uplink.as_ref().map(|_| ("Pods", pods(bond))));
    facts.extend(bond.problems.iter().map(|problem| ("Problem", problem.clone())));

    let mut table =
        Table::new(["LINK", "STATE", "ROLE", "SPEED", "FAILURES", "MAC", "PERMANENT", "XDP"]);
    bond.links.iter().for_each(|link| table.row(cells(link)));
    let facts = facts.into_iter().map(|(name, value)| format!("{:13}{value}", format!("{name}:")));
    let body = facts.chain(table.lines()).map(|line| format!("  {line}"));
    let heading = format!("{}: {} ({})", bond.title(), bond.mode, bond.datapath);
    [heading].into_iter().chain(body).collect()
}

fn list<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

fn switch(Switch { from, to, reason, unix_millis }: &Switch) -> String {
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

fn pods(bond: &BondStatus) -> String {
    let named = bond.attachments.iter().take(NAMED_PODS).map(|user| {
        let vlan = user.vlan.map(|vlan| format!(" (VLAN {})", vlan.get())).unwrap_or_default();
        format!("{} {}{vlan}", user.pod_name(), user.interface)
    });
    match bond.attachments.len() {
        0 => "none".to_owned(),
        1..=NAMED_PODS => list(named),
        all => format!("{}, and {} more", list(named), all - NAMED_PODS),
    }
}

fn cells(link: &LinkStatus) -> [String; 8] {
    let speed = link.speed.map(|speed| {
        format!(
            "{}M/{}",
            speed.megabits_per_second,
            if speed.full_duplex { "full" } else { "half" }
        )
    });
    [
        link.name.clone(),
        link.state.to_string(),
        if link.active { "active" } else { "standby" }.to_owned(),
        speed.unwrap_or_default(),
        link.failures.to_string(),
        list(link.mac),
        list(link.permanent_mac),
        if link.xdp { "on" } else { "off" }.to_owned(),
    ]
}
