//! The plugin's file, and the configs that call it.

use std::{
    fs,
    path::{Path, PathBuf},
};

use weir_api::{
    node_config::Mode,
    rate::{Direction, PerDirection},
    record::Record,
    status::LimitSource,
};
use weir_install::{ActiveConfig, PLUGIN, STOCK_SHAPER};
use weir_net::{
    link::{self, Link},
    netlink::Netlink,
    tc::bandwidth_plugin,
};

use super::{
    Evidence, Finding,
    evidence::{PluginEntry, entries_in},
    leftovers,
};

const INSTALL: &str = "Run `weir-agent install`, or restart the agent's pod. If the runtime uses \
                       other folders, name them with --cni-bin-dir and --cni-conf-dir.";
const DECLARE: &str = r#"Add "capabilities": {"bandwidth": true} to that entry."#;

pub fn binary(evidence: &Evidence) -> Vec<Finding> {
    let check = |dir: &PathBuf| {
        let path = dir.join(PLUGIN);
        match weir_install::binary::verify_runs(&path) {
            Ok(()) => Finding::ok(format!("{} runs", path.display())),
            Err(_) if !path.exists() => {
                Finding::failed(format!("{} is missing", path.display()), INSTALL)
            }
            Err(error) => Finding::failed(error, INSTALL),
        }
    };
    Finding::skipped("no bin dir is known").unless(evidence.bin_dirs.iter().map(check).collect())
}

pub fn conflist(evidence: &Evidence) -> Vec<Finding> {
    let mut findings = vec![active_config(evidence)];
    findings.extend(leftovers::stale_copies(evidence));
    findings.extend(leftovers::set_aside_by_cilium(evidence));
    findings
}

fn active_config(evidence: &Evidence) -> Finding {
    let active = match weir_install::inspect(&evidence.conf_dir) {
        Ok(Some(active)) => active,
        _ if !evidence.wants_conflist => return Finding::skipped("installed with --no-conflist"),
        Ok(None) => {
            let detail = format!("{} has no network config", evidence.conf_dir.display());
            let remedy =
                "Install the primary CNI, or name the runtime's folder with --cni-conf-dir.";
            return Finding::failed(detail, remedy);
        }
        Err(error) => {
            return Finding::failed(error, "Repair the file; a runtime that reads it fails too.");
        }
    };
    let shown = active.path.display();
    let chain = chain(evidence, &active);
    let calls: Vec<&Call> = chain.iter().filter(|call| is_weir(evidence, &call.entry)).collect();
    let Some(first) = calls.first() else {
        let detail = format!("{shown} is the active config, and does not call Weir");
        return match (evidence.wants_conflist, active.is_generated) {
            (false, _) => Finding::skipped("installed with --no-conflist"),
            (true, true) => Finding::failed(
                detail,
                "Run `weir-agent install`, and then restart Multus on this node, so that it \
                 embeds the primary network's config anew.",
            ),
            (true, false) => Finding::failed(
                detail,
                &format!("{INSTALL} Cilium removes the entry unless it has cni.exclusive=false."),
            ),
        };
    };
    let file = first.file.display();
    if !calls.iter().any(|call| call.entry.has_bandwidth_capability) {
        return Finding::failed(
            format!(
                "Weir's entry in {file} lacks the bandwidth capability, so the runtime sends it no limits"
            ),
            DECLARE,
        );
    }
    // Where even the primary plugin is in a drop-in, the runtime is known to read them.
    if calls.iter().all(|call| call.is_drop_in) && !chain[0].is_drop_in {
        return Finding::warning(
            format!("only the drop-in {file} calls Weir, and runtimes before libcni 1.3 ignore it"),
            "With such a runtime, remove any drop-in of the stock bandwidth plugin, which Weir has to \
             follow, and run `weir-agent install`.",
        );
    }
    Finding::ok(format!("{shown} calls Weir"))
}

pub fn multus(evidence: &Evidence) -> Vec<Finding> {
    let active = weir_install::inspect(&evidence.conf_dir).ok().flatten();
    let mut findings = Vec::new();
    if let Some(active) = active.filter(ActiveConfig::is_multus) {
        let shown = active.path.display();
        // An entry of Weir's behind Multus hears from the runtime itself.
        let hears = |plugin: &weir_install::Plugin| {
            plugin.bandwidth_capability
                && (plugin.kind.starts_with("multus") || plugin.kind == PLUGIN)
        };
        findings.push(match active.plugins.iter().any(hears) {
            true => Finding::ok(format!("{shown} declares the bandwidth capability")),
            false => Finding::failed(
                format!("Multus's entry in {shown} lacks the bandwidth capability, so no limit reaches its delegates at ADD"),
                DECLARE,
            ),
        });
    }
    let mut deaf: Vec<_> = (evidence.records.iter())
        .filter(|record| misses_annotation(evidence, record))
        .map(|record| record.network.as_str())
        .collect();
    deaf.sort_unstable();
    deaf.dedup();
    findings.extend(deaf.iter().map(|network| {
        Finding::warning(
            format!("pods' limits do not reach the network {network}, whose config lacks the bandwidth capability"),
            r#"If they should, add "capabilities": {"bandwidth": true} to Weir's entry in its NetworkAttachmentDefinition."#,
        )
    }));
    Finding::skipped("the active config is not Multus's").unless(findings)
}

