//! `weirctl` through `kubectl`, as the troubleshooting guide uses it.

use weir_tests::{cluster::NODE, prelude::*};

use super::release::Release;

pub fn doctor_works_in_the_agents_pod(release: &Release) -> Result<()> {
    // The node config's network uses host-local, which doctor objects to.
    let doctor = "exec -n kube-system daemonset/weir -- weirctl doctor";
    let refusal = release.kubectl(doctor).err().context("doctor saw no host-local")?.to_string();
    ensure!(refusal.contains("FAILED   ipam"), "{refusal}");
    let report = eventually("doctor passes", || release.kubectl(&format!("{doctor} --skip ipam")))?;
    let agent = match Need::Fentry.probe() {
        Ok(()) => "ok       agent",
        Err(_) => "WARNING  agent       bonds on this node fail over only while the agent runs",
    };
    ensure!(report.contains(agent), "{report}");
    for check in
        ["kubernetes", "kernel", "bpffs", "binary", "conflist", "shapers", "limits", "sharing"]
    {
        ensure!(report.contains(&format!("ok       {check}")), "{report}");
    }
    Ok(())
}

/// The agent must be crashing.
pub fn bypass_works_from_a_pod_of_its_own(release: &Release) -> Result<()> {
    let agents = release.get("daemonset -n kube-system weir")?;
    let image = agents["spec"]["template"]["spec"]["containers"][0]["image"].as_str();
    let image = image.context("the DaemonSet has no image")?;
    let overrides = json!({"spec": {
        "nodeName": NODE, "hostNetwork": true, "tolerations": [{"operator": "Exists"}],
        "containers": [{
            "name": "weirctl", "image": image, "command": ["weirctl", "bypass", "on"],
            "securityContext": {"privileged": true},
            "volumeMounts": [{"name": "bpf", "mountPath": "/sys/fs/bpf"}],
        }],
        "volumes": [{"name": "bpf", "hostPath": {"path": "/sys/fs/bpf"}}],
    }});
    let run = "-n kube-system run weir-bypass --rm -i --restart=Never";
    let said = release.kubectl(&format!("{run} --image {image} --overrides {overrides}"))?;
    let found = std::process::Command::new(binary("weirctl")).arg("doctor").output()?.stdout;
    ensure!(String::from_utf8(found)?.contains("bypass is on"), "{said}");
    std::process::Command::new(binary("weirctl")).args(["bypass", "off"]).text().map(drop)
}
