//! Copying the members' rates to their `htb` pacers.
//!
//! `htb` knows nothing of departure times, and a program cannot change a class. So on a kernel
//! without `fq`, this loop is part of sharing.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Condvar, Mutex, PoisonError},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use tracing::debug;
use weir_api::{
    rate::{Direction, Rate},
    record::NetnsRef,
};
use weir_bpf::PoolMaps;
use weir_dataplane::{
    maps::{Slot, class},
    sharing::{PoolId, PoolKind, ShareId, ShareReading},
};
use weir_net::{netlink::Netlink, netns::Netns, tc::pacer};

use crate::{attachment::apply::PlacedPacer, sync::lock};

/// The pause between two rounds while some member is active, and while none is.
const BUSY_PAUSE: Duration = Duration::from_millis(3);
const IDLE_PAUSE: Duration = Duration::from_millis(10);
/// The pause is also at least this many times the round's work. Each change takes RTNL.
const BUSY_REST: u32 = 4;
const IDLE_REST: u32 = 50;
/// The programs must not take a slow round for a dead agent.
const MAX_PAUSE: Duration = Duration::from_millis(500);
/// A rate is left as it is until it is off by this part.
const TOLERANCE: f64 = 0.02;

/// One direction of an attachment that is in a pool.
#[derive(Debug, Clone)]
pub struct Target {
    pub netns: NetnsRef,
    pub pacers: Vec<PlacedPacer>,
    /// By [`PoolKind`].
    pub pools: [Option<PoolId>; 2],
    pub has_exempt_subnets: bool,
}

type Key = (Slot, Direction);

/// Tells the loop whom to serve.
#[derive(Clone, Default)]
pub struct HtbRates {
    targets: Arc<Mutex<BTreeMap<Key, Arc<Target>>>>,
    changed: Arc<Condvar>,
}

/// What the loop keeps of a member while it is active. The socket keeps the pod's namespace
/// alive, but a pod that has ended soon sends nothing.
struct Active {
    target: Arc<Target>,
    pod: Option<Netlink>,
    written: BTreeMap<u32, u64>,
}

impl HtbRates {
    /// Call it whenever the pacers have been set up, which resets their rates.
    pub fn set(&self, slot: Slot, direction: Direction, target: Option<Target>) {
        let (mut targets, key) = (lock(&self.targets), (slot, direction));
        match target {
            Some(target) => targets.insert(key, Arc::new(target)),
            None => targets.remove(&key),
        };
        self.changed.notify_one();
    }

    /// It never returns. While no attachment is in a pool, it sleeps.
    pub fn run(&self, mut maps: PoolMaps, host: &Netlink) {
        let mut active = BTreeMap::new();
        loop {
            let targets = lock(&self.targets);
            if targets.is_empty() {
                active.clear();
            }
            let waited = self.changed.wait_while(targets, |targets| targets.is_empty());
            let targets = waited.unwrap_or_else(PoisonError::into_inner).clone();

            let started = Instant::now();
            let mut next = BTreeMap::new();
            for key in sending(&maps, &targets) {
                let Some(target) = targets.get(&key) else { continue };
                let mut member = (active.remove(&key))
                    .filter(|member: &Active| Arc::ptr_eq(&member.target, target))
                    .unwrap_or(Active {
                        target: target.clone(),
                        pod: None,
                        written: BTreeMap::new(),
                    });
                // A pacer that has gone is put back by the controller, which then tells us.
                member.copy(&maps, host, key).unwrap_or_else(|error| debug!("{error:#}"));
                next.insert(key, member);
            }
            active = next;
            maps.note_rates_copied().unwrap_or_else(|error| debug!("{error:#}"));
            let (pause, rest) =
                if active.is_empty() { (IDLE_PAUSE, IDLE_REST) } else { (BUSY_PAUSE, BUSY_REST) };
            thread::sleep((started.elapsed() * rest).clamp(pause, MAX_PAUSE));
        }
    }
}

/// The members that have sent lately.
fn sending(maps: &PoolMaps, targets: &BTreeMap<Key, Arc<Target>>) -> BTreeSet<Key> {
    let mut pools = BTreeSet::new();
    for ((_, is_egress), target) in targets {
        pools.extend(target.pools.iter().flatten().map(|pool| (*pool, *is_egress)));
    }
    let (mut keys, now) = (BTreeSet::new(), weir_bpf::now());
    for (pool, is_egress) in pools {
        // Only a packet starts a count, so a pool that has gone quiet keeps its last members.
        let state = maps.pool_state(pool).filter(|state| state.allocation(now).is_some());
        keys.extend(state.iter().flat_map(|state| state.active()).map(|slot| (slot, is_egress)));
    }
    keys
}

impl Active {
    fn copy(&mut self, maps: &PoolMaps, host: &Netlink, (slot, direction): Key) -> Result<()> {
        let [link, budget] = PoolKind::BOTH.map(|kind| {
            self.target.pools[kind as usize]?;
            maps.share(ShareId::new(slot, direction, kind)).filter(|it| it.bits_per_second() != 0)
        });
        let both = link.zip(budget).map(|(link, budget)| {
            std::cmp::min_by_key(link, budget, ShareReading::bits_per_second)
        });
        let has_exempt = self.target.has_exempt_subnets;
        for (minor, share) in [
            (class::LINK, link.filter(|_| budget.is_none() || has_exempt)),
            (class::BUDGET, budget),
            (class::LINK_AND_BUDGET, both),
            (class::EXEMPT, link.filter(|_| has_exempt)),
        ] {
            if let Some(share) = share {
                self.write(host, minor, &share)?;
            }
        }
        Ok(())
    }

    fn write(&mut self, host: &Netlink, minor: u32, share: &ShareReading) -> Result<()> {
        let rate = share.pacer_bits_per_second();
        let is_close = |old: &u64| (rate.abs_diff(*old) as f64) < rate as f64 * TOLERANCE;
        if self.written.get(&minor).is_some_and(is_close) {
            return Ok(());
        }
        let burst = Duration::from_nanos(share.burst().nanos());
        for place in &self.target.pacers {
            if !place.is_on_host && self.pod.is_none() {
                let netns = Netns::find(&self.target.netns)?.context("the namespace is gone")?;
                self.pod = Some(netns.netlink()?);
            }
            let netlink = self.pod.as_ref().filter(|_| !place.is_on_host).unwrap_or(host);
            pacer::set_share(
                netlink,
                place.link,
                place.handle | minor,
                Rate::clamped(rate),
                burst,
            )?;
        }
        self.written.insert(minor, rate);
        Ok(())
    }
}
