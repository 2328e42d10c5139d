//! The plugin's file, and the configs that call it.

use std::{fs, path::PathBuf};
use weir_net::link;

use weir_api::{
    node_config::Mode,
    rate::{Direction, PerDirection},
    record::Record,
    status::LimitSource,
};
use weir_install::{ActiveConfig, PLUGIN, STOCK_SHAPER};
use weir_net::netlink::Netlink;

use super::{
    Evidence, Finding,
    evidence::{PluginEntry, entries_in},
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

pub fn conflist(evidence: &Evidence) -> Finding {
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
            return Finding::failed(error, "Repair the file; the runtime cannot use it either.");
        }
    };
    let shown = active.path.display();
    match chain(evidence, &active).iter().find(|entry| is_weir(evidence, entry)) {
        Some(entry) if entry.has_bandwidth_capability => Finding::ok(format!("{shown} calls Weir")),
        Some(_) => Finding::failed(
            format!(
                "Weir's entry in {shown} lacks the bandwidth capability, so the runtime sends it no limits"
            ),
            DECLARE,
        ),
        None if !evidence.wants_conflist => Finding::skipped("installed with --no-conflist"),
        None => Finding::failed(
            format!("{shown} is the active config, and does not call Weir"),
            &format!("{INSTALL} Cilium removes the entry unless it has cni.exclusive=false."),
        ),
    }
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
    if evidence.mode() == Mode::Observe || !evidence.config.standard_annotations {
        return vec![Finding::skipped("Weir leaves the standard annotations to others here")];
    }
    let mut findings = Vec::new();
    if let Ok(Some(active)) = weir_install::inspect(&evidence.conf_dir)
        && (chain(evidence, &active).iter())
            .any(|entry| entry.kind == STOCK_SHAPER && !is_weir(evidence, entry))
    {
        findings.push(Finding::failed(
            format!("{} calls the stock bandwidth plugin too", active.path.display()),
            "Remove its entry, or have `weir-agent install` take it over.",
        ));
    }
    let links = Netlink::open().and_then(|host| link::list(&host)).unwrap_or_default();
    let ifbs =
        |prefix| links.iter().filter(|it| it.is_kind("ifb") && it.name.starts_with(prefix)).count();
    if let count @ 1.. = ifbs("bwcali") {
        findings.push(Finding::failed(
            format!("Calico shapes pods too (bwcali links: {count})"),
            "Set standardAnnotations: false in the node config, and give Weir its limits as \
             weir/ingress-bandwidth and weir/egress-bandwidth.",
        ));
    }
    if let count @ 1.. = ifbs("bwp") {
        findings.push(Finding::warning(
            format!("the stock plugin's ifbs are still there (bwp links: {count})"),
            "Give the agent a --kubeconfig so that it adopts running pods, or restart those pods. \
             `ip link delete` removes an ifb whose pod has gone.",
        ));
    }
    Finding::ok("no other shaper found").unless(findings)
}

/// The entries that a pod's first interface goes through.
fn chain(evidence: &Evidence, active: &ActiveConfig) -> Vec<PluginEntry> {
    let mut entries = entries_in(&active.path);
    let named = entries.iter().find_map(|entry| entry.cluster_network.as_deref());
    if let Some(named) = named.filter(|_| active.is_multus()).map(PathBuf::from) {
        // The path is as Multus's container sees it, or else a network's name.
        let configs = evidence.configs();
        let by_file = configs.iter().find(|path| path.file_name() == named.file_name());
        entries.extend(by_file.or(configs.get(1)).into_iter().flat_map(|path| entries_in(path)));
    }
    entries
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
