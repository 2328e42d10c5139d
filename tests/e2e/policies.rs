//! Policies, from a mock of the API server.

use weir_api::{condition::Reason, rate::Rate};
use weir_tests::{
    api_server::{ApiServer, NODE, PolicyAccess, Resource, pod_object},
    prelude::*,
};

pub fn cases() -> Vec<Case> {
    let cases = [
        case!(a_running_pod_follows_its_policies_and_every_label),
        case!(a_bad_policy_and_a_refused_watch_loosen_nothing),
        case!(a_cluster_without_policies_is_no_problem),
    ];
    cases.map(Case::host_only).into()
}

fn start(api: &ApiServer) -> Result<Node> {
    let node = Node::new()?;
    node.start_agent_with(api.agent())?;
    Ok(node)
}

fn put_labelled(api: &ApiServer, pod: &Pod, labels: Value) {
    let mut object = pod_object(pod);
    object["metadata"]["labels"] = labels;
    api.put(Resource::Pods, object);
}

fn ensure_limit(node: &Node, pod: &Pod, limit: &str) -> Result<()> {
    let egress = node.attachment(pod)?.egress;
    let wanted = limit.parse::<Rate>().ok();
    ensure!(
        egress.limit_bits_per_second == wanted && egress.enforced == wanted.is_some(),
        "{egress:?}"
    );
    Ok(())
}

fn a_running_pod_follows_its_policies_and_every_label() -> Result<()> {
    let api = ApiServer::start()?;
    api.set_policy_access(PolicyAccess::Allowed);
    let selector = json!({"matchLabels": {"tier": "batch"}});
    api.put_policy(
        "pods",
        json!({"podSelector": selector, "egress": {"default": "9M", "packetRate": "1k"}}),
    );
    api.put_policy("spaces", json!({"namespaceSelector": selector, "egress": {"max": "5M"}}));
    api.put_policy("nodes", json!({"nodeSelector": selector, "egress": {"max": "3M"}}));
    let (node, mut pod) = (start(&api)?, Pod::new("web")?);
    put_labelled(&api, &pod, json!({"tier": "batch"}));
    node.add(&Conflist::chained(), &mut pod)?;
    ensure_limit(&node, &pod, "9M").context("when ADD has returned")?;
    let described = node.weirctl("describe default/web")?;
    for words in
        ["9M bit/s, from the default of the policy pods", "1k a second, from the policy pods"]
    {
        ensure!(described.contains(words), "{described}");
    }
    node.metrics()?.of(&pod, "weir_pod_limit_info", &[("source", "policy-default")])?;

    let wait_for =
        |limit| eventually(&format!("the limit is {limit}"), || ensure_limit(&node, &pod, limit));
    let labelled = |name| json!({"metadata": {"name": name, "labels": {"tier": "batch"}}});
    put_labelled(&api, &pod, json!({"tier": "web"}));
    wait_for("none")?;
    api.put(Resource::Namespaces, labelled("default"));
    wait_for("5M")?;
    api.put(Resource::Nodes, labelled(NODE));
    wait_for("3M")?;
    api.put_policy("nodes", json!({"egress": {"max": "4M"}}));
    wait_for("4M")?;
    api.delete_policy("nodes");
    wait_for("5M")?;
    ensure!(api.policy_requests().len() == 2, "it took more than one list and one watch");
    Ok(())
}

fn a_bad_policy_and_a_refused_watch_loosen_nothing() -> Result<()> {
    let api = ApiServer::start()?;
    api.set_policy_access(PolicyAccess::Allowed);
    let spec = |max| json!({"podSelector": {"matchLabels": {"a": "b"}}, "egress": {"max": max}});
    api.put_policy("cap", spec("5M"));
    let node = start(&api)?;
    let add = || {
        let mut pod = Pod::numbered()?.egress("1G");
        put_labelled(&api, &pod, json!({"a": "b"}));
        node.add(&Conflist::chained(), &mut pod)?;
        ensure_limit(&node, &pod, "5M").map(|()| pod)
    };
    let first = add()?;
    api.put_policy("cap", spec("6Mbps"));
    node.wait_for_condition(Reason::InvalidPolicy, "spec.egress.max")?;
    for access in [PolicyAccess::Allowed, PolicyAccess::Forbidden, PolicyAccess::NotFound] {
        node.stop_agent()?;
        api.set_policy_access(access);
        node.start_agent_with(api.agent())?;
        if access != PolicyAccess::Allowed {
            node.wait_for_condition(Reason::ApiServerUnreachable, "cannot watch TrafficPolicies")?;
        }
        api.take_requests();
        add()?;
        api.wait_for_event("BandwidthLimitOverruled", "is 5M, not 1G")?;
        ensure_limit(&node, &first, "5M")?;
    }
    Ok(())
}

fn a_cluster_without_policies_is_no_problem() -> Result<()> {
    let api = ApiServer::start()?;
    let node = Node::new()?;
    api.put_namespace("default", json!({"weir/max-egress-bandwidth": "5M"}));
    for (starts, access) in [(1, PolicyAccess::NotFound), (2, PolicyAccess::Forbidden)] {
        api.set_policy_access(access);
        node.start_agent_with(api.agent())?;
        let mut pod = Pod::numbered()?;
        api.put_pod(&pod);
        node.add(&Conflist::chained(), &mut pod)?;
        ensure_limit(&node, &pod, "5M")?;
        let status = node.status()?;
        ensure!(status.problems.is_empty() && status.kubernetes.is_some_and(|it| it.connected));
        ensure!(api.policy_requests().len() == starts, "{:?}", api.policy_requests());
        node.stop_agent()?;
    }
    Ok(())
}
