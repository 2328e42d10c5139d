//! Files in the conf dir that hide a config, or that were one.

use std::path::Path;

use weir_install::cilium::{self, SetAside};

use super::{Evidence, Finding, evidence::entries_in};

/// Cilium sets its own older file aside whatever its settings are.
const OLD_CILIUM_CONFIG: &str = "05-cilium.conf";

pub fn stale_copies(evidence: &Evidence) -> Vec<Finding> {
    let finding = |path: &Path| {
        Finding::failed(
            format!("{} is Weir's copy of a config that has since changed or gone", path.display()),
            "Start the agent, or run `weir-agent install`. If Weir has been uninstalled, or is \
             installed with --no-conflist, delete the file.",
        )
    };
    let stale = weir_install::stale_wrappers(&evidence.conf_dir).unwrap_or_default();
    stale.iter().map(|path| finding(path)).collect()
}

pub fn set_aside_by_cilium(evidence: &Evidence) -> Vec<Finding> {
    let mut findings = Vec::new();
    for SetAside { path, former } in cilium::set_aside(&evidence.conf_dir).unwrap_or_default() {
        if former.exists() || former.ends_with(OLD_CILIUM_CONFIG) {
            continue;
        }
        let effect = match entries_in(&path).iter().any(|entry| entry.is_multus()) {
            true => "Multus is not called, and pods get no secondary network or bond from it",
            false => "the runtime does not read it",
        };
        findings.push(Finding::warning(
            format!("Cilium has set {} aside, so {effect}", path.display()),
            "If it is needed, set cni.exclusive=false in Cilium's values, and restart the program \
             that writes it. If not, and Cilium does not chain from it, delete it.",
        ));
    }
    findings
}
