//! Weir as users get it, with the checkout hidden.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
    process::Command,
};

use weir_tests::{
    cluster::overlay,
    prelude::*,
    process::which,
    sandbox::{mount_new, scratch},
};

use crate::install::plugin_types;

const UNIT: &str = "/usr/lib/systemd/system/weir-agent.service";
const ENABLED: &str = "etc/systemd/system/multi-user.target.wants/weir-agent.service";

pub fn cases() -> Vec<Case> {
    vec![
        case!(the_deb_limits_a_pod_and_leaves_nothing).cluster(),
        case!(the_deb_enables_its_service_unless_upgraded).cluster(),
        case!(the_deb_enables_its_service_in_an_image).cluster(),
        case!(cargo_install_limits_a_pod).cluster(),
        case!(the_tarballs_plugin_needs_no_libc).cluster(),
    ]
}

fn target_dir() -> PathBuf {
    binary("").parent().map(Path::to_owned).unwrap_or_default()
}

/// The file from `cargo xtask package` that has `part` in its name.
pub fn packaged(part: &str) -> Result<PathBuf> {
    let files = fs::read_dir(target_dir().join("dist")).context("run `cargo xtask package`")?;
    let named = |file: &fs::DirEntry| file.file_name().to_string_lossy().contains(part);
    Ok(files.flatten().find(named).with_context(|| format!("no package with {part}"))?.path())
}

fn sh(script: &str) -> Result<String> {
    Command::new("sh").args(["-ec", script]).current_dir("/").text()
}

/// A node whose runtime calls `plugin`, and which cannot see the checkout.
fn node_with(plugin: &Path) -> Result<Node> {
    let node = Node::new()?;
    fs::remove_file(node.plugin_dir().join("weir"))?;
    symlink(plugin, node.plugin_dir().join("weir"))?;
    let checkout = Path::new(env!("CARGO_MANIFEST_DIR")).parent().context("no checkout")?;
    for dir in [&target_dir(), checkout].into_iter().filter(|dir| dir.exists()) {
        mount_new("tmpfs", dir)?;
    }
    std::env::set_current_dir("/")?;
    Ok(node)
}

fn limit_a_pod(node: &Node, agent: Command) -> Result<()> {
    node.start_agent_with(Agent(agent))?;
    let mut pod = Pod::new("web")?.egress("10M");
    node.add(&Conflist::chained(), &mut pod)?;
    let rate = Tcp::lasting(secs(2)).run(pod.to(&node.peer()?))?.received.mean();
    ensure!(rate > 0.0 && rate < 11.5e6, "{rate:.0} bit/s under a limit of 10M");
    Ok(())
}

/// Readies the sandbox for dpkg, and returns a copy of the package.
pub fn deb_to_install() -> Result<PathBuf> {
    let deb = scratch("weir.deb");
    fs::copy(packaged(".deb")?, &deb)?;
    ["/usr", "/etc", "/opt"].into_iter().try_for_each(overlay)?;
    // The sandbox's /var/lib is empty, so dpkg starts a database of its own.
    sh("mkdir -p /etc/cni /var/lib/dpkg/info /var/lib/dpkg/updates; touch /var/lib/dpkg/status")?;
    mount_new("tmpfs", "/etc/cni")?;
    Ok(deb)
}

fn the_deb_limits_a_pod_and_leaves_nothing() -> Result<()> {
    let deb = deb_to_install()?;
    let node = node_with(Path::new("/opt/cni/bin/weir"))?;
    let dpkg = |args: &str| sh(&format!("dpkg --log=/dev/null {args}"));
    dpkg(&format!("--install {}", deb.display()))?;
    let files = dpkg("--listfiles weir")?;
    if which("systemd-analyze").is_some() {
        sh(&format!("systemd-analyze verify --man=no {UNIT}"))?;
    }

    let conflist = "/etc/cni/net.d/10-test.conflist";
    let primary = Conflist::new([conflist::ptp(conflist::ipam())]).to_json().to_string();
    fs::create_dir("/etc/cni/net.d")?;
    fs::write(conflist, &primary)?;
    sh("/usr/bin/weir-agent install")?;
    ensure!(plugin_types(conflist)? == ["ptp", "weir"]);
    ensure!(Path::new("/opt/cni/bin/weir").is_symlink(), "the package's link was replaced");
    limit_a_pod(&node, as_systemd_would()?)?;
    ensure!(sh("/usr/bin/weirctl list")?.contains("10M"));

    dpkg("--purge weir")?;
    ensure!(fs::read_to_string(conflist)? == primary, "the conflist still names the plugin");
    let ours = files
        .lines()
        .chain(["/sys/fs/bpf/weir", "/var/lib/weir.removed"])
        .filter(|path| path.contains("weir"));
    let left: Vec<_> = ours.filter(|path| fs::symlink_metadata(path).is_ok()).collect();
    ensure!(left.is_empty(), "left behind: {left:?}");
    Ok(())
}

