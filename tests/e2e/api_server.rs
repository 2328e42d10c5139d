//! What the agent asks of the API server, and what ADD does when that lags or fails.

use std::{collections::BTreeSet, fs, thread, time::Instant};

use weir_api::{protocol::Request, rate::Rate, status::LimitSource};
use weir_tests::{
    api_server::{ApiRequest, ApiServer, Fault, NODE, Resource, Verb},
    prelude::*,
    sandbox,
};

const CAP: &str = "weir/max-egress-bandwidth";
/// The runtime does not pass this one on as a `bandwidth` capability.
const EGRESS: &str = "weir/egress-bandwidth";

pub fn cases() -> Vec<Case> {
    let cases = [
        case!(a_start_lists_from_the_cache_and_an_add_asks_nothing),
        case!(an_idle_agent_only_renews_its_watches),
        case!(a_broken_watch_resumes_from_its_bookmark),
        case!(an_expired_watch_lists_again_but_never_backwards),
        case!(a_stale_cache_does_not_undo_the_saved_view),
        case!(add_has_its_limits_while_the_watch_lags),
        case!(add_has_a_cap_that_came_while_the_watch_was_down),
        case!(add_has_its_cap_before_the_first_list),
        case!(add_waits_little_for_an_unknown_pod_and_once_for_a_silent_server),
        case!(a_bad_value_gives_its_pod_an_event),
        case!(a_pod_is_adopted_from_a_folder_that_a_flag_names),
        case!(the_taint_goes_and_others_stay),
    ];
    cases.map(Case::host_only).into()
}

fn start(api: &ApiServer) -> Result<Node> {
    let node = Node::new()?;
    node.start_agent_with(api.agent())?;
    wait_for_watches(api)?;
    Ok(node)
}

fn with_verb(verb: Verb, mut requests: Vec<ApiRequest>) -> Vec<ApiRequest> {
    requests.retain(|request| request.verb == verb);
    requests
}

/// Waits until the log has a watch of each kind.
fn wait_for_watches(api: &ApiServer) -> Result<()> {
    eventually("each kind is watched", || {
        let watches = with_verb(Verb::Watch, api.requests());
        ensure!(watches.iter().map(|watch| watch.resource).collect::<BTreeSet<_>>().len() == 3);
        Ok(())
    })
}

fn ensure_connected(node: &Node, wanted: bool) -> Result<()> {
    let status = node.status()?.kubernetes.context("no Kubernetes")?;
    ensure!(status.connected == wanted, "{status:?}");
    Ok(())
}

fn ensure_limit(node: &Node, pod: &Pod, limit: &str, source: LimitSource) -> Result<()> {
    let egress = node.attachment(pod)?.egress;
    let wanted = (Some(limit.parse::<Rate>()?), Some(source), true);
    ensure!((egress.limit_bits_per_second, egress.source, egress.enforced) == wanted, "{egress:?}");
    Ok(())
}

/// A runtime that sends no annotations, so that only the API server has them.
fn without_annotations() -> Conflist {
    let mut list = Conflist::chained();
    for plugin in &mut list.plugins {
        plugin["capabilities"] = json!({"bandwidth": true});
    }
    list
}

/// A running pod under a cap of 5M from its namespace.
fn capped_pod(api: &ApiServer, node: &Node) -> Result<Pod> {
    let mut pod = Pod::new("web")?.in_namespace("shop");
    api.put_namespace("shop", json!({CAP: "5M"}));
    api.put_pod(&pod);
    node.add(&Conflist::chained(), &mut pod)?;
    ensure_limit(node, &pod, "5M", LimitSource::NamespaceCap)?;
    Ok(pod)
}

