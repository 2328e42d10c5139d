//! A bond over links that the pod has to itself.

use weir_api::{
    bond::{BondMode, BondRecord, MacPolicy, Member, MemberOrigin},
    names::{IfName, Mac},
    record::Kind,
};
use weir_net::{
    link::{self, Hardware, Link},
    netns::Netns,
};
use weir_wiring::{
    addressing,
    bond::{self, KernelBond},
    claim::{Claim, OwnerAlias},
    member, teardown,
    veth::{self, InnerEnd},
};

use super::Add;
use crate::{
    agent::Need,
    config::{
        Interface,
        bond::{BondConfig, Datapath},
    },
    error::{Code, Error, Result, warn},
    result::{self, Allocation, Outcome},
};

const DEFAULT_MTU: u32 = 1500;

fn bad_link(name: &IfName, problem: impl std::fmt::Display) -> Error {
    Code::CONFIG.because(format_args!("links: \"{name}\" {problem}"))
}

pub(super) fn bonded(add: &Add<'_>, config: &BondConfig, interface: Interface) -> Result<String> {
    let lease = add.call.lease(&add.key)?;
    add.make_way(lease.as_ref())?;
    let claims: Vec<_> =
        config.links.iter().map(|name| inspect(add, name, config)).collect::<Result<_>>()?;
    let members: Vec<_> = claims.iter().map(|claim| claim.former.clone()).collect();
    let mtu = bond_mtu(interface.mtu, &members)?;
    // As in the driver, failOverMac is only for active-backup, and balance-xor has no standby.
    let is_balanced = config.options.mode == BondMode::BalanceXor;
    let mac_policy = if is_balanced { MacPolicy::None } else { config.mac_policy };
    // Under failOverMac 1 the bond's address is never its own to choose.
    let wanted_mac = interface.mac.filter(|_| mac_policy != MacPolicy::Active);
    let primary = config.options.primary.as_deref();
    let first = members.iter().position(|it| Some(it.name.as_str()) == primary).unwrap_or(0);

    let ebpf_mac = match (config.datapath, members.iter().find(|it| it.mac.is_none())) {
        (Datapath::Ebpf, Some(member)) => {
            return Err(bad_link(&member.name, "is not Ethernet, as datapath ebpf needs"));
        }
        (Datapath::Kernel, _) | (_, Some(_)) => None,
        (Datapath::Auto, _) if is_balanced && bond::has_driver(&add.sandbox.netns.netlink()?)? => {
            None
        }
        _ => wanted_mac.or(members[first].mac),
    };
    let kind = Kind::Bonded(Box::new(match ebpf_mac {
        None => BondRecord::Kernel { members: members.clone() },
        Some(mac) => BondRecord::Links {
            port: veth::outer_name(add.key.id()),
            members: members.clone(),
            mac,
            mac_policy,
            all_members_active: config.all_members_active || is_balanced,
            options: config.options.clone(),
        },
    }));
    add.transact(add.record(kind)?, &claims, lease.as_ref(), |record| {
        match ebpf_mac {
            Some(mac) => wire_for_ebpf(add, mac_policy, &members, first, mac, mtu)?,
            None => wire_for_driver(add, config, &members, wanted_mac, mtu)?,
        }
        let (pod, mut claims) = (add.sandbox.netns.netlink()?, claims.clone());
        for claim in &mut claims {
            claim.set_link(&link::existing(&pod, &claim.former.name)?);
        }
        add.hand_over(record, &claims)?;
        address_bond(add, add.allocate(lease.as_ref())?)
    })
}

/// A bond gets its addresses once it works, since IPAM may be DHCP.
pub(super) fn address_bond(add: &Add<'_>, mut allocation: Allocation) -> Result<String> {
    let sandbox = add.sandbox;
    let interface =
        addressing::configure(&sandbox.netns, &add.key.interface, &allocation.addressing)?;
    if !allocation.addressing.ips.is_empty() {
        // The agent announces the new addresses.
        add.agent.apply(add.key.id(), Need::None)?;
        allocation.dns = result::dns(&add.call.document.root).or(allocation.dns);
    }
    let outcome =
        Outcome { host_end: None, interface, sandbox: &sandbox.reference.path, allocation };
    Ok(outcome.render(add.call.config.version))
}

fn wire_for_ebpf(
    add: &Add<'_>,
    mac_policy: MacPolicy,
    members: &[Member],
    first: usize,
    mac: Mac,
    mtu: u32,
) -> Result<()> {
    let (id, netns) = (add.key.id(), &add.sandbox.netns);
    for (index, member) in members.iter().enumerate() {
        let takes_mac = index == first || mac_policy == MacPolicy::None;
        let link = member::claim(id, member, netns)?;
        member::prepare(netns, &link, mtu, takes_mac.then_some(mac))?;
    }
    let name = &add.key.interface;
    Ok(bond::add_pair(id, netns, InnerEnd { netns, name, mac: Some(mac), mtu: Some(mtu) })?)
}