/// No systemd runs in the sandbox, so the commands that need one only note their arguments.
fn the_deb_enables_its_service_unless_upgraded() -> Result<()> {
    let install = format!("--install {}", deb_to_install()?.display());
    let (tools, calls) = (scratch("tools"), scratch("calls"));
    fs::create_dir_all("/run/systemd/system")?;
    fs::create_dir(&tools)?;
    for tool in ["systemctl", "deb-systemd-invoke"].map(|name| tools.join(name)) {
        let offline = r#"case $1 in --root=*) exec /bin/systemctl "$@" ;; esac"#;
        fs::write(&tool, format!("#!/bin/sh\n{offline}\necho \"$1\" >> {}\n", calls.display()))?;
        fs::set_permissions(tool, fs::Permissions::from_mode(0o755))?;
    }
    let link = Path::new("/").join(ENABLED);
    let step = |step: &str, args: &str, expected: &[&str], is_enabled: bool| {
        fs::write(&calls, "")?;
        sh(&format!("PATH={}:$PATH dpkg --log=/dev/null {args}", tools.display()))?;
        let text = fs::read_to_string(&calls)?;
        let verbs: Vec<_> = text.lines().filter(|verb| *verb != "daemon-reload").collect();
        ensure!(verbs == expected, "{step} ran {verbs:?}");
        ensure!(link.is_symlink() == is_enabled, "after {step}, enabled is not {is_enabled}");
        Ok(())
    };
    // The agent never runs, so there is no state dir to tell these apart by.
    step("the first install", &install, &["start"], true)?;
    step("an upgrade", &install, &["try-restart"], true)?;
    step("a removal", "--remove weir", &["disable"], false)?;
    step("an install after a removal", &install, &["start"], true)?;
    fs::remove_file(&link)?;
    step("an upgrade of a disabled service", &install, &["try-restart"], false)
}

/// In a chroot there is no systemd. With `DPKG_ROOT` there may be, and it is another machine's.
fn the_deb_enables_its_service_in_an_image() -> Result<()> {
    let install = format!("--install {}", deb_to_install()?.display());
    let image = scratch("image");
    sh(&format!("mkdir {0}; cp -a --parents /var/lib/dpkg {0}", image.display()))?;
    let in_image = format!("--root={} --force-script-chrootless", image.display());
    for (root, options) in [(Path::new("/"), ""), (&image, &in_image)] {
        for (args, is_enabled) in
            [(&*install, true), ("--remove weir", false), (&install, true), ("--purge weir", false)]
        {
            sh(&format!("dpkg --log=/dev/null {options} {args}"))?;
            ensure!(root.join(ENABLED).is_symlink() == is_enabled, "after dpkg {options} {args}");
            ensure!(options.is_empty() || !Path::new("/var/lib/weir.removed").exists());
        }
        let left = sh(&format!("cd {}; find var/lib etc/systemd -name 'weir*'", root.display()))?;
        ensure!(left.is_empty(), "left behind: {left}");
    }
    Ok(())
}

/// The unit's command, environment and capabilities.
fn as_systemd_would() -> Result<Command> {
    let unit = fs::read_to_string(UNIT)?;
    let setting = |key: &str| {
        let value = unit.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix('='));
        value.with_context(|| format!("the unit has no {key}"))
    };
    let capabilities = setting("CapabilityBoundingSet")?.to_lowercase();
    let capabilities = capabilities.replace("cap_", ",+").replace(' ', "");
    let mut command = Command::new("setpriv");
    command.args(["--no-new-privs", &format!("--bounding-set=-all{capabilities}")]);
    command.args(["env", "-i", setting("Environment")?]).args(setting("ExecStart")?.split(' '));
    Ok(command)
}

fn cargo_install_limits_a_pod() -> Result<()> {
    let bin = scratch("bin");
    Command::new("cp").arg("-R").arg(target_dir().join("cargo-install/bin")).arg(&bin).text()?;
    let plugins = scratch("cni");
    let node = node_with(&plugins.join("weir"))?;
    let agent = || {
        let mut command = Command::new(bin.join("weir-agent"));
        command.env_clear();
        command
    };
    agent().args(["install", "--no-conflist", "--cni-bin-dir"]).arg(&plugins).text()?;
    let mut run = agent();
    run.arg("run");
    limit_a_pod(&node, run)
}

fn the_tarballs_plugin_needs_no_libc() -> Result<()> {
    let root = scratch("root");
    fs::create_dir(&root)?;
    let mut unpack = Command::new("tar");
    unpack.args(["--strip-components=1", "-xzf"]).arg(packaged(".tar.gz")?);
    unpack.current_dir(&root).text()?;
    let reply =
        Command::new("chroot").arg(&root).arg("/weir").env("CNI_COMMAND", "VERSION").text()?;
    ensure!(reply.contains("supportedVersions"), "{reply}");
    Ok(())
}