fn a_start_lists_from_the_cache_and_an_add_asks_nothing() -> Result<()> {
    let api = ApiServer::start()?;
    let mut pod = Pod::new("web")?.annotation(EGRESS, "3M");
    api.put_pod(&pod);
    let node = start(&api)?;
    node.add(&without_annotations(), &mut pod)?;
    ensure_limit(&node, &pod, "3M", LimitSource::Annotation)?;

    let mut timeouts = BTreeSet::new();
    for _ in 0..3 {
        let requests = api.take_requests();
        ensure!(requests.len() == 6, "{requests:#?}");
        for request in requests {
            ensure!(
                request.is_metadata_only == (request.resource != Resource::Pods),
                "{request:?}"
            );
            if request.verb == Verb::List {
                ensure!(request.version() == Some(0), "{request:?}");
                ensure!(request.param("limit").is_none(), "{request:?}");
            } else {
                timeouts.insert(request.param("timeoutSeconds").context("no end")?.parse::<u32>()?);
            }
        }
        // With a saved view that the server agrees with, a start costs the same.
        node.stop_agent()?;
        node.start_agent_with(api.agent())?;
        wait_for_watches(&api)?;
    }
    ensure!(
        timeouts.len() > 2 && timeouts.iter().all(|time| (45..=75).contains(time)),
        "{timeouts:?}"
    );
    Ok(())
}

fn an_idle_agent_only_renews_its_watches() -> Result<()> {
    let api = ApiServer::start()?;
    let node = start(&api)?;
    let first = with_verb(Verb::Watch, api.take_requests());
    eventually_within(secs(85), "each watch is renewed", || {
        ensure!(api.requests().len() >= first.len());
        Ok(())
    })?;
    let renewed = api.requests();
    ensure!(renewed.iter().all(|request| request.verb == Verb::Watch), "{renewed:#?}");
    for old in first {
        let new = renewed.iter().find(|new| new.resource == old.resource).context("no renewal")?;
        let asked: f64 = old.param("timeoutSeconds").context("no end")?.parse()?;
        let lasted = (new.at - old.at).as_secs_f64();
        println!("{:?}: renewed after {lasted:.2} s of {asked} s", old.resource);
        ensure!((asked..asked + 2.0).contains(&lasted), "{lasted:.1} s for a watch of {asked} s");
    }
    ensure!(!node.agent_log().contains("cannot watch"), "a renewal was taken for a failure");
    Ok(())
}

fn a_broken_watch_resumes_from_its_bookmark() -> Result<()> {
    let api = ApiServer::start()?;
    let node = start(&api)?;
    let pod = capped_pod(&api, &node)?;
    // The Node has had no event, so only a bookmark can take its watch this far.
    let bookmark = api.version();
    api.send_bookmarks();
    thread::sleep(millis(500));
    api.put_namespace("shop", json!({CAP: "4M"}));
    eventually("the cap changes", || ensure_limit(&node, &pod, "4M", LimitSource::NamespaceCap))?;

    api.take_requests();
    api.set_fault(Some(Fault::Status(503)));
    api.cut_watches();
    eventually_within(secs(7), "the failure shows", || ensure_connected(&node, false))?;
    wait_for_watches(&api)?;
    api.set_fault(None);
    // No event comes to show that the new watches work.
    eventually("the agent is connected", || ensure_connected(&node, true))?;
    for request in api.requests() {
        ensure!(request.verb == Verb::Watch && request.version() >= Some(bookmark), "{request:?}");
    }
    api.put_namespace("shop", json!({CAP: "2M"}));
    eventually("the cap changes", || ensure_limit(&node, &pod, "2M", LimitSource::NamespaceCap))
}

fn an_expired_watch_lists_again_but_never_backwards() -> Result<()> {
    let api = ApiServer::start()?;
    let loose = api.put_namespace("shop", json!({CAP: "1G"}));
    let node = start(&api)?;
    let pod = capped_pod(&api, &node)?;

    // The next server has lost its history, and its cache is from before the cap.
    api.take_requests();
    api.hold_cache_at(Some(loose));
    api.put_namespace("shop", json!({CAP: "2M"}));
    api.compact();
    api.cut_watches();
    eventually_within(secs(90), "the cap changes", || {
        ensure_limit(&node, &pod, "2M", LimitSource::NamespaceCap)
    })?;
    ensure!(!node.agent_log().contains("egress=1G"), "the old cap came back");
    let mut lists = with_verb(Verb::List, api.requests());
    lists.retain(|list| list.resource == Resource::Namespaces);
    let [cached, consistent] = &lists[..] else { bail!("{lists:#?}") };
    ensure!(cached.param("resourceVersionMatch") == Some("NotOlderThan"), "{cached:?}");
    ensure!(cached.version() > Some(loose) && consistent.version().is_none(), "{lists:#?}");
    Ok(())
}

