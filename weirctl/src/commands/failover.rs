//! `weirctl failover`

use anyhow::{Context as _, Result};
use clap::ArgGroup;
use weir_api::{
    bond_status::{BondListing, BondStatus, BondTarget},
    names::{IfName, PodName, UplinkName},
    protocol::{Request, Target},
};

use crate::Context;

#[derive(Debug, clap::Args)]
#[command(group(ArgGroup::new("bond").required(true)))]
pub struct Args {
    /// The pod, as `weirctl bonds` names it
    #[arg(group = "bond", value_name = "NAMESPACE/POD")]
    pod: Option<PodName>,
    /// A shared uplink, with all its pods
    #[arg(long, group = "bond", value_name = "NAME")]
    uplink: Option<UplinkName>,
    /// Only this interface [default: each of the pod's bonds]
    #[arg(short, long, conflicts_with = "uplink", value_name = "NAME")]
    interface: Option<IfName>,
    /// The link to move to [default: the best standby]
    #[arg(long, value_name = "LINK")]
    to: Option<String>,
}

pub fn run(context: &Context, Args { pod, uplink, interface, to }: Args) -> Result<()> {
    let of_pod = pod.map(|pod| BondTarget::Pod(Target { pod, interface }));
    let target = of_pod.or(uplink.map(BondTarget::Uplink)).context("name a pod or an uplink")?;
    let moved: BondListing = context.agent.ask(Request::Failover { target, to })?;
    let confirm = |bond: &BondStatus| {
        format!("{}: {} is active", bond.title(), bond.active.as_deref().unwrap_or("no link"))
    };
    context.out.show(&moved, || moved.bonds.iter().map(confirm).collect())
}
