//! Faults that the agent meets. The CNI cases cover those of the plugin.

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
};

use aya::maps::{HashMap, Map, MapData};
use nix::mount::{MsFlags, mount};
use weir_dataplane::maps::{MAX_ATTACHMENTS, OWNERS, Owner};
use weir_tests::{agent::ADDRESS, inventory::Inventory, prelude::*, wait::PATIENCE};

use super::{add_limited, ensure_held, ensure_refused, wait_for_problem};

pub fn cases() -> Vec<Case> {
    vec![
        case!(damaged_files_and_a_full_run_dir_lift_no_limit).host_only(),
        case!(a_full_map_and_silent_clients_harm_no_other_pod).host_and_newest(),
    ]
}

fn damaged_files_and_a_full_run_dir_lift_no_limit() -> Result<()> {
    let (node, list) = (Node::new()?, Conflist::routed());
    let run_dir = node.run_dir();
    fs::create_dir(run_dir.path())?;
    mount(Some("tmpfs"), run_dir.path(), Some("tmpfs"), MsFlags::empty(), Some("size=256k"))?;
    node.write_config("limits: {max: {egress: 1M}}")?;
    node.start_agent()?;
    let peer = node.peer()?;
    let before = Inventory::take(&node, &[])?;
    let mut damaged = add_limited(&node, &list, "damaged")?;
    let mut capped = Pod::new("capped")?;
    node.add(&list, &mut capped)?;

    let record = run_dir.record(node.attachment(&damaged)?.id);
    fs::write(run_dir.path().join("garbage"), r#"{"version": 1, "contai"#)?;
    fs::rename(run_dir.path().join("garbage"), &record)?;
    wait_for_problem(&node, &format!("{} is damaged", record.display()))?;
    for (config, words) in [("limits: {max: {egress: 5Mbps}}", "5Mbps"), ("", "it is empty")] {
        node.write_config(config)?;
        wait_for_problem(&node, words)?;
    }
    ensure!(fs::write(run_dir.path().join("filler"), vec![0; 1 << 20]).is_err());
    ensure_refused(node.weirctl("set default/capped --egress 9M"), "No space left")?;

    // A new agent has only what is on disk and pinned to go by.
    node.kill_agent();
    node.start_agent()?;
    wait_for_problem(&node, "is damaged")?;
    wait_for_problem(&node, "the last good one stays")?;
    ensure!(node.metrics()?.get("weir_agent_config_valid", &[])? == 0.0);
    ensure_held(damaged.to(&peer))?;
    ensure_held(capped.to(&peer))?;

    node.write_config("{}")?;
    node.del(&list, &mut damaged)?;
    node.del(&list, &mut capped)?;
    eventually("nothing is left", || {
        ensure!(node.status()?.problems.is_empty(), "{:?}", node.status()?.problems);
        Inventory::take(&node, &[])?.same_as(&before)
    })
}

fn a_full_map_and_silent_clients_harm_no_other_pod() -> Result<()> {
    let (node, list) = (Node::start()?, Conflist::routed());
    let peer = node.peer()?;
    let first = add_limited(&node, &list, "first")?;
    let before = Inventory::take(&node, &[])?;

    // More than the agent keeps open: silent, stalled, and never reading.
    let openings =
        ["", "GET /metr", "", "", "", "", "", "GET /metrics HTTP/1.1\r\nHost: a\r\n\r\n"];
    let mut clients = Vec::new();
    for opening in openings.iter().cycle().take(300) {
        let mut client = TcpStream::connect(ADDRESS)?;
        client.write_all(opening.as_bytes())?;
        clients.push(client);
    }
    ensure!(node.metrics()?.get("weir_agent_attachments", &[])? == 1.0);

    let owners = Map::from_map_data(MapData::from_pin(node.bpf_dir().map(OWNERS))?)?;
    let mut owners = HashMap::<_, u32, [u8; size_of::<Owner>()]>::try_from(owners)?;
    let free: Vec<_> = (0..MAX_ATTACHMENTS).filter(|slot| owners.get(slot, 0).is_err()).collect();
    free.iter().try_for_each(|slot| owners.insert(slot, [0xff; _], 0))?;
    ensure_refused(add_limited(&node, &list, "one-too-many"), "the map of attachments is full")?;
    ensure_held(first.to(&peer))?;
    free.iter().try_for_each(|slot| owners.remove(slot))?;
    Inventory::take(&node, &[])?.same_as(&before)?;
    ensure!(node.attachment(&add_limited(&node, &list, "next")?)?.egress.enforced);

    // The last is silent, and too new to have been pushed out by another.
    let last = clients.last_mut().context("no client")?;
    last.set_read_timeout(Some(PATIENCE))?;
    last.read_to_end(&mut Vec::new()).context("the agent keeps a silent client for ever")?;
    Ok(())
}