fn a_stale_cache_does_not_undo_the_saved_view() -> Result<()> {
    let api = ApiServer::start()?;
    let loose = api.put_namespace("shop", json!({CAP: "1G"}));
    let node = start(&api)?;
    let pod = capped_pod(&api, &node)?;
    eventually("the view is saved", || {
        let saved = std::fs::read_to_string(node.run_dir().path().join("cluster.json"))?;
        ensure!(saved.contains("\"5M\""));
        Ok(())
    })?;
    node.stop_agent()?;

    api.hold_cache_at(Some(loose));
    api.put_namespace("shop", json!({CAP: "2M"}));
    node.start_agent_with(api.agent())?;
    eventually("the cap changes", || ensure_limit(&node, &pod, "2M", LimitSource::NamespaceCap))?;
    ensure!(!node.agent_log().contains("egress=1G"), "the old cap came back");
    Ok(())
}

fn add_has_its_limits_while_the_watch_lags() -> Result<()> {
    let api = ApiServer::start()?;
    let node = start(&api)?;
    api.hold_cache_at(Some(api.version()));
    let loose = api.put_namespace("shop", json!({CAP: "1G"}));
    let capped = capped_pod(&api, &node)?;

    let mut annotated = Pod::new("db")?.annotation(EGRESS, "3M");
    api.put_pod(&annotated);
    api.take_requests();
    node.add(&without_annotations(), &mut annotated)?;
    ensure_limit(&node, &annotated, "3M", LimitSource::Annotation)?;
    let lists = with_verb(Verb::List, api.take_requests());
    ensure!(matches!(&lists[..], [only] if only.fields["metadata.name"] == "db"), "{lists:#?}");

    // The watch goes through the older cap on its way to the present.
    api.hold_cache_at(Some(loose));
    thread::sleep(millis(500));
    ensure_limit(&node, &capped, "5M", LimitSource::NamespaceCap)?;
    api.hold_cache_at(None);
    api.put_namespace("shop", json!({CAP: "2M"}));
    eventually("the cap changes", || ensure_limit(&node, &capped, "2M", LimitSource::NamespaceCap))
}

fn add_has_a_cap_that_came_while_the_watch_was_down() -> Result<()> {
    let api = ApiServer::start()?;
    api.put_namespace("shop", json!({}));
    let node = start(&api)?;
    api.hold_cache_at(Some(api.version()));
    api.take_requests();
    api.set_fault(Some(Fault::Close));
    api.cut_watches();
    wait_for_watches(&api)?;
    api.set_fault(None);
    capped_pod(&api, &node).map(drop)
}

fn add_has_its_cap_before_the_first_list() -> Result<()> {
    let api = ApiServer::start()?;
    api.set_fault(Some(Fault::Status(503)));
    let node = Node::new()?;
    // By the time that it is ready without the server, its pauses are long.
    node.start_agent_with(api.agent())?;
    ensure_connected(&node, false)?;
    api.set_fault(None);
    capped_pod(&api, &node).map(drop)
}

