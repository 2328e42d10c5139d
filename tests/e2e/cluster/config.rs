//! Changing the node config with Helm.

use weir_tests::prelude::*;

use super::release::{AGENT_PODS, Release};

pub fn a_change_is_in_force_when_helm_returns_or_else_fails(release: &Release) -> Result<()> {
    let upgrade = |config: Value| release.deploy_with(json!({}), config);
    let agent = || release.kubectl(&format!("get pods {AGENT_PODS} -o name"));
    let name = "weir_pod_bandwidth_limit_bytes_per_second";
    let labels = [("pod", "peer"), ("direction", "egress")];
    let limit = || release.metrics()?.get(name, &labels);
    let first_agent = agent()?;

    let misspelt = upgrade(json!({"limits": {"defualt": {"egress": "1G"}}})).err();
    let said = format!("{:#}", misspelt.context("a misspelt key was accepted")?);
    ensure!(said.contains("config.limits.defualt is unknown"), "{said}");

    let said = upgrade(json!({"limits": {"default": {"egress": "8G"}}}))?;
    ensure!(said.contains("in force on 1 of 1"), "{said}");
    ensure!(limit()? == 1e9, "the default is not in force");

    // Only the agent's own parser finds this one.
    let refused = upgrade(json!({"unshapedSubnets": ["10/8"]})).err();
    let said = format!("{:#}", refused.context("a bad subnet was accepted")?);
    ensure!(said.contains("unshapedSubnets[0]"), "{said}");
    ensure!(limit()? == 1e9, "the last good config has gone");

    upgrade(json!({}))?;
    ensure!(release.metrics()?.matching(name, &labels).is_empty(), "the default stays");
    ensure!(agent()? == first_agent, "the agent was replaced");
    Ok(())
}
