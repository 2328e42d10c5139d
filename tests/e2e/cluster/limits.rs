//! Limits from the API server.

use weir_tests::{
    cluster::{NODE, tools_pod},
    prelude::*,
};

use super::{
    iperf::{Transfer, ensure_held},
    lifecycle::{chain, has_stock_shaper},
    release::{EGRESS, Release},
};

pub fn running_pods_are_adopted(release: &Release) -> Result<()> {
    release.kubectl(&format!("annotate node {NODE} weir/mode-"))?;
    release.wait_for_limit("old", 10e6)?;
    eventually("the stock shaper is replaced", || {
        ensure!(chain()? == ["ptp", "weir"] && !has_stock_shaper(release)?, "{:?}", chain()?);
        Ok(())
    })?;
    // With its burst, the stock plugin would pass all of so short a transfer.
    ensure_held(release, "old", "peer", 10e6)?;
    ensure_held(release, "peer", "old", 20e6)?;
    let counted = release.metrics()?.get("weir_pod_receive_bytes_total", &[("pod", "peer")])?;
    ensure!(counted > 1e6, "only {counted} bytes were counted");
    let status = &release.get("pod old")?["status"]["containerStatuses"][0];
    ensure!(status["restartCount"] == 0, "{status}");
    Ok(())
}

pub fn annotations_apply_in_mid_run(release: &Release) -> Result<()> {
    release.run_pods(&[tools_pod("web", json!({EGRESS: "10M"}))])?;
    let mut transfer = Transfer::start(release, "web", "peer")?;
    let mean = transfer.settle(7e6..11e6)?;
    ensure!(mean < 15e6, "the first seconds ran at {mean:.0} bit/s");
    release.kubectl(&format!("annotate --overwrite pod web {EGRESS}=40M"))?;
    transfer.settle(28e6..44e6)?;
    release.kubectl(&format!("annotate pod web {EGRESS}-"))?;
    transfer.settle(60e6..f64::INFINITY)?;
    release.kubectl(&format!("annotate pod web {EGRESS}=5M"))?;
    transfer.settle(3.5e6..5.5e6)?;
    transfer.stop(release, "peer").map(drop)
}

pub fn a_tenant_cannot_pass_its_cap(release: &Release) -> Result<()> {
    let annotations = json!({"weir/max-egress-bandwidth": "8M"});
    let metadata = json!({"name": "tenant", "annotations": annotations});
    release.apply(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}))?;
    // The admission policy must not be what stops this tenant.
    release.kubectl("label namespace tenant unchecked=true")?;
    let attempts = [
        ("silent", json!({})),
        ("standard", json!({EGRESS: "10G"})),
        ("invalid", json!({"weir/egress-bandwidth": "10Mbps"})),
        (
            "greedy",
            json!({
                "weir/egress-bandwidth": "1P",
                "weir/egress-burst": "1G",
                "weir/max-egress-bandwidth": "1P",
                "weir/unshaped-subnets": "0.0.0.0/0",
                "weir/mode": "observe",
            }),
        ),
    ];
    let pods = attempts.clone().map(|(name, annotations)| {
        let mut pod = tools_pod(name, annotations);
        pod["metadata"]["namespace"] = json!("tenant");
        pod
    });
    release.run_pods(&pods)?;
    std::thread::scope(|scope| {
        let transfers = attempts.map(|(name, _)| {
            scope.spawn(move || ensure_held(release, &format!("tenant/{name}"), "peer", 8e6))
        });
        transfers.into_iter().try_for_each(|transfer| transfer.join().expect("no panic"))
    })?;
    release.wait_for_event("tenant", "invalid", "10Mbps")?;
    release.kubectl("delete pods -n tenant --all --wait=false").map(drop)
}
