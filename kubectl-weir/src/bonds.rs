//! `kubectl weir bonds`

use anyhow::Result;
use serde_json::json;
use weir_api::{bond_status::BondListing, routes};
use weir_view::{bonds::describe, output::Output, remarks};

use crate::agents::{Agents, Answers};

/// An uplink is the node's, and so is shown whatever the namespace.
pub fn run(out: &Output, agents: &mut Agents, is_wanted: impl Fn(&str) -> bool) -> Result<()> {
    let Answers::<BondListing> { mut given, silent } = agents.ask(routes::BONDS)?.ensure_any()?;
    let mut blocks = Vec::new();
    for (node, BondListing { bonds }) in &mut given {
        bonds.iter_mut().for_each(|bond| bond.attachments.retain(|it| is_wanted(&it.namespace)));
        bonds.retain(|bond| bond.uplink.is_some() || !bond.attachments.is_empty());
        for mut lines in bonds.iter().map(describe) {
            lines[0] = format!("{node}: {}", lines[0]);
            blocks.push(lines);
        }
    }
    remarks::silence(&silent).iter().for_each(|line| out.note(line));
    out.show(&json!({"nodes": given, "silentNodes": silent}), || match blocks.is_empty() {
        true => vec!["No bonds found.".to_owned()],
        false => blocks.join(&String::new()),
    })
}
