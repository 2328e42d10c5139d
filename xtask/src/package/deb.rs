//! The Debian package, for nodes that run the agent under systemd.

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;

use super::{
    VERSION,
    binaries::Binaries,
    tree::{Tree, epoch},
};
use crate::shell::{Run, root};

/// From `deploy/`, to the node.
const FILES: [(&str, &str); 7] = [
    ("systemd/weir-agent.service", "usr/lib/systemd/system/weir-agent.service"),
    ("systemd/weir.default", "etc/default/weir"),
    ("systemd/config.yaml", "etc/weir/config.yaml"),
    ("deb/conffiles", "DEBIAN/conffiles"),
    ("deb/postinst", "DEBIAN/postinst"),
    ("deb/prerm", "DEBIAN/prerm"),
    ("deb/postrm", "DEBIAN/postrm"),
];

/// The package owns the links as well as their targets, so none can dangle.
const LINKS: [(&str, &str); 4] = [
    ("opt/cni/bin/weir", "/usr/libexec/cni/weir"),
    // Where Debian's own containerd looks.
    ("usr/lib/cni/weir", "../../libexec/cni/weir"),
    ("usr/bin/weir-agent", "../libexec/cni/weir-agent"),
    ("usr/bin/weirctl", "../libexec/cni/weirctl"),
];

pub fn write(binaries: &Binaries, maintainer: &str, out: &Path) -> Result<PathBuf> {
    let tree = Tree::new()?;
    binaries.copy_into(&tree, "usr/libexec/cni")?;
    for (source, name) in FILES {
        tree.copy(&root().join("deploy").join(source), name)?;
    }
    for (name, target) in LINKS {
        tree.link(name, target)?;
    }
    tree.copy(&root().join("docs"), "usr/share/doc/weir")?;
    tree.copy_licences("usr/share/doc/weir")?;

    // In Debian's order a tilde sorts first, as a pre-release should.
    let (version, arch) = (VERSION.replacen('-', "~", 1), binaries.arch);
    let control = [
        "Package: weir",
        &format!("Version: {version}"),
        &format!("Architecture: {arch}"),
        &format!("Maintainer: {maintainer}"),
        "Section: net",
        "Priority: optional",
        "Suggests: containernetworking-plugins",
        "Description: pod bandwidth limits and link failover in eBPF",
        " A CNI plugin, its node agent and the weirctl command, linked statically.\n",
    ];
    tree.write("DEBIAN/control", control.join("\n"))?;

    let path = out.join(format!("weir_{version}_{arch}.deb"));
    Command::new("dpkg-deb")
        .args(["--root-owner-group", "-Zgzip", &format!("-z{}", binaries.gzip)])
        .arg("--build")
        .args([tree.normalise()?, &path])
        .env("SOURCE_DATE_EPOCH", epoch().to_string())
        .text()?;
    Ok(path)
}
