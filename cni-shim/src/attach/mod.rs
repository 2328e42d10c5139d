//! ADD, for each kind of attachment.

mod bonded;
mod chained;
mod extra;
mod routed;
mod uplink;

use std::time::SystemTime;

use nix::errno::Errno;
use weir_api::{
    bond::BondRecord,
    interfaces::ExtraInterface,
    lease::Lease,
    record::{Kind, NetnsRef, Phase, Record},
};
use weir_net::{
    link::{self, Link},
    netns::Netns,
};
use weir_wiring::{
    claim::Claim,
    link_record::{LinkRecord, LinkRecords},
};

use crate::{
    agent::{Agent, Need},
    config::{OnAgentDown, Role, Wiring, limits::shows_limit},
    detach::{Hints, Unreleased, detach},
    env::Key,
    error::{Code, Result, warn},
    ipam,
    result::Allocation,
    verbs::Call,
};

/// The pod's network namespace.
#[derive(Debug)]
pub struct Sandbox {
    pub netns: Netns,
    pub reference: NetnsRef,
}

impl Sandbox {
    pub fn open(call: &Call<'_>) -> Result<Self> {
        let path = call.environment.netns()?;
        let unusable = |error| Code::ENVIRONMENT.because(format!("CNI_NETNS: {path:?}: {error}"));
        let netns = Netns::open(&path).map_err(unusable)?;
        // EINVAL is for a file that is no network namespace. Any other error is the node's.
        let cookie = netns.cookie().map_err(|error| {
            if error.is(Errno::EINVAL) { unusable(error) } else { error.into() }
        })?;
        let overridden = call.environment.text("CNI_NETNS_OVERRIDE").to_ascii_lowercase();
        if !matches!(overridden.as_str(), "1" | "true") && cookie == Netns::current()?.cookie()? {
            return Err(Code::HOST_NAMESPACE
                .because(format_args!("CNI_NETNS: {path:?} is the host's own namespace")));
        }
        Ok(Self { netns, reference: NetnsRef { path, cookie } })
    }

    pub fn link(&self, key: &Key) -> Result<Option<Link>> {
        Ok(link::by_name(&self.netns.netlink()?, key.interface.as_str())?)
    }
}

/// The making of one interface.
struct Add<'a> {
    call: &'a Call<'a>,
    key: Key,
    sandbox: &'a Sandbox,
    agent: &'a Agent<'a>,
    /// What `weir/interfaces` adds, if this is the primary interface.
    extras: &'a [ExtraInterface],
}

pub fn add(call: &Call<'_>) -> Result<String> {
    let key = call.environment.key()?;
    let config = &call.config;
    let chained = config.wiring == Wiring::Chained;
    let prev_result = call.document.prev_result().map(|value| value.raw().get().to_owned());
    if chained && prev_result.is_none() {
        return Err(Code::CONFIG.because(match config.role {
            Role::Bandwidth => "prevResult is missing; bandwidth must follow another plugin",
            _ => "prevResult is missing; chain weir behind a plugin, or set ipam, links or uplink",
        }));
    }
    call.environment.netns()?;
    let prev_result = prev_result.unwrap_or_default();
    let asks_for_limit = shows_limit(&config.limits.for_record(key.is_primary()));
    let sandbox = Sandbox::open(call);
    // The stock plugin looks at nothing unless there is a limit.
    if config.role == Role::Bandwidth
        && !asks_for_limit
        && !sandbox.as_ref().is_ok_and(|sandbox| matches!(sandbox.link(&key), Ok(Some(_))))
    {
        return Ok(prev_result);
    }
    let agent = &Agent::new(&config.run_dir);
    let extras = &extra::plan(call, &key, agent)?;
    let outcome = sandbox.and_then(|sandbox| {
        let add = &Add { call, key, sandbox: &sandbox, agent, extras };
        match &config.wiring {
            Wiring::Chained => chained::chained(add).map(|()| prev_result.clone()),
            Wiring::Routed(interface) => routed::routed(add, *interface),
            Wiring::Bonded(bond, interface) => bonded::bonded(add, bond, *interface),
            Wiring::Uplink(uplink, vlan, interface) => {
                uplink::on_uplink(add, uplink, *vlan, *interface)
            }
        }
    });
    let asks_for_nothing =
        chained && !asks_for_limit && extras.is_empty() && !call.requires_agent();
    match outcome {
        Err(error) if asks_for_nothing && error.code.is_weirs_own() => {
            warn(format_args!("the pod starts without Weir: {error}"));
            Ok(prev_result)
        }
        other => other,
    }
}

