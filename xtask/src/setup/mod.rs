//! Getting the tools that the commands need.

pub mod apt;
pub mod cache;
pub mod conda;
pub mod previous;
pub mod unpacked;

use std::{env, path::PathBuf};

use anyhow::Result;

use crate::shell::{search_path, step};

/// What every sandbox needs.
pub fn rig() -> Result<()> {
    apt::install(&[
        "containernetworking-plugins",
        "ethtool",
        "iproute2",
        "nftables",
        "util-linux",
        "wireguard-tools",
    ])
}

/// The client and server of `bench apps`, and what makes their certificate.
pub fn quic() -> Result<()> {
    apt::install(&["ngtcp2-client", "ngtcp2-server", "openssl"])
}

/// Gets the real clients that tests drive Weir with, and returns a `PATH` that
/// has them. Where one cannot be had, the cases that need it are skipped.
pub fn clients() -> Result<String> {
    let cnitool = conda::environment("cni", &["cni-plugins=1.3.0"]).map(|env| env.join("bin"));
    let found = [prometheus(), cnitool].into_iter().filter_map(|dir| {
        dir.inspect_err(|error| eprintln!("warning: some tests will be skipped: {error:#}")).ok()
    });
    let path = env::join_paths(env::split_paths(&search_path()).chain(found))?;
    Ok(path.to_string_lossy().into_owned())
}

/// Unpacked and not installed, since installing it would start a service.
fn prometheus() -> Result<PathBuf> {
    let dir = cache::entry("prometheus", "1", |dir| {
        step("Fetching Prometheus");
        apt::update();
        apt::unpack("prometheus", &[], dir)?;
        // Later releases package it on its own.
        if !dir.join("usr/bin/promtool").exists() {
            apt::unpack("promtool", &[], dir)?;
        }
        Ok(())
    })?;
    Ok(dir.join("usr/bin"))
}
