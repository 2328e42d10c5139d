//! Where a bond works now, but would not outlast what an operator may expect it to. Pure.

use weir_api::{
    bond::MacPolicy,
    bond_status::{BondStatus, Detection, LinkState},
    condition::{Condition, Reason},
};

use super::Tracing;

pub fn of_node(tracing: &Tracing) -> Option<Condition> {
    let Tracing::Refused(cause) = tracing else { return None };
    let message = format!(
        "bonds on this node fail over only while the agent runs, since the kernel does not run \
         Weir's tracing programs: {cause}"
    );
    Some(Condition::new(Reason::FailoverNeedsAgent, message))
}

/// `is_over_bond` says that a link has spares of its own.
pub fn of_bond(bond: &BondStatus, is_over_bond: bool) -> Vec<Condition> {
    let spare = lack_of_spare(bond).filter(|_| !is_over_bond);
    let found = [
        spare.map(|why| (Reason::NoSpareLink, format!("it has no spare link: {why}"))),
        need_of_agent(bond).map(|why| {
            (Reason::FailoverNeedsAgent, format!("it fails over only while the agent runs: {why}"))
        }),
    ];
    let titled = |(reason, text)| Condition::new(reason, format!("{}: {text}", bond.title()));
    found.into_iter().flatten().map(titled).collect()
}

/// `None` too for a bond with every link down, which is a problem and no warning.
fn lack_of_spare(bond: &BondStatus) -> Option<String> {
    let mut unfit = Vec::new();
    for link in &bond.links {
        if link.state != LinkState::Up {
            unfit.push(format!("{} is {}", link.name, link.state));
        } else if link.drained {
            unfit.push(format!("{} is drained", link.name));
        }
    }
    if bond.links.len() - unfit.len() >= 2 || bond.links.iter().all(|link| !link.active) {
        None
    } else if unfit.is_empty() {
        Some("it has only one".to_owned())
    } else {
        Some(unfit.join(", "))
    }
}

/// Without tracing, the node's own warning covers every bond.
fn need_of_agent(bond: &BondStatus) -> Option<&'static str> {
    let options = bond.options.as_ref().filter(|_| bond.detection.contains(&Detection::Tracing))?;
    if options.downdelay != 0 {
        Some("only the agent can time its downdelay")
    } else if bond.mac_policy == Some(MacPolicy::Follow) {
        Some("under failOverMac 2, only the agent can move the MAC to another link")
    } else {
        None
    }
}
