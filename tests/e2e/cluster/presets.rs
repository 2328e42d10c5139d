//! Values that the cluster cannot run, rendered.

use std::process::Command;

use weir_tests::prelude::*;

use crate::packages::packaged;

const PRESETS: [(&str, &str, &str); 9] = [
    ("k3s", "/var/lib/rancher/k3s/data/cni", "=/var/lib/rancher/k3s/agent/etc/cni/net.d"),
    ("RKE2", "/opt/cni/bin", "=/etc/cni/net.d"),
    ("gke", "/home/kubernetes/bin", "=/etc/cni/net.d"),
    ("eks", "/opt/cni/bin", "=/etc/cni/net.d"),
    ("bottlerocket", "/opt/cni/bin", "=/etc/cni/net.d"),
    ("openshift", "/var/lib/cni/bin", "--no-conflist"),
    (
        "microk8s",
        "/var/snap/microk8s/current/opt/cni/bin",
        "=/var/snap/microk8s/current/args/cni-network",
    ),
    ("talos", "/opt/cni/bin", "=/etc/cni/net.d"),
    ("starlingx", "/var/opt/cni/bin", "=/etc/cni/net.d"),
];

fn template(values: &str) -> Result<String> {
    Command::new("helm").args(["template", "weir", "--set", values]).arg(packaged(".tgz")?).text()
}

pub fn render() -> Result<()> {
    for (preset, bin_dir, conflist) in PRESETS {
        let text = template(&format!("preset={preset}"))?;
        // The agent's pod and both hooks.
        for wanted in [&format!("--cni-bin-dir={bin_dir}"), &format!("path: \"{bin_dir}"), conflist]
        {
            ensure!(text.matches(wanted).count() == 3, "{preset} lacks {wanted}:\n{text}");
        }
    }
    let text = template("preset=openshift,cni.conflist=true,cni.binDirs={/a,/b}")?;
    for wanted in ["--cni-bin-dir=/a", "--cni-bin-dir=/b", "--cni-conf-dir=/etc/cni/net.d"] {
        ensure!(text.contains(wanted), "the values do not override the preset: {wanted}");
    }
    let text = template("metrics.podMonitor.enabled=true,metrics.alerts.enabled=true")?;
    ensure!(text.contains("honorLabels: true") && text.contains("alert: Weir"), "{text}");
    ensure!(!text.contains("prometheus.io/scrape"), "the agent would be scraped twice");

    for (values, message) in [
        ("preset=k4s", "use one of"),
        ("cni.bindirs={/a}", "bindirs"),
        ("metrics.alerts.enabeld=true", "enabeld"),
    ] {
        let error = template(values).err().context(values)?.to_string();
        ensure!(error.matches(message).count() > usize::from(values.contains(message)), "{error}");
    }
    Ok(())
}