fn add_waits_little_for_an_unknown_pod_and_once_for_a_silent_server() -> Result<()> {
    let api = ApiServer::start()?;
    let node = start(&api)?;
    // Gives the seconds from the first question to the end, and how many were asked.
    let add = |name: &str, fault| {
        api.set_fault(fault);
        api.take_requests();
        let mut pod = Pod::new(name)?.egress("10M");
        node.add(&without_annotations(), &mut pod)?;
        let ended = Instant::now();
        eventually("the runtime's limit holds", || {
            ensure_limit(&node, &pod, "10M", LimitSource::Annotation)
        })?;
        let lists = with_verb(Verb::List, api.take_requests());
        let first = lists.first().context("the server was not asked")?;
        anyhow::Ok(((ended - first.at).as_secs_f64(), lists.len()))
    };
    for (name, fault, most_seconds, requests) in [
        ("unknown", None, 2.0, 1),
        ("refused", Some(Fault::Status(429)), 2.5, 3),
        ("silent", Some(Fault::Silence), 5.0, 1),
    ] {
        let (seconds, asked) = add(name, fault)?;
        println!("{name}: {seconds:.2} s, {asked} requests");
        ensure!(seconds < most_seconds, "{name}: ADD took {seconds:.1} s");
        // An older plugin gives up on its first request, and sends the second beside it.
        let most = if fault == Some(Fault::Silence) { 2 } else { requests };
        ensure!((requests..=most).contains(&asked), "{name}: {asked} requests");
    }

    // The agent keeps the bound itself, however long its caller would wait.
    let (pod, started) = (Some("default/patient".parse()?), Instant::now());
    for _ in 0..2 {
        node.ask::<Value>(Request::Interfaces {
            pod: pod.clone(),
            pod_uid: None,
            annotation: None,
        })?;
    }
    let seconds = started.elapsed().as_secs_f64();
    println!("two requests: {seconds:.2} s");
    ensure!((2.9..5.0).contains(&seconds), "two requests of one ADD took {seconds:.1} s");
    Ok(())
}

fn a_bad_value_gives_its_pod_an_event() -> Result<()> {
    let api = ApiServer::start()?;
    let node = start(&api)?;
    let mut pod = Pod::new("web")?.annotation(EGRESS, "10Mbps");
    api.put_pod(&pod);
    node.add(&without_annotations(), &mut pod)?;
    let request = eventually("an Event is sent", || {
        with_verb(Verb::Create, api.requests()).pop().context("no Event")
    })?;
    let event = request.body;
    ensure!(event["reason"] == "InvalidBandwidthLimit", "{event}");
    ensure!(
        event["involvedObject"]["uid"] == pod.uid && event["source"]["host"] == NODE,
        "{event}"
    );
    Ok(())
}

fn the_taint_goes_and_others_stay() -> Result<()> {
    let api = ApiServer::start()?;
    let spec = json!({"taints": [{"key": "weir/not-ready"}, {"key": "other"}]});
    let version = api.put(Resource::Nodes, json!({"metadata": {"name": NODE}, "spec": spec}));
    let node = Node::new()?;
    node.start_agent_with(api.agent().args("--startup-taint weir/not-ready"))?;
    let patch = eventually("the Node is patched", || {
        with_verb(Verb::Patch, api.requests()).pop().context("no patch")
    })?;
    let wanted = json!({
        "metadata": {"resourceVersion": version.to_string()},
        "spec": {"taints": [{"key": "other"}]},
    });
    ensure!(patch.body == wanted, "{patch:?}");
    Ok(())
}

/// As with containerd's `netns_mounts_under_state_dir`.
fn a_pod_is_adopted_from_a_folder_that_a_flag_names() -> Result<()> {
    let (api, node) = (ApiServer::start()?, Node::new()?);
    let mut pod = Pod::new("web")?.annotation(EGRESS, "3M");
    node.add(&Conflist::new([conflist::ptp(conflist::ipam())]), &mut pod)?;
    api.put_pod(&pod);
    let folder = sandbox::scratch("netns");
    fs::create_dir(&folder)?;
    fs::write(folder.join("web"), "")?;
    sandbox::bind(pod.path(), folder.join("web"))?;
    pod.remove()?;

    let folders = format!("/run/absent:{}", folder.display());
    node.start_agent_with(api.agent().env("WEIR_NETNS_DIR", &folders))?;
    eventually("the pod is limited", || {
        let row = &node.weirctl_json("list")?["attachments"][0];
        ensure!(row["egress"]["enforced"] == true, "{row}");
        Ok(())
    })
}
