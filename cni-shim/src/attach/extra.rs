//! The extra interfaces of `weir/interfaces`. They are made by the primary
//! interface's ADD, and undone with it.

use serde_json::json;
use weir_api::{
    annotations::INTERFACES,
    interfaces::{ExtraInterface, WantedIp},
    lease::{Lease, Leases},
    names::AttachmentId,
    paths::BpfDir,
    protocol::Request,
    rate::{Limit, PerDirection},
    record::{Record, RecordLimits},
};
use weir_net::route::Route;
use weir_wiring::{
    addressing::{self, Addressing, Ip},
    teardown,
};

use super::{Add, uplink};
use crate::{
    agent::{Agent, Need},
    config::{Document, Interface},
    detach::agent_dirs,
    env::Key,
    error::{Code, Result, warn},
    ipam,
    verbs::Call,
};

/// The newest version that IPAM plugins of the last years all take.
const IPAM_CNI_VERSION: &str = "0.4.0";
/// More than one, so that lost addresses come back faster than new ones are taken.
const ORPHANS_PER_ADD: usize = 4;
/// The metric of an IPv6 route that names none.
const IPV6_METRIC: u32 = 1024;

/// Asks the agent which interfaces the pod wants and may have.
pub(super) fn plan(call: &Call<'_>, key: &Key, agent: &Agent<'_>) -> Result<Vec<ExtraInterface>> {
    let (pod, sent) = (call.environment.pod()?, &call.config.limits.annotations);
    let annotation = sent.as_ref().and_then(|annotations| annotations.get(INTERFACES));
    let need = match annotation {
        _ if !key.is_primary() => return Ok(Vec::new()),
        Some(text) if !matches!(text.trim(), "" | "[]") => Need::Required,
        // Where the runtime sends no annotations, the API server may know.
        _ if sent.is_some() || pod.is_none() => return Ok(Vec::new()),
        _ if call.requires_agent() => Need::Required,
        _ => Need::None,
    };
    let (pod_uid, annotation) = (call.environment.pod_uid()?, annotation.cloned());
    match agent.ask(&Request::Interfaces { pod, pod_uid, annotation }, need) {
        Err(error) if need == Need::None && error.code == Code::AGENT => {
            warn(error);
            Ok(Vec::new())
        }
        other => Ok(other?.unwrap_or_default()),
    }
}

/// The primary's record must already list them, so that undoing it undoes
/// them too.
pub(super) fn add_extras(add: &Add<'_>) -> Result<()> {
    add.extras.iter().zip(1..).try_for_each(|(extra, position)| {
        let key = Key { interface: extra.name.clone(), ..add.key.clone() };
        let subject = format_args!("{INTERFACES}: {} on \"{}\"", extra.name, extra.network);
        (add_extra(&Add { key, extras: &[], ..*add }, extra, position, add.key.id()))
            .map_err(|error| error.about(subject))
    })
}

fn add_extra(
    add: &Add<'_>,
    extra: &ExtraInterface,
    position: u32,
    parent: AttachmentId,
) -> Result<()> {
    if add.sandbox.link(&add.key)?.is_some() {
        return Err(Code::CONFIG.because("the pod already has an interface of this name"));
    }
    let lease = extra_lease(add, extra)?;
    let granted = uplink::request_port(
        add,
        &extra.uplink,
        extra.vlan,
        Interface { mtu: extra.mtu, mac: None },
    )?;
    let kind = uplink::uplink_kind(add, &granted, extra.policy.as_ref().map(|policy| policy.table));
    let config = PerDirection::from_fn(|it| Some(Limit::Limited(extra.bandwidth[it]?.into())));
    let record = Record {
        network: extra.network.clone(),
        limits: RecordLimits { config, ..RecordLimits::default() },
        parent: Some(parent),
        ..add.record(kind)?
    };
    add.transact(record, &[], lease.as_ref(), |record| {
        uplink::wire_to_uplink(add, &granted)?;
        addressing::set_arp_sysctls(&add.sandbox.netns, &extra.name)?;
        add.hand_over(record, &[])?;
        let mut addressing = extra_addresses(add, extra, lease.as_ref())?;
        add_network_routes(&mut addressing, extra, position);
        let link = addressing::configure(&add.sandbox.netns, &extra.name, &addressing)?;
        if let Some(policy) = &extra.policy {
            if let Some(to) = policy.routes.keys().find(|it| !addressing.has_like(**it)) {
                return Err(Code::CONFIG.because(format_args!(
                    "policyRoutes: the interface has no address of the IP family of {to}"
                )));
            }
            addressing::add_policy(&add.sandbox.netns, &link, &addressing, policy)?;
        }
        add.agent.apply(add.key.id(), Need::None)
    })
}