fn wire_for_driver(
    add: &Add<'_>,
    config: &BondConfig,
    members: &[Member],
    mac: Option<Mac>,
    mtu: u32,
) -> Result<()> {
    let (netns, name) = (&add.sandbox.netns, &add.key.interface);
    let BondConfig { mac_policy, all_members_active, ref options, driver, .. } = *config;
    let bond = KernelBond { name, mtu, mac, mac_policy, all_members_active, options, driver };
    let pod = netns.netlink()?;
    // First, so that no member is touched where there is no driver.
    let link = bond.add(&pod)?;
    let claim = |member| member::claim(add.key.id(), member, netns);
    bond.add_members(
        add.key.id(),
        &pod,
        &link,
        &members.iter().map(claim).collect::<weir_net::Result<Vec<_>>>()?,
    )?;
    Ok(addressing::bring_up(netns, name)?)
}

/// Finds a link that is free to become a member.
fn inspect(add: &Add<'_>, name: &IfName, config: &BondConfig) -> Result<Claim> {
    let (host, pod) = (Netns::current()?, &add.sandbox.netns);
    let (netns, origin) = match config.links_in_container {
        true => (pod, MemberOrigin::Pod),
        false => (&host, MemberOrigin::Host),
    };
    let find = |netns: &Netns| link::by_name(&netns.netlink()?, name.as_str());
    let is_free = |link: &Link| OwnerAlias::parse(&link.alias).is_none();
    let mut link = find(netns)?;
    if !link.as_ref().is_some_and(is_free) {
        // It may have come back from a pod that ended without a DEL.
        let run_dir = &add.call.config.run_dir;
        let errors = match origin {
            MemberOrigin::Host => teardown::restore_orphaned_members(run_dir),
            MemberOrigin::Pod => teardown::restore_orphaned_members_in(run_dir, pod),
        };
        errors.iter().for_each(warn);
        link = find(netns)?;
    }
    let Some(link) = link.clone().filter(is_free) else {
        return Err(explain_absence(add, name, origin, link.as_ref()));
    };
    if link.controller.is_some() {
        return Err(bad_link(name, "is already claimed by a bond or a bridge"));
    }
    if link.hardware == Hardware::Other {
        return Err(bad_link(name, "is neither Ethernet nor InfiniBand"));
    }
    if origin == MemberOrigin::Host && (*name == add.key.interface || find(pod)?.is_some()) {
        return Err(bad_link(name, "cannot be moved: the name is taken in the pod"));
    }
    Ok(member::inspect(netns, name, origin)?)
}

fn explain_absence(
    add: &Add<'_>,
    name: &IfName,
    origin: MemberOrigin,
    link: Option<&Link>,
) -> Error {
    let run_dir = &add.call.config.run_dir;
    let marked_by = link.and_then(|link| OwnerAlias::parse(&link.alias)).map(|alias| alias.owner);
    let ids = run_dir.record_ids().unwrap_or_default();
    let mut records = ids.into_iter().filter_map(|id| run_dir.load_record(id).ok()?);
    let owner = records.find(|record| match &record.kind {
        Kind::Bonded(bond) if link.is_none() && origin == MemberOrigin::Host => {
            bond.members().iter().any(|it| it.name == *name && it.origin == origin)
        }
        _ => marked_by == Some(record.id()),
    });
    let problem = match (owner, link, origin) {
        (Some(it), ..) => {
            format!("is already claimed by {} of {}", it.interface, it.pod_name())
        }
        (None, Some(_), _) => "is already claimed by another bond".to_owned(),
        (None, None, MemberOrigin::Host) => {
            "does not exist on the host; set linksInContainer if it is in the pod".to_owned()
        }
        (None, None, MemberOrigin::Pod) => {
            "does not exist in the pod; attach it before the bond".to_owned()
        }
    };
    bad_link(name, problem)
}

/// As in bond-cni, a bond never raises a member's MTU.
fn bond_mtu(wanted: Option<u32>, members: &[Member]) -> Result<u32> {
    let smallest = members.iter().min_by_key(|member| member.mtu).expect("a bond has members");
    match wanted {
        Some(mtu) if mtu > smallest.mtu => Err(Code::CONFIG.because(format_args!(
            "mtu: {mtu} is above the {} of the member {}",
            smallest.mtu, smallest.name
        ))),
        Some(mtu) => Ok(mtu),
        None => Ok(smallest.mtu.min(DEFAULT_MTU)),
    }
}
