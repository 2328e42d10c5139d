//! From the previous release to this one and back, under traffic.

mod lone_config;
mod pools;
mod skew;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    thread,
};

use aya::maps::{Array, Map, MapData};
use weir_api::{paths::BpfDir, protocol::Request};
use weir_dataplane::maps::{HOOKS, Hook};
use weir_tests::{
    agent::{ADDRESS, START_TIMEOUT},
    harness::is_emulated,
    http,
    kill::Trap,
    prelude::*,
    release::Release,
};

use crate::witness::{Witness, node_on_lan};

/// The entries of the program array that the previous release fills.
const OLD_HOOKS: u32 = 9;
const POD_IN: usize = Hook::PodIn as usize;
/// The previous release does not know the tag on packets that are queued at a rollback,
/// and polices them. This is what the three pods' ingress queues hold at the most.
const MAX_DROPS_PER_ROLLBACK: u64 = 3 * 12;
/// The pins of its tracing links.
const OLD_TRACERS: [&str; 2] = ["netif_carrier_off", "netif_carrier_on"];

pub fn cases() -> Vec<Case> {
    let kills = case!(kills_and_rollbacks_lose_nothing).timeout(secs(900));
    // Its traffic leaves an emulated machine little time for the verifier.
    let mut cases = vec![if is_emulated() { kills.exclusive() } else { kills }];
    cases.extend(skew::cases());
    cases.extend(pools::cases());
    cases.extend(lone_config::cases());
    cases.into_iter().map(|case| case.needs(Need::PreviousRelease)).collect()
}

fn kills_and_rollbacks_lose_nothing() -> Result<()> {
    let (node, lan) = node_on_lan()?;
    node.install_plugin(Release::Previous)?;
    node.start_agent_with(Agent::of(Release::Previous)?)?;
    let mut witness = Witness::start(&node, &lan)?;
    if Need::Fentry.probe().is_ok() {
        eventually("the tracing programs run", || {
            let pinned = Programs::read(&node.bpf_dir())?.tracers;
            ensure!(pinned.len() == OLD_TRACERS.len(), "{pinned:?}");
            Ok(())
        })?;
    }
    witness.sees_counters_rise(&node)?;
    node.stop_agent()?;
    let mut upgrade = Upgrade { old_files: state_files(&node)?, node, witness, dropped: 0 };

    // First, while no rollback has given the pods an ifb, which would hide a second charge.
    upgrade.kill_at_some_steps()?;
    if std::env::var_os("WEIR_TEST_EVERY_STEP").is_some() {
        upgrade.kill_at_steps(1)?;
    } else if !is_emulated() {
        upgrade.kill_at_steps(3)?;
    }

    // This time the second upgrade finds all that the first one left.
    for release in [Release::Current, Release::Previous, Release::Current] {
        upgrade.node.kill_agent();
        upgrade.start(release)?;
    }
    upgrade.witness.finish(&upgrade.node, upgrade.dropped)
}

/// When the new agent is killed: just before a change to the system.
#[derive(Debug, Clone, Copy)]
enum Moment {
    /// After this many changes.
    Step(usize),
    /// With `pod_in` swapped, and not yet `host_out`, whose tag it reads.
    MidSwap,
    /// With all of them swapped.
    AfterSwap,
    /// With the first new tracing program attached.
    MidTracers,
}

struct Upgrade {
    node: Node,
    witness: Witness,
    /// The maps and run-time files of the previous release.
    old_files: BTreeSet<PathBuf>,
    dropped: u64,
}

impl Upgrade {
    fn kill_at_steps(&mut self, stride: usize) -> Result<()> {
        let mut mixed = 0;
        for step in (0..).step_by(stride) {
            // Neighbouring steps leave nearly the same, so they take the two ways on in turn.
            let next = if step % 2 == 0 { Release::Current } else { Release::Previous };
            let Some(was_mixed) = self.kill(Moment::Step(step), next)? else {
                println!("an upgrade is over by step {step}; {mixed} kills left programs of both");
                break;
            };
            mixed += usize::from(was_mixed);
        }
        ensure!(mixed > 0, "no kill fell within the swap of the programs");
        Ok(())
    }

    fn kill_at_some_steps(&mut self) -> Result<()> {
        let killed = self.kill(Moment::MidSwap, Release::Current)?;
        ensure!(killed == Some(true), "the kill did not fall within the swap of the programs");
        let has_tracers = !Programs::read(&self.node.bpf_dir())?.tracers.is_empty();
        let moment = if has_tracers { Moment::MidTracers } else { Moment::AfterSwap };
        ensure!(self.kill(moment, Release::Previous)?.is_some(), "no kill came {moment:?}");
        Ok(())
    }

    /// Kills an upgrade, and has `next` go on from there. It begins and ends with no agent, and
    /// with only the previous release's programs and files.
    ///
    /// Says whether the kill left TC programs of both releases. `None` if the upgrade ended first.
    fn kill(&mut self, moment: Moment, next: Release) -> Result<Option<bool>> {
        let mut run = || {
            let old = Programs::read(&self.node.bpf_dir())?;
            let was_killed = self.start_with_trap(moment, &old)?;
            self.node.kill_agent();
            let swapped = Programs::read(&self.node.bpf_dir())?.hooks_swapped_since(&old);
            println!("{moment:?}: {swapped} of {OLD_HOOKS} TC programs swapped");
            self.witness.sees_traffic()?;
            if next == Release::Current {
                self.start(Release::Current)?;
                self.node.kill_agent();
            }
            self.start(Release::Previous)?;
            self.node.stop_agent()?;
            self.remove_new_files()?;
            anyhow::Ok(was_killed.then_some(0 < swapped && swapped < old.hooks.len()))
        };
        run().with_context(|| format!("killed at {moment:?}, then the {next:?} release"))
    }

