//! CHECK: is the attachment still what ADD made?

use std::path::PathBuf;

use weir_api::{
    bond::BondRecord,
    json::Value,
    record::{Kind, Phase, Record},
};
use weir_net::{
    address,
    link::{self, Link},
    netlink::Netlink,
    netns::Netns,
};

use super::Call;
use crate::{
    agent::{Agent, Need},
    attach::Sandbox,
    config::{Role, limits::shows_limit},
    env::Key,
    error::{Code, Result},
    ipam,
    result::MAX_ADDRESSES,
};

pub fn check(call: &Call<'_>) -> Result<()> {
    let key = call.environment.key()?;
    let run_dir = &call.config.run_dir;
    if is_without_weir(call, &key) {
        return Ok(());
    }
    let sandbox = Sandbox::open(call)?;
    let record = run_dir.load_record(key.id())?.filter(|record| {
        record.phase == Phase::Ready && record.netns.cookie == sandbox.reference.cookie
    });
    let Some(record) = record else {
        // The pod may date from when the stock plugin had this name.
        if call.config.role == Role::Bandwidth {
            return Ok(());
        }
        return Err(Code::UNKNOWN_CONTAINER.because(format_args!(
            "container {} has no attachment {} in {:?}",
            key.container_id, key.interface, sandbox.reference.path
        )));
    };
    let link = (sandbox.link(&key)?)
        .ok_or_else(|| Code::DRIFT.because(format_args!("{} is gone", key.interface)))?;
    if call.document.may_wire() && !matches!(record.kind, Kind::Chained | Kind::Adopted) {
        check_links(&record, &link)?;
        check_addresses(call, &sandbox, &link)?;
        // With CHECK's prevResult a routed config looks like a chained one.
        if let Some(config) = call.document.ipam()? {
            let plugin = ipam::find(call.environment, &config, call.document.text)?;
            let lease = ipam::lease(&key, plugin);
            weir_wiring::ipam::call(&lease, "CHECK", Some(&sandbox.reference.path))?;
        }
    }
    let in_ebpf =
        matches!(&record.kind, Kind::Bonded(bond) if matches!(**bond, BondRecord::Links { .. }));
    let need = if in_ebpf || call.requires_agent() { Need::Required } else { Need::None };
    Agent::new(run_dir).apply(key.id(), need)
}

/// Whether the interface is an earlier plugin's, and rightly has no record: ADD has let
/// the pod start without Weir, or Weir has been uninstalled since. It needs nothing that
/// an old kernel lacks.
fn is_without_weir(call: &Call<'_>, key: &Key) -> bool {
    let run_dir = &call.config.run_dir;
    let is_owed_a_limit = shows_limit(&call.config.limits.for_record(key.is_primary()))
        && run_dir.agent_dirs().exists();
    if call.document.may_wire() || is_owed_a_limit || run_dir.record(key.id()).exists() {
        return false;
    }
    let find =
        |path: PathBuf| link::by_name(&Netns::open(&path)?.netlink()?, key.interface.as_str());
    matches!(call.environment.netns().map(find), Ok(Ok(Some(_))))
}

fn check_links(record: &Record, link: &Link) -> Result<()> {
    let mut links = vec![link.clone()];
    if let Kind::Routed { host_interface } = &record.kind {
        let host_end = link::by_name(&Netlink::open()?, host_interface.as_str())?;
        links.push(
            host_end.ok_or_else(|| Code::DRIFT.because(format!("{host_interface} is gone")))?,
        );
    }
    match links.iter().find(|link| !link.is_up()) {
        Some(link) => Err(Code::DRIFT.because(format_args!("{} is down", link.name))),
        None => Ok(()),
    }
}

/// Each address that `prevResult` gives this interface must be on it.
fn check_addresses(call: &Call<'_>, sandbox: &Sandbox, link: &Link) -> Result<()> {
    let result = call.document.root.object("prevResult")?;
    let interfaces = result.list("interfaces", MAX_ADDRESSES, Value::object)?;
    let present = address::list(&sandbox.netns.netlink()?)?;
    for ip in result.list("ips", MAX_ADDRESSES, Value::object)? {
        let owner = ip.get("interface").and_then(|it| interfaces.get(it.whole()? as usize));
        if owner.and_then(|it| it.get("name")).is_some_and(|name| name.scalar() != link.name) {
            continue;
        }
        let net = ip.required("address")?.parse_as("an address with a prefix length")?;
        if !present.iter().any(|address| address.link == link.index && address.net == net) {
            return Err(Code::DRIFT.because(format_args!("{} has lost {net}", link.name)));
        }
    }
    Ok(())
}
