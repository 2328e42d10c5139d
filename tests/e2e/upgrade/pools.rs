//! A rollback from a node that shares its link, and the upgrade after it.

use weir_tests::{prelude::*, release::Release};

use crate::sharing::{LINK, add, ensure_shared, start};

pub fn cases() -> Vec<Case> {
    vec![case!(the_last_release_takes_over_and_hands_back).host_only().exclusive()]
}

fn the_last_release_takes_over_and_hands_back() -> Result<()> {
    let (node, peer) = start(LINK)?;
    let web = add(&node, &Conflist::chained().with(json!({"class": "low"})), Pod::new("web")?)?;
    node.weirctl("set default/web --egress-guarantee 1M")?;
    let connection = Tcp::lasting(secs(150)).start(peer.to(&web))?;
    connection.wait_for_more(100_000)?;

    node.stop_agent()?;
    node.write_config("{}")?;
    node.start_agent_with(Agent::of(Release::Previous)?)?;
    connection.wait_for_more(10_000_000)?;
    connection.stop()?;
    eventually("the pod has no pacer", || {
        ensure!(!web.has_pacer(None)?);
        Ok(())
    })?;
    ensure!(node.status()?.problems.is_empty());

    node.stop_agent()?;
    node.write_config(LINK)?;
    node.start_agent()?;
    node.check(&Conflist::chained(), &web)?;
    ensure_shared("after the upgrade", &[web.to(&peer)], &[1.0])
}