    /// Whether the new agent was killed before its upgrade was complete.
    fn start_with_trap(&self, moment: Moment, old: &Programs) -> Result<bool> {
        let (dir, before, mut steps) = (self.node.bpf_dir(), old.clone(), 0);
        let is_due = move || {
            steps += 1;
            let now = || Programs::read(&dir);
            Ok(match moment {
                Moment::Step(step) => steps > step,
                Moment::MidSwap => now()?.hooks[POD_IN] != before.hooks[POD_IN],
                Moment::AfterSwap => now()?.hooks_swapped_since(&before) == before.hooks.len(),
                Moment::MidTracers => now()?.tracers != before.tracers,
            })
        };
        let agent = Agent::of(Release::Current)?;
        let trap = self.node.spawn_agent_paused(agent, |pid| Trap::when(pid, is_due))?;
        eventually_within(START_TIMEOUT, "the agent is killed, or has upgraded", || {
            if !trap.has_ended() {
                http::get(ADDRESS, "/readyz")?.success()?;
                Programs::read(&self.node.bpf_dir())?.ensure_all_swapped_since(old)?;
                // Work that it has put off is part of the upgrade too.
                thread::sleep(millis(300));
            }
            Ok(())
        })?;
        trap.disarm();
        // Wakes an agent that is alive.
        self.node.ask::<Value>(Request::Status).ok();
        let was_killed = trap.wait()?;
        ensure!(was_killed || self.node.status().is_ok(), "the agent ended by itself");
        Ok(was_killed)
    }

    /// Starts an agent, which must put its own programs in the place of all that run.
    fn start(&mut self, release: Release) -> Result<()> {
        let before = Programs::read(&self.node.bpf_dir())?;
        self.node.start_agent_with(Agent::of(release)?)?;
        eventually(&format!("the {release:?} release's programs run"), || {
            Programs::read(&self.node.bpf_dir())?.ensure_all_swapped_since(&before)
        })?;
        self.witness.sees_counters_rise(&self.node)?;
        let dropped = self.witness.dropped_behind_queues(&self.node)? - self.dropped;
        let allowed = if release == Release::Previous { MAX_DROPS_PER_ROLLBACK } else { 0 };
        println!("{dropped} dropped behind queues, on the way to {release:?}");
        ensure!(
            dropped <= allowed,
            "{dropped} packets were charged twice on the way to {release:?}"
        );
        self.dropped += dropped;
        let problems = self.node.status()?.problems;
        ensure!(problems.is_empty(), "the {release:?} release reports {problems:?}");
        Ok(())
    }

    /// Otherwise the next upgrade would skip the steps that made them.
    fn remove_new_files(&self) -> Result<()> {
        for path in state_files(&self.node)?.difference(&self.old_files) {
            fs::remove_file(path)?;
        }
        Ok(())
    }
}

/// Which programs run. Loading the same instructions again gives other numbers.
#[derive(Debug, Clone)]
struct Programs {
    /// The program ID in each of the first [`OLD_HOOKS`] entries.
    hooks: Vec<u32>,
    /// The inode of each tracing link's pin.
    tracers: BTreeMap<&'static str, u64>,
}

impl Programs {
    fn read(dir: &BpfDir) -> Result<Self> {
        let array: Array<_, u32> = Map::Array(MapData::from_pin(dir.map(HOOKS))?).try_into()?;
        let hooks = (0..OLD_HOOKS).map(|index| array.get(&index, 0)).collect::<Result<_, _>>()?;
        let mut tracers = BTreeMap::new();
        for name in OLD_TRACERS {
            if let Ok(pin) = fs::metadata(dir.path().join(name)) {
                tracers.insert(name, pin.ino());
            }
        }
        Ok(Self { hooks, tracers })
    }

    fn hooks_swapped_since(&self, before: &Self) -> usize {
        self.hooks.iter().zip(&before.hooks).filter(|(now, before)| now != before).count()
    }

    fn ensure_all_swapped_since(&self, before: &Self) -> Result<()> {
        let swapped = self.hooks_swapped_since(before);
        ensure!(swapped == before.hooks.len(), "only {swapped} TC programs are swapped");
        for (pin, old) in &before.tracers {
            let is_swapped = self.tracers.get(pin).is_some_and(|now| now != old);
            ensure!(is_swapped, "{pin} is not swapped");
        }
        Ok(())
    }
}

/// The pinned maps, and every file in the run dir.
fn state_files(node: &Node) -> Result<BTreeSet<PathBuf>> {
    fn add(dir: &Path, files: &mut BTreeSet<PathBuf>) -> Result<()> {
        for entry in fs::read_dir(dir)? {
            let path = entry?.path();
            if path.is_dir() {
                add(&path, files)?;
            } else {
                files.insert(path);
            }
        }
        Ok(())
    }
    let mut files = BTreeSet::new();
    add(&node.bpf_dir().maps(), &mut files)?;
    add(node.run_dir().path(), &mut files)?;
    Ok(files)
}
