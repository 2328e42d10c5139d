//! The plugin or the agent is killed at each step of ADD and of DEL. After the
//! runtime's DEL, the node is as it was.
//!
//! Restarting the agent is slow, and so is emulation, so those take a sample of
//! the steps, which starts at another for each kind. `WEIR_TEST_EVERY_STEP=1`
//! takes them all.

use std::{
    io::Write,
    process::{Child, Stdio},
};

use nix::unistd::Pid;
use weir_api::protocol::Request;
use weir_tests::{harness::is_emulated, inventory::Inventory, kill::Trap, prelude::*};

use super::support::{NODE_CONFIG, bond, config_of, switch, uplink};

pub fn cases() -> Vec<Case> {
    vec![
        case!(chained).host_and_oldest(),
        case!(routed).host_and_oldest(),
        case!(bonded).host_and_oldest(),
        case!(bonded_by_the_kernel).host_and_oldest().needs(Need::Bonding),
        case!(on_an_uplink).host_and_oldest(),
        case!(with_extra_interfaces).host_only(),
    ]
}

fn chained() -> Result<()> {
    let mut scene = Scene::new(Conflist::chained())?;
    scene.node.add(&Conflist::new([conflist::ptp(conflist::ipam())]), &mut scene.pod)?;
    scene.crash_everywhere(2)
}

fn routed() -> Result<()> {
    Scene::new(Conflist::routed().dual_stack())?.crash_everywhere(5)
}

fn bonded() -> Result<()> {
    Scene::new(bond().with(json!({"egressRate": "1M"})))?.crash_everywhere(6)
}

fn bonded_by_the_kernel() -> Result<()> {
    Scene::new(bond().with(json!({"mode": "balance-xor"})))?.crash_everywhere(3)
}

fn on_an_uplink() -> Result<()> {
    Scene::new(uplink().with(json!({"vlan": 1018})))?.crash_everywhere(4)
}

fn with_extra_interfaces() -> Result<()> {
    let mut scene = Scene::new(Conflist::routed())?;
    let extra = json!([{"network": "storage", "policyRoutes": {"0.0.0.0/0": "198.18.8.1"}}]);
    scene.pod.annotations = [("weir/interfaces".to_owned(), extra.to_string())].into();
    scene.crash_everywhere(7)
}

#[derive(Debug, Clone, Copy)]
enum Victim {
    Plugin,
    Agent,
}

struct Scene {
    node: Node,
    pod: Pod,
    list: Conflist,
    _switch: Ns,
}

impl Scene {
    fn new(list: Conflist) -> Result<Self> {
        let node = Node::new()?;
        node.install_weir_as("bond")?;
        let _switch = switch(&node)?;
        if list.plugins[0]["type"] != "bond" {
            node.write_config(NODE_CONFIG)?;
        }
        node.start_agent()?;
        Ok(Self { node, pod: Pod::new("web")?.egress("10M").ingress("10M"), list, _switch })
    }

    fn call(&self, verb: &str) -> PluginCall {
        self.node.call(verb, &config_of(&self.list, &self.pod), &self.pod)
    }

    fn inventory(&self) -> Result<Inventory> {
        Inventory::take(&self.node, &[&self.pod])
    }

    fn crash_everywhere(&self, offset: usize) -> Result<()> {
        let before = self.inventory()?;
        let run = |verb, victim, steps: &mut dyn Iterator<Item = usize>| {
            self.at_each_step(verb, victim, steps, &before)
        };
        let every_step = std::env::var_os("WEIR_TEST_EVERY_STEP").is_some();
        if is_emulated() && !every_step {
            run("ADD", Victim::Plugin, &mut [offset, offset + 13].into_iter())?;
            run("DEL", Victim::Plugin, &mut [offset].into_iter())?;
            return run("ADD", Victim::Agent, &mut [offset + 5].into_iter());
        }
        let stride = if every_step { 1 } else { 11 };
        ["ADD", "DEL"].into_iter().try_for_each(|verb| {
            run(verb, Victim::Plugin, &mut (0..))?;
            run(verb, Victim::Agent, &mut (offset % stride..).step_by(stride))
        })
    }

    /// Ends early at the first step that the call does not get to.
    fn at_each_step(
        &self,
        verb: &str,
        victim: Victim,
        steps: impl Iterator<Item = usize>,
        before: &Inventory,
    ) -> Result<()> {
        for (round, step) in steps.enumerate() {
            let what =
                format!("all is undone, with the {victim:?} killed at step {step} of {verb}");
            if verb == "DEL" {
                self.call("ADD").run().context(what.clone())?;
            }
            let killed = match victim {
                Victim::Plugin => self.kill_plugin(verb, step),
                Victim::Agent => self.kill_agent(verb, step),
            };
            let killed = killed.context(what.clone())?;
            self.call("DEL").run().context(what.clone())?;
            if self.node.agent_pid().is_err() {
                self.node.start_agent()?;
            }
            eventually(&what, || self.inventory()?.same_as(before))?;
            if !killed {
                println!("{verb}: the {victim:?} takes under {step} steps");
                ensure!(round > 0, "the {victim:?} was never killed in {verb}");
                break;
            }
        }
        Ok(())
    }

    /// The plugin does nothing until it has read its config.
    fn start(&self, verb: &str, trap: impl FnOnce(Pid) -> Result<Trap>) -> Result<(Child, Trap)> {
        let call = self.call(verb);
        let mut plugin = call.command().stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let trap = trap(Pid::from_raw(plugin.id().cast_signed()))?;
        plugin.stdin.take().context("no standard input")?.write_all(&call.stdin)?;
        Ok((plugin, trap))
    }

    fn kill_plugin(&self, verb: &str, step: usize) -> Result<bool> {
        let (mut plugin, trap) = self.start(verb, |plugin| Trap::set(plugin, step))?;
        let killed = trap.wait()?;
        ensure!(plugin.wait()?.success() != killed);
        Ok(killed)
    }

    /// The runtime's DEL finds the agent back after even steps, and still away
    /// after odd ones.
    fn kill_agent(&self, verb: &str, step: usize) -> Result<bool> {
        let (mut plugin, trap) = self.start(verb, |_| Trap::set(self.node.agent_pid()?, step))?;
        eventually("the agent dies or the call ends", || {
            (trap.has_ended() || plugin.try_wait()?.is_some()).then_some(()).context("neither")
        })?;
        trap.disarm();
        // Wakes an agent that is alive.
        self.node.ask::<Value>(Request::Status).ok();
        let killed = trap.wait()?;
        if killed {
            self.node.kill_agent();
            if step.is_multiple_of(2) { self.node.start_agent()? } else { plugin.kill()? }
        }
        plugin.wait()?;
        Ok(killed)
    }
}
