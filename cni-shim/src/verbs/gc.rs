//! GC: undo this network's attachments that the runtime no longer knows.

use std::collections::HashSet;

use weir_api::{json::Value, lease::Leases, paths::BpfDir, record::Kind};
use weir_wiring::teardown;

use super::Call;
use crate::{
    agent::Agent,
    detach::{Hints, agent_dirs, detach},
    env::Key,
    error::{Result, warn},
    ipam,
};

const MAX_ATTACHMENTS: usize = 65536;

pub fn gc(call: &Call<'_>) -> Result<()> {
    let entry = |value: &Value<'_>| {
        let entry = value.object()?;
        Ok((entry.required("containerID")?.text()?, entry.required("ifname")?.text()?))
    };
    let mut valid = HashSet::new();
    // libcni has used both names.
    for key in ["cni.dev/valid-attachments", "cni.dev/attachments"] {
        valid.extend(call.document.root.list(key, MAX_ATTACHMENTS, entry)?);
    }
    let (run_dir, plugin) = (&call.config.run_dir, call.ipam());
    let agent = Agent::new(run_dir);
    for id in run_dir.record_ids()? {
        let Some(record) = run_dir.load_record(id).map_err(warn).ok().flatten() else { continue };
        let ours = match record.kind {
            Kind::Adopted => false,
            Kind::Chained => true,
            // Left to the chain's entry that made it, which knows its IPAM.
            Kind::Routed { .. } | Kind::Bonded(_) => call.document.may_wire(),
        };
        let key = Key { container_id: record.container_id, interface: record.interface };
        if (ours && record.network == call.config.name && record.parent.is_none())
            && !valid.contains(&(key.container_id.to_string(), key.interface.to_string()))
        {
            let lease = plugin.clone().ok().flatten().map(|plugin| ipam::lease(&key, plugin));
            detach(run_dir, &agent, &key, &Hints { lease, ..Hints::default() });
        }
    }
    let dirs = agent_dirs(run_dir);
    let leases = Leases::in_state_dir(&dirs.state_dir);
    for lease in teardown::orphaned_leases(run_dir, &BpfDir(dirs.bpf_dir), &leases) {
        teardown::release_lease(&leases, lease.id()).unwrap_or_else(warn);
    }
    if let Some(plugin) = plugin? {
        weir_wiring::ipam::run(&plugin, "GC", &[])?;
    }
    Ok(())
}