/// Builds the config that a runtime would have given the IPAM plugin.
fn extra_lease(add: &Add<'_>, extra: &ExtraInterface) -> Result<Option<Lease>> {
    let Some(ipam) = &extra.ipam else { return Ok(None) };
    let mut config = json!({
        "cniVersion": IPAM_CNI_VERSION, "name": extra.network, "type": "weir", "ipam": ipam,
        "ipamTimeout": add.call.document.ipam_timeout()?,
    });
    if !extra.ips.is_empty() {
        config["args"] = json!({"cni": {"ips": extra.ips}});
    }
    let text = config.to_string();
    let Some(config) = Document::parse(&text)?.ipam()? else { return Ok(None) };
    let mut plugin = ipam::find(add.call.environment, &config, &text)?;
    // An address asked for in CNI_ARGS is meant for the primary interface.
    let pairs = plugin.cni_args.split(';').filter(|pair| pair.starts_with("K8S_"));
    plugin.cni_args = pairs.fold("IgnoreUnknown=1".to_owned(), |all, it| all + ";" + it);
    Ok(Some(ipam::lease(&add.key, plugin)))
}

fn extra_addresses(
    add: &Add<'_>,
    extra: &ExtraInterface,
    lease: Option<&Lease>,
) -> Result<Addressing> {
    let Some(lease) = lease else {
        let ips = extra.ips.iter().filter_map(|ip| match *ip {
            WantedIp::WithPrefix(address) => Some(Ip { address, gateway: None }),
            WantedIp::Bare(_) => None,
        });
        return Ok(Addressing { ips: ips.collect(), routes: Vec::new() });
    };
    let run_dir = &add.call.config.run_dir;
    let dirs = agent_dirs(run_dir);
    let leases = Leases::in_state_dir(&dirs.state_dir);
    // An agent in a container cannot, and a runtime may never ask for GC.
    let orphans = teardown::orphaned_leases(run_dir, &BpfDir(dirs.bpf_dir), &leases).into_iter();
    let orphans = orphans.filter(|orphan| orphan.plugin.program == lease.plugin.program);
    for orphan in orphans.take(ORPHANS_PER_ADD) {
        teardown::release_lease(&leases, orphan.id()).unwrap_or_else(warn);
    }
    // No runtime knows of this lease, so it has to outlast the run dir.
    leases.save(lease)?;
    let addressing = add.allocate(Some(lease))?.addressing;
    let got =
        |wanted: &WantedIp| addressing.ips.iter().any(|it| it.address.addr() == wanted.addr());
    match extra.ips.iter().find(|wanted| !got(wanted)) {
        None => Ok(addressing),
        Some(wanted) => Err(Code::CONFIG
            .because(format_args!("ips: the IPAM plugin did not give {}", wanted.addr()))),
    }
}

fn add_network_routes(addressing: &mut Addressing, extra: &ExtraInterface, position: u32) {
    for (destination, gateway) in &extra.routes {
        if addressing.has_like(*destination) {
            addressing.routes.push(Route { gateway: Some(*gateway), ..Route::to(*destination) });
        }
    }
    // IPv6 would merge routes of one metric, and spread flows over their links.
    for route in addressing.routes.iter_mut().filter(|it| it.destination.addr().is_ipv6()) {
        route.priority.get_or_insert(IPV6_METRIC + position);
    }
}
