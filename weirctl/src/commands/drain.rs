//! `weirctl drain` and `weirctl undrain`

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
    /// Its name, as `weirctl bonds` shows it, or its MAC or PCI address
    link: String,
    /// The shared uplink that has the link
    #[arg(long, group = "bond", value_name = "NAME")]
    uplink: Option<UplinkName>,
    /// The pod whose own bond has the link
    #[arg(long, group = "bond", value_name = "NAMESPACE/POD")]
    pod: Option<PodName>,
    /// Only this interface of the pod [default: the bond that has the link]
    #[arg(short, long, conflicts_with = "uplink", value_name = "NAME")]
    interface: Option<IfName>,
}

pub fn drain(context: &Context, args: Args) -> Result<()> {
    run(context, args, |target, link| Request::Drain { target, link })
}

pub fn undrain(context: &Context, args: Args) -> Result<()> {
    run(context, args, |target, link| Request::Undrain { target, link })
}

fn run(context: &Context, args: Args, request: fn(BondTarget, String) -> Request) -> Result<()> {
    let Args { link, uplink, pod, interface } = args;
    let of_pod = pod.map(|pod| BondTarget::Pod(Target { pod, interface }));
    let target = of_pod.or(uplink.map(BondTarget::Uplink)).context("name a pod or an uplink")?;
    let changed: BondListing = context.agent.ask(request(target, link))?;
    context.out.show(&changed, || changed.bonds.iter().flat_map(outcome).collect())
}

fn outcome(bond: &BondStatus) -> Vec<String> {
    let (title, mut lines) = (bond.title(), Vec::new());
    for link in bond.links.iter().filter(|link| link.drained) {
        lines.push(match link.active {
            true => {
                format!("{title}: {} is drained, but STILL IN USE: no other link is up", link.name)
            }
            false => format!("{title}: {} is drained", link.name),
        });
    }
    let used: Vec<_> =
        bond.links.iter().filter(|it| it.active).map(|it| it.name.as_str()).collect();
    lines.push(match used.is_empty() {
        true => format!("{title}: every link is down"),
        false => format!("{title}: traffic is on {}", used.join(", ")),
    });
    lines
}
