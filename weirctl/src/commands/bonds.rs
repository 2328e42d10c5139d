//! `weirctl bonds`

use anyhow::Result;
use weir_api::{bond_status::BondListing, protocol::Request};
use weir_view::bonds::describe;

use crate::Context;

pub fn run(context: &Context) -> Result<()> {
    let listing: BondListing = context.agent.ask(Request::Bonds)?;
    context.out.show(&listing, || match listing.bonds.as_slice() {
        [] => vec!["There are no bonds on this node.".to_owned()],
        bonds => bonds.iter().map(describe).collect::<Vec<_>>().join(&String::new()),
    })
}
