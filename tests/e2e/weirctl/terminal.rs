//! `weirctl` on a terminal of 80 columns.

use std::{
    fs::File,
    io::{BufRead, BufReader, Read, Write},
    os::unix::process::ExitStatusExt,
    process::Child,
};

use nix::{
    pty::{Winsize, openpty},
    sys::termios::{LocalFlags, tcgetattr},
};
use weir_tests::prelude::*;

use super::command;

/// `weirctl` in the foreground of a terminal of its own, and the other end of that.
fn start(args: &str) -> Result<(Child, File)> {
    let pty = openpty(&Winsize { ws_row: 24, ws_col: 80, ws_xpixel: 0, ws_ypixel: 0 }, None)?;
    // Tests that a script runs in the background inherit an ignored SIGINT.
    let mut setsid = command("env", "--default-signal=INT setsid --ctty");
    setsid.arg(binary("weirctl")).args(args.split(' '));
    let child = setsid.stdin(pty.slave.try_clone()?).stdout(pty.slave).spawn()?;
    Ok((child, pty.master.into()))
}

fn screen(args: &str) -> Result<String> {
    let (mut child, mut terminal) = start(args)?;
    let mut bytes = Vec::new();
    // A terminal that nobody has open ends with EIO.
    terminal.read_to_end(&mut bytes).ok();
    ensure!(child.wait()?.success(), "{args} failed");
    Ok(String::from_utf8(bytes)?)
}

pub fn tables_fit_and_keys_end_top() -> Result<()> {
    let node = Node::new()?;
    node.peer()?;
    node.write_config(
        "link: {device: peer0, egress: 100M}\nlimits: {default: {ingress: 1250M}}\n\
         uplinks: {provider: {links: [enp129s0f0np0, enp129s0f1np1], primary: enp129s0f1np1}}",
    )?;
    for port in 0..2 {
        node.ip(&format!("link add enp129s0f{port}np{port} up type veth peer name switch{port}"))?;
    }
    node.start_agent()?;
    let pod = Pod::new("checkout-api-canary-7d9f8c6b5d-x2k4p")?.in_namespace("payments-production");
    let mut pod = pod.egress("1500k").annotation("weir/egress-burst", "lots");
    node.add(&Conflist::chained(), &mut pod)?;
    for (args, cells) in [
        ("list", &["1250M", "1500k", "node-def,annotation"][..]),
        ("top -c 1 -i 0.1", &["1250M", "1500k", "0.0ms"]),
        ("link", &["normal"]),
    ] {
        let text = screen(args)?;
        ensure!(text.lines().all(|line| line.chars().count() <= 80), "{text}");
        let is_row = |line: &&str| line.starts_with("payments") && line.contains("x2k4p ");
        let row = text.lines().find(is_row).with_context(|| text.clone())?;
        ensure!(cells.iter().all(|cell| row.contains(cell)), "{text}");
    }
    let bonds = screen("bonds")?;
    ensure!(bonds.contains("f1np1 ") && bonds.lines().all(|line| line.len() <= 80), "{bonds}");
    ensure!(screen("list")?.contains("\"lots\""), "the note is lost");
    ensure!(node.weirctl("list")?.contains(&pod.name), "a pipe gets a shortened name");

    for (key, signal) in [(b"q", None), (b"\x03", Some(libc::SIGINT))] {
        let (mut child, mut terminal) = start("top -i 0.1")?;
        BufReader::new(&terminal).read_line(&mut String::new())?;
        terminal.write_all(key)?;
        let status = eventually("top ends", || child.try_wait()?.context("it runs on"))?;
        ensure!(status.signal() == signal && status.success() == signal.is_none(), "{status}");
        let is_restored = tcgetattr(&terminal)?.local_flags.contains(LocalFlags::ECHO);
        ensure!(is_restored, "the terminal no longer echoes");
    }
    Ok(())
}