/// Whether this is a secondary interface of an annotated pod, and has no limit.
fn misses_annotation(evidence: &Evidence, record: &Record) -> bool {
    let is_unreached = !record.is_primary()
        && record.parent.is_none()
        && !record.limits.capability
        && record.limits.config == PerDirection::default();
    is_unreached
        && evidence.attachments.iter().filter(|row| row.pod_name() == record.pod_name()).any(
            |row| {
                Direction::BOTH
                    .iter()
                    .any(|it| row.direction(*it).source == Some(LimitSource::Annotation))
            },
        )
}

pub fn shapers(evidence: &Evidence) -> Vec<Finding> {
    let is_left_to_others =
        evidence.mode() == Mode::Observe || !evidence.config.standard_annotations;
    let mut findings = stock_plugins(evidence, is_left_to_others);
    if is_left_to_others {
        return Finding::skipped("Weir leaves the standard annotations to others here")
            .unless(findings);
    }
    let links = Netlink::open().and_then(|host| link::list(&host)).unwrap_or_default();
    let is_calicos = |link: &&Link| link.is_kind("ifb") && link.name.starts_with("bwcali");
    if let count @ 1.. = links.iter().filter(is_calicos).count() {
        findings.push(Finding::failed(
            format!("Calico shapes pods too (bwcali links: {count})"),
            "Set standardAnnotations: false in the node config, and give Weir its limits as \
             weir/ingress-bandwidth and weir/egress-bandwidth.",
        ));
    }
    if let count @ 1.. = links.iter().filter(|it| bandwidth_plugin::is_ifb_in_use(it)).count() {
        findings.push(Finding::warning(
            format!("the stock plugin's ifbs are still there (bwp links: {count})"),
            "Give the agent a --kubeconfig so that it adopts running pods, or restart those pods. \
             `ip link delete` removes an ifb whose pod has gone.",
        ));
    }
    Finding::ok("no other shaper found").unless(findings)
}

fn stock_plugins(evidence: &Evidence, is_left_to_others: bool) -> Vec<Finding> {
    let Ok(Some(active)) = weir_install::inspect(&evidence.conf_dir) else { return Vec::new() };
    let (mut findings, mut is_after_weir) = (Vec::new(), false);
    for Call { file, entry, .. } in chain(evidence, &active) {
        let file = file.display();
        if is_weir(evidence, &entry) {
            is_after_weir = true;
        } else if entry.kind == STOCK_SHAPER && is_after_weir {
            findings.push(Finding::failed(
                format!("{file} calls the stock bandwidth plugin after Weir, so a pod that both limit cannot start"),
                "Remove its entry, or move Weir's behind it. `weir-agent install` moves only the \
                 entries that it wrote.",
            ));
        } else if entry.kind == STOCK_SHAPER && !is_left_to_others {
            findings.push(Finding::failed(
                format!("{file} calls the stock bandwidth plugin too"),
                "Remove its entry, or have `weir-agent install` take it over.",
            ));
        }
    }
    findings
}

/// One plugin that a pod's first interface goes through.
struct Call {
    file: PathBuf,
    is_drop_in: bool,
    entry: PluginEntry,
}

/// The calls for a pod's first interface, in the order in which they are made.
fn chain(evidence: &Evidence, active: &ActiveConfig) -> Vec<Call> {
    let mut chain = Vec::new();
    for call in calls_of(&active.path) {
        let named = call.entry.cluster_network.as_deref().filter(|_| call.entry.is_multus());
        let delegate = named.and_then(|named| multus_primary(evidence, active, Path::new(named)));
        chain.push(call);
        chain.extend(delegate.iter().flat_map(|path| calls_of(path)));
    }
    chain
}

fn calls_of(config: &Path) -> Vec<Call> {
    let mut files = vec![config.to_owned()];
    files.extend(weir_install::drop_ins(config).unwrap_or_default());
    let mut calls = Vec::new();
    for file in files {
        for entry in entries_in(&file) {
            calls.push(Call { file: file.clone(), is_drop_in: file != config, entry });
        }
    }
    calls
}

/// `named` is a path as Multus's container sees it, or else a network's name.
fn multus_primary(evidence: &Evidence, active: &ActiveConfig, named: &Path) -> Option<PathBuf> {
    let mut configs = evidence.configs();
    configs.retain(|it| *it != active.path && !entries_in(it).iter().any(PluginEntry::is_multus));
    configs.iter().find(|path| path.file_name() == named.file_name()).or(configs.first()).cloned()
}

/// Weir may answer to the stock plugin's name.
fn is_weir(evidence: &Evidence, entry: &PluginEntry) -> bool {
    let is_alias = |dir: &PathBuf| {
        let [alias, plugin] =
            [STOCK_SHAPER, PLUGIN].map(|name| fs::canonicalize(dir.join(name)).ok());
        alias.is_some() && alias == plugin
    };
    let kind = &entry.kind;
    kind == PLUGIN || (kind == STOCK_SHAPER && evidence.bin_dirs.iter().any(is_alias))
}
