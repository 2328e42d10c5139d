//! DEL, which succeeds whatever is missing or wrong.

use weir_api::{
    names::ContainerId,
    paths::{DEFAULT_RUN_DIR, RunDir},
    record::Kind,
};
use weir_net::netns::Netns;

use crate::{
    agent::Agent,
    config::Document,
    detach::{Hints, detach},
    env::{Environment, Key},
    error::{Result, warn},
    ipam,
};

pub fn del(environment: &Environment, document: Result<Document<'_>>) -> Result<()> {
    let key = match environment.key() {
        Ok(key) => key,
        Err(error)
            if ["CNI_CONTAINERID", "CNI_IFNAME"].map(|it| environment.text(it)).contains(&"") =>
        {
            return Err(error);
        }
        // ADD refused these names too, so there is nothing to undo.
        Err(error) => {
            warn(error);
            return Ok(());
        }
    };
    let document = document.map_err(warn).unwrap_or_default();
    let run_dir = (document.run_dir().map_err(warn)).unwrap_or(RunDir(DEFAULT_RUN_DIR.into()));
    if is_for_a_later_entry(&document, &run_dir, &key) {
        return Ok(());
    }
    let plugin = document.ipam().and_then(|config| {
        config.map(|config| ipam::find(environment, &config, document.text)).transpose()
    });
    let hints = Hints {
        netns: environment.netns().ok(),
        lease: plugin.map_err(warn).ok().flatten().map(|plugin| ipam::lease(&key, plugin)),
        wired: document.may_wire(),
        ..Hints::default()
    };
    let agent = Agent::new(&run_dir);
    if let Some(adopted) = adopted_key(&run_dir, &key, &hints) {
        detach(&run_dir, &agent, &adopted, &Hints::default());
    }
    detach(&run_dir, &agent, &key, &hints);
    Ok(())
}

/// The key under which the agent has adopted this interface, if it has.
fn adopted_key(run_dir: &RunDir, key: &Key, hints: &Hints) -> Option<Key> {
    let cookie = Netns::open(hints.netns.as_deref()?).ok()?.cookie().ok()?;
    let adopted = Key { container_id: ContainerId::adopted(cookie), ..key.clone() };
    run_dir.record(adopted.id()).exists().then_some(adopted)
}

/// In a chain such as bond, tuning, bandwidth, Weir is called twice. The
/// interface must last until the DEL of the entry that made it.
fn is_for_a_later_entry(document: &Document<'_>, run_dir: &RunDir, key: &Key) -> bool {
    let made_by_us = |kind| matches!(kind, Kind::Routed { .. } | Kind::Bonded(_));
    !document.may_wire()
        && document.config().is_ok()
        && matches!(run_dir.load_record(key.id()), Ok(Some(record)) if made_by_us(record.kind.clone()))
}
