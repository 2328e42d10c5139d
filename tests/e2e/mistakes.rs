//! A wrong annotation is reported, and never loosens a limit.

use weir_api::{condition::Reason, rate::Rate};
use weir_tests::{api_server::ApiServer, prelude::*};

use crate::shaping::flood;

const CAP: &str = "weir/max-egress-bandwidth";

pub fn cases() -> Vec<Case> {
    vec![
        case!(a_bad_value_leaves_the_last_good_one_through_a_restart).host_only(),
        case!(a_stray_key_is_named_with_the_right_one).host_only(),
        case!(a_pod_hears_of_its_cap_and_of_an_override_that_lifts_it).host_only(),
    ]
}

fn start(api: &ApiServer, pod: &mut Pod) -> Result<Node> {
    let node = Node::new()?;
    api.put_pod(pod);
    node.start_agent_with(api.agent())?;
    node.add(&Conflist::chained(), pod)?;
    Ok(node)
}

fn count(node: &Node, reason: Reason) -> Result<f64> {
    node.metrics()?.get("weir_agent_conditions", &[("reason", reason.into())])
}

fn a_bad_value_leaves_the_last_good_one_through_a_restart() -> Result<()> {
    let api = ApiServer::start()?;
    api.put_namespace("default", json!({CAP: "2M"}));
    let mut pod = Pod::new("web")?.annotation("weir/ingress-bandwidth", "3M");
    let node = start(&api, &mut pod)?;
    let peer = node.peer()?;

    api.put_namespace("default", json!({CAP: "12Mbps"}));
    let pod = pod.annotation("weir/ingress-bandwidth", "1g");
    api.put_pod(&pod);
    api.wait_for_event("InvalidBandwidthLimit", "did you mean 12M?")?;
    api.wait_for_event("InvalidBandwidthLimit", "did you mean 1G?")?;
    ensure!(count(&node, Reason::InvalidLimit)? == 2.0, "the alert would not fire");
    node.stop_agent()?;
    node.start_agent_with(api.agent())?;
    let mut later = Pod::new("later")?;
    api.put_pod(&later);
    node.add(&Conflist::chained(), &mut later)?;
    for (route, limit) in [(pod.to(&peer), 2e6), (peer.to(&pod), 3e6), (later.to(&peer), 2e6)] {
        let flooded = flood(route, limit)?;
        ensure!(flooded.inner_load > 0.5 && flooded.outer_load < 1.1, "at {limit}: {flooded:?}");
    }

    api.put_namespace("default", json!({CAP: "12M"}));
    eventually("the mended cap holds", || {
        let egress = node.attachment(&pod)?.egress;
        ensure!(egress.limit_bits_per_second == Rate::new(12_000_000), "{egress:?}");
        ensure!(egress.invalid.is_none(), "{egress:?}");
        Ok(())
    })
}

fn a_stray_key_is_named_with_the_right_one() -> Result<()> {
    let api = ApiServer::start()?;
    api.put_node(json!({"weir/mdoe": "observe"}));
    api.put_namespace("default", json!({"weir/max-egres-bandwidth": "1M"}));
    let pod = Pod::new("web")?.annotation("kubernetes.io/egress-bandwith", "1M");
    let mut pod = pod.annotation(CAP, "1M").annotation("example.com/team", "shop");
    let node = start(&api, &mut pod)?;
    for text in [
        "did you mean kubernetes.io/egress-bandwidth?",
        "did you mean weir/max-egress-bandwidth?",
        "belongs on a namespace",
    ] {
        api.wait_for_event("UnknownBandwidthAnnotation", text)?;
    }
    ensure!(node.weirctl("status")?.contains("did you mean weir/mode?"));
    ensure!(count(&node, Reason::UnknownAnnotation)? == 4.0);
    let status = node.attachment(&pod)?;
    ensure!(status.error.is_none() && status.egress.limit_bits_per_second.is_none(), "{status:?}");
    Ok(())
}

fn a_pod_hears_of_its_cap_and_of_an_override_that_lifts_it() -> Result<()> {
    let api = ApiServer::start()?;
    api.put_namespace("default", json!({CAP: "2M"}));
    let mut pod = Pod::new("web")?.egress("1G");
    let node = start(&api, &mut pod)?;
    api.wait_for_event("BandwidthLimitOverruled", "is 2M, not 1G: the namespace's cap")?;
    ensure!(node.status()?.problems.is_empty(), "a cap that works is no problem");

    let lifts = "lifts the egress cap of 2M to unlimited";
    ensure!(node.weirctl("set default/web --egress unlimited --for 1h")?.contains(lifts));
    node.stop_agent()?;
    node.start_agent_with(api.agent())?;
    api.wait_for_event("BandwidthCapLifted", lifts)?;
    ensure!(node.weirctl("status")?.contains(lifts));

    ensure!(node.weirctl("set default/web --egress 5M --for 1s")?.contains("egress 5M"));
    eventually("the cap holds again", || {
        let egress = node.attachment(&pod)?.egress;
        ensure!(egress.limit_bits_per_second == Rate::new(2_000_000), "{egress:?}");
        ensure!(node.status()?.problems.is_empty());
        Ok(())
    })
}