impl Add<'_> {
    fn record(&self, kind: Kind) -> Result<Record> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Ok(Record {
            container_id: self.key.container_id.clone(),
            interface: self.key.interface.clone(),
            network: self.call.config.name.clone(),
            netns: self.sandbox.reference.clone(),
            pod: self.call.environment.pod()?,
            pod_uid: self.call.environment.pod_uid()?,
            created_micros: now.as_micros() as u64,
            phase: Phase::Wiring,
            kind,
            limits: self.call.config.limits.for_record(self.key.is_primary()),
            parent: None,
            children: self.extras.iter().map(|extra| extra.name.clone()).collect(),
        })
    }

    fn need(&self, record: &Record) -> Need {
        let in_ebpf = matches!(&record.kind, Kind::Bonded(bond) if !matches!(**bond, BondRecord::Kernel { .. }));
        match self.call.config.on_agent_down {
            _ if in_ebpf => Need::Required,
            OnAgentDown::Deny => Need::Required,
            OnAgentDown::Allow if shows_limit(&record.limits) => Need::Wanted,
            OnAgentDown::Allow => Need::None,
        }
    }

    /// Makes sure that the interface's name is free, and clears away what an
    /// ADD that died has left under its key.
    fn make_way(&self, lease: Option<&Lease>) -> Result<()> {
        if self.sandbox.link(&self.key)?.is_some() {
            return Err(Code::ENVIRONMENT.because(format_args!(
                "CNI_IFNAME: \"{}\" already exists in {:?}",
                self.key.interface, self.sandbox.reference.path
            )));
        }
        if self.call.config.run_dir.record(self.key.id()).exists() {
            self.undo(lease);
        }
        Ok(())
    }

    /// After a first record could not be written.
    fn remove_link_record(&self) {
        LinkRecords::of(&self.call.config.run_dir).remove(self.key.id()).unwrap_or_else(warn);
    }

    fn undo(&self, lease: Option<&Lease>) {
        let netns = Some(self.sandbox.reference.path.clone());
        let hints =
            Hints { netns, lease: lease.cloned(), unreleased: Unreleased::Forget, wired: false };
        detach(&self.call.config.run_dir, self.agent, &self.key, &hints);
    }

    /// Notes the links as they are now, and then writes the record, so that the
    /// agent finds both.
    fn save(&self, record: &Record, claims: &[Claim]) -> Result<()> {
        let run_dir = &self.call.config.run_dir;
        let mut links = LinkRecord {
            interface: self.sandbox.link(&self.key)?.map(|link| link.index),
            members: claims.to_vec(),
            ..LinkRecord::new(record, &self.sandbox.netns)?
        };
        if record.kind == Kind::Chained {
            for sibling in chained::siblings(self)? {
                links.add_sibling(sibling);
            }
        }
        LinkRecords::of(run_dir).save(record.id(), &links)?;
        Ok(run_dir.save_record(record)?)
    }

    /// Writes the record, then runs `wire` and adds the extra interfaces. If
    /// any step fails, all are undone.
    fn transact<T>(
        &self,
        mut record: Record,
        claims: &[Claim],
        lease: Option<&Lease>,
        wire: impl FnOnce(&mut Record) -> Result<T>,
    ) -> Result<T> {
        self.save(&record, claims).inspect_err(|_| self.remove_link_record())?;
        (wire(&mut record).and_then(|outcome| extra::add_extras(self).map(|()| outcome)))
            .inspect_err(|_| self.undo(lease))
    }

    fn allocate(&self, lease: Option<&Lease>) -> Result<Allocation> {
        let (run_dir, netns) = (&self.call.config.run_dir, &self.sandbox.reference.path);
        lease.map_or_else(|| Ok(Allocation::default()), |it| ipam::allocate(run_dir, it, netns))
    }

    /// Tells the agent that the interface is there to be served.
    fn hand_over(&self, record: &mut Record, claims: &[Claim]) -> Result<()> {
        record.phase = Phase::Ready;
        self.save(record, claims)?;
        self.agent.apply(record.id(), self.need(record))
    }
}
