//! The admission policy, which must agree with Weir's own parser.

use weir_api::rate::Rate;
use weir_policy::keys::Object;
use weir_tests::{cluster::tools_pod, prelude::*};

use super::release::{EGRESS, Release};

const VALUES: [&str; 24] = [
    "10M",
    "1e7",
    "+10M",
    "10Mi",
    "1.5G",
    "1P",
    "100k",
    "1k",
    "1e3",
    "999.5",
    "10000000m",
    "10m",
    "0",
    "500",
    "999",
    "-10M",
    "2P",
    "10Mbps",
    "10 M",
    " 10M",
    "",
    "10K",
    "M",
    "1e999999999",
];

pub fn bad_rates_are_rejected(release: &Release) -> Result<()> {
    let pods: Vec<Value> = (VALUES.iter().enumerate())
        .map(|(n, value)| tools_pod(&format!("rate-{n}"), json!({EGRESS: value})))
        .collect();
    let (created, errors) = dry_run(release, &pods)?;
    for (n, value) in VALUES.iter().enumerate() {
        let accepted = created.contains(&format!("/rate-{n} "));
        ensure!(accepted == value.parse::<Rate>().is_ok(), "{value:?} accepted: {accepted}");
        let message = format!("{EGRESS}: {value:?} is not a rate");
        ensure!(accepted || errors.contains(&message), "no {message:?} in {errors}");
    }

    let pod = tools_pod("job", json!({"weir/ingress-bandwidth": "1Gbit"}));
    let mut template = json!({"metadata": pod["metadata"], "spec": pod["spec"]});
    template["spec"]["restartPolicy"] = json!("Never");
    let job = json!({"template": template});
    let cron = json!({"schedule": "@daily", "jobTemplate": {"spec": job}});
    let namespace = json!({"name": "a", "annotations": {"weir/max-egress-bandwidth": "1Gbit"}});
    let others = [
        json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "a"}, "spec": job}),
        json!({"apiVersion": "batch/v1", "kind": "CronJob", "metadata": {"name": "a"}, "spec": cron}),
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": namespace}),
    ];
    let (_, errors) = dry_run(release, &others)?;
    ensure!(errors.matches("\"1Gbit\" is not a rate").count() == others.len(), "{errors}");

    let change = release.kubectl(&format!("annotate --overwrite pod old {EGRESS}=10m"));
    ensure!(change.is_err_and(|error| error.to_string().contains("is not a rate")));
    Ok(())
}

/// Each key on each kind of object, with values of every syntax.
pub fn every_key_is_checked_as_the_agent_does(release: &Release) -> Result<()> {
    const SAMPLES: [&str; 15] = [
        "ef",
        "63",
        "10M",
        "500",
        "10MB",
        "auto",
        " High",
        "False",
        "observe",
        "",
        "10.0.0.0/8, fd00::/8",
        "10.0.0.0/8,10.0.0.0/33",
        "2001:db8/32",
        "10000m",
        "[]",
    ];
    let objects = [Object::Pod, Object::Namespace, Object::Node];
    let (mut items, mut expected) = (Vec::new(), Vec::new());
    for object in objects {
        let own = object.keys().flat_map(|key| SAMPLES.map(|value| (key, value)));
        let others = objects.into_iter().filter(|it| *it != object).flat_map(Object::keys);
        let others = others.chain(["weir/egress-bandwith", "weir/uplink.a", "example.com/a"]);
        for (key, value) in own.chain(others.map(|key| (key, "10M"))) {
            let (name, annotations) = (format!("key-{}", items.len()), json!({key: value}));
            let metadata = json!({"name": name, "annotations": annotations});
            items.push(match object {
                Object::Pod => tools_pod(&name, annotations),
                Object::Namespace => {
                    json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
                }
                Object::Node => json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata}),
            });
            let is_no_list = key == "weir/interfaces" && !["", "[]"].contains(&value);
            let is_wrong = object.is_stray(key) || object.refuses(key, value) || is_no_list;
            expected.push((name, !is_wrong, format!("{key}: {value:?} on a {object}")));
        }
    }
    let (created, errors) = dry_run(release, &items)?;
    for (name, is_right, what) in expected {
        ensure!(created.contains(&format!("/{name} ")) == is_right, "{what} is right: {is_right}");
    }
    for said in
        ["Weir reads no weir/egress-bandwith on a Pod. It reads", "is not high, normal or low"]
    {
        ensure!(errors.contains(said), "{errors}");
    }
    Ok(())
}

/// What `kubectl create` prints, and its errors.
pub fn dry_run(release: &Release, items: &[Value]) -> Result<(String, String)> {
    let list = json!({"apiVersion": "v1", "kind": "List", "items": items});
    let mut create = release.command("kubectl");
    create.args(["create", "--dry-run=server", "--validate=false", "-f", "-"]);
    let output = create.feed(list.to_string().as_bytes())?;
    Ok((String::from_utf8(output.stdout)?, String::from_utf8(output.stderr)?))
}
