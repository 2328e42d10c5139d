//! The plugin, the agent and `weirctl` of different releases, as during a rollout.

use std::{fs, process::Command};

use weir_api::bond_status::LinkState;
use weir_tests::{
    harness::is_emulated,
    inventory::Inventory,
    lan::{Lan, Nic},
    prelude::*,
    release::Release::{self, Current, Previous},
};

use crate::{
    shaping::{ensure_held, ensure_not_held},
    witness::node_on_lan,
};

pub fn cases() -> Vec<Case> {
    vec![
        case!(either_plugin_works_with_either_agent).host_only(),
        case!(the_old_weirctl_works_with_the_new_agent).host_only(),
        case!(the_new_weirctl_works_with_the_old_agent).host_only(),
    ]
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Installed {
    plugin: Release,
    agent: Release,
}

const OLD: Installed = Installed { plugin: Previous, agent: Previous };
const OLD_PLUGIN: Installed = Installed { plugin: Previous, agent: Current };
const OLD_AGENT: Installed = Installed { plugin: Current, agent: Previous };
const NEW: Installed = Installed { plugin: Current, agent: Current };

struct Scene {
    node: Node,
    installed: Installed,
    /// Each kind of pod, and a peer that it reaches.
    kinds: [(&'static str, Conflist, Ns); 4],
    old_maps: Vec<String>,
}

fn either_plugin_works_with_either_agent() -> Result<()> {
    let (node, lan) = node_on_lan()?;
    let mut scene = Scene::new(node, &lan)?;
    if is_emulated() {
        scene.add_and_delete(OLD_AGENT, OLD_PLUGIN)?;
        return scene.add_and_delete(OLD_PLUGIN, OLD_AGENT);
    }
    let all = [OLD, OLD_AGENT, OLD_PLUGIN, NEW];
    for at_add in all {
        for at_del in all {
            if [at_add, at_del] != [OLD; 2] && [at_add, at_del] != [NEW; 2] {
                scene.add_and_delete(at_add, at_del)?;
            }
        }
    }
    Ok(())
}

impl Scene {
    fn new(node: Node, lan: &Lan) -> Result<Self> {
        let peer = node.peer()?;
        let kinds = [
            ("chained", Conflist::chained(), peer.clone()),
            ("routed", Conflist::routed(), peer),
            ("bonded", Conflist::bonded(&lan.cables(&node, Nic::Veth)?), lan.peer.clone()),
            ("uplink", Conflist::on_uplink("lan", 0), lan.peer.clone()),
        ];
        node.install_plugin(Previous)?;
        node.start_agent_with(Agent::of(Previous)?)?;
        let mut old_maps = Vec::new();
        for pin in fs::read_dir(node.bpf_dir().maps())? {
            old_maps.push(pin?.file_name().to_string_lossy().into_owned());
        }
        Ok(Self { node, installed: OLD, kinds, old_maps })
    }

    fn install(&mut self, wanted: Installed) -> Result<()> {
        self.node.install_plugin(wanted.plugin)?;
        if wanted.agent != self.installed.agent {
            self.node.stop_agent()?;
            self.node.start_agent_with(Agent::of(wanted.agent)?)?;
        }
        self.installed = wanted;
        Ok(())
    }

    /// Without what the previous release does not know of, and so cannot remove.
    fn inventory(&self, pods: &[Pod]) -> Result<Inventory> {
        let namespaces: Vec<_> = pods.iter().map(|pod| &pod.ns).collect();
        let inventory = Inventory::take(&self.node, &namespaces)?;
        Ok(inventory
            .with_maps(&self.old_maps)
            .without(&self.node.run_dir().path().join("link-records")))
    }

    fn add_and_delete(&mut self, at_add: Installed, at_del: Installed) -> Result<()> {
        let mut run = || {
            self.install(at_add)?;
            let mut pods = Vec::new();
            for (name, ..) in &self.kinds {
                pods.push(Pod::new(name)?.egress("2M").ingress("3M"));
            }
            let before = self.inventory(&pods)?;
            for (pod, (name, list, _)) in pods.iter_mut().zip(&self.kinds) {
                self.node.add(list, pod).with_context(|| format!("ADD of {name}"))?;
            }
            self.ensure_served(&pods).context("after ADD")?;

            self.install(at_del)?;
            self.ensure_served(&pods).context("before DEL")?;
            for (pod, (name, list, _)) in pods.iter_mut().zip(&self.kinds) {
                self.node.del(list, pod).with_context(|| format!("DEL of {name}"))?;
            }
            eventually("nothing is left", || self.inventory(&pods)?.same_as(&before))?;
            pods.iter().try_for_each(|pod| pod.remove())
        };
        run().with_context(|| format!("added with {at_add:?}, deleted with {at_del:?}"))
    }

    fn ensure_served(&self, pods: &[Pod]) -> Result<()> {
        for (pod, (name, list, peer)) in pods.iter().zip(&self.kinds) {
            let status = self.node.attachment(pod)?;
            for (direction, limit) in [(&status.egress, "2M"), (&status.ingress, "3M")] {
                let is_set = direction.limit_bits_per_second == Some(limit.parse()?);
                ensure!(is_set && direction.enforced, "{status:?}");
            }
            self.node.check(list, pod).with_context(|| format!("CHECK of {name}"))?;
            pod.to(peer).reach()?;
        }
        let problems = self.node.status()?.problems;
        ensure!(problems.is_empty(), "{problems:?}");
        Ok(())
    }
}

fn the_old_weirctl_works_with_the_new_agent() -> Result<()> {
    every_command_works(Previous, Current)
}

fn the_new_weirctl_works_with_the_old_agent() -> Result<()> {
    every_command_works(Current, Previous)
}

fn every_command_works(weirctl: Release, agent: Release) -> Result<()> {
    let program = weirctl.binary("weirctl")?;
    let run = |args: &str| Command::new(&program).args(args.split(' ')).text();
    let json =
        |args: &str| anyhow::Ok(serde_json::from_str::<Value>(&run(&format!("{args} -o json"))?)?);
    let (node, lan) = node_on_lan()?;
    node.install_plugin(agent)?;
    node.start_agent_with(Agent::of(agent)?)?;
    let mut pod = Pod::new("web")?.ingress("3M");
    node.add(&Conflist::on_uplink("lan", 0), &mut pod)?;

    ensure!(json("status")?["limited"] == 1 && run("status")?.contains("1, 1 with a limit"));
    ensure!(json("list")?["attachments"][0]["ingress"]["limitBitsPerSecond"] == 3_000_000);
    for args in ["list", "top -c 1 -i 0.1", "bonds"] {
        let text = run(args)?;
        ensure!(text.contains("default/web"), "{args}: {text}");
    }
    // Weir is not installed on this node, which fails other checks.
    let doctor = Command::new(&program).args(["doctor", "-o", "json"]).output()?;
    let report: Value = serde_json::from_slice(&doctor.stdout)?;
    let findings = report["findings"].as_array().context("no findings")?;
    for check in ["agent", "limits"] {
        let finding = findings.iter().find(|finding| finding["check"] == check);
        ensure!(finding.is_some_and(|it| it["state"] != "failed"), "{check}: {report:#}");
    }

    let bond = eventually("both links are up", || {
        let bond = node.bond(&pod)?;
        ensure!(bond.links.iter().all(|link| link.state == LinkState::Up), "{bond:?}");
        Ok(bond)
    })?;
    run("failover --uplink lan")?;
    ensure!(node.bond(&pod)?.active != bond.active, "the uplink has not moved");

    run("set default/web --egress 2M")?;
    ensure_held(pod.to(&lan.peer), 2e6)?;
    run("unset default/web")?;
    ensure!(node.attachment(&pod)?.egress.limit_bits_per_second.is_none());

    ensure!(json("bypass on")? == json!({"bypass": true, "via": "agent"}));
    ensure_not_held(lan.peer.to(&pod), 3e6)?;
    node.kill_agent();
    ensure!(json("bypass off")? == json!({"bypass": false, "via": "map"}));
    ensure_held(lan.peer.to(&pod), 3e6)
}
