//! The previous release turned a primary's lone `.conf` into a conflist, and deleted it.

use std::{
    fs,
    process::{Command, Stdio},
};

use nix::unistd::Pid;
use weir_tests::{kill::Trap, prelude::*, release::Release};

use crate::install::{
    BIN_DIR, CONF_DIR, CONFLIST, LONE, WRAPPER, agent, configs, install, plugin_types, write_lone,
};

pub fn cases() -> Vec<Case> {
    vec![case!(it_comes_back_through_any_kill).host_only()]
}

fn it_comes_back_through_any_kill() -> Result<()> {
    let folders = format!("--cni-bin-dir {BIN_DIR} --cni-conf-dir {CONF_DIR}");
    let original = write_lone("ptp")?;
    let mut old = Command::new(Release::Previous.binary("weir-agent")?);
    old.arg("install").args(folders.split(' ')).text()?;
    ensure!(configs(CONF_DIR)? == [CONFLIST]);
    let renamed = fs::read(CONFLIST)?;

    install()?;
    ensure!(configs(CONF_DIR)? == [WRAPPER, LONE] && fs::read_to_string(LONE)? == original);
    // As after a rollback.
    Command::new(old.get_program()).args(["uninstall", "--keep-binary"]).text()?;
    ensure!(configs(CONF_DIR)? == [LONE] && fs::read_to_string(LONE)? == original);

    // Uninstalling takes each step of the way back, and need not verify the programs first.
    let uninstall = format!("uninstall --keep-binary {folders}");
    for step in 0.. {
        fs::remove_file(LONE)?;
        fs::write(CONFLIST, &renamed)?;
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("read _; exec \"$0\" {uninstall}")]).arg(binary("weir-agent"));
        let mut child = shell.stdin(Stdio::piped()).stdout(Stdio::null()).spawn()?;
        let trap = Trap::set(Pid::from_raw(child.id().cast_signed()), step)?;
        drop(child.stdin.take());
        let killed = trap.wait()?;
        child.wait()?;

        let active = configs(CONF_DIR)?.into_iter().next().context("no config is left")?;
        ensure!(active == LONE || plugin_types(&active)? == ["ptp", "weir"], "at step {step}");
        agent(&uninstall)?;
        let left = fs::read_dir(CONF_DIR)?.count();
        ensure!(left == 1 && fs::read_to_string(LONE)? == original, "at step {step}");
        if !killed {
            ensure!(step > 3, "it took only {step} steps");
            break;
        }
    }
    Ok(())
}
