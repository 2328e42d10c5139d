use weir_api::node_config::{MAX_BYTES, Mode};

use super::*;

const CLEAN: &str = include_str!("../../../fixtures/v1/config.yaml");

fn error(text: &str) -> String {
    NodeConfig::parse(text).unwrap_err()
}

#[test]
fn spelling_changes_nothing() {
    let clean = NodeConfig::parse(CLEAN).unwrap();
    assert!(clean.mode == Mode::Observe && !clean.standard_annotations);
    assert_eq!(clean.limits.max.ingress, Some("5G".parse().unwrap()));
    let respellings: [&[(&str, &str)]; 4] = [
        &[("version", "\u{feff}version"), ("\n", "\r\n")],
        &[(": 1\n", ": \"1\"\n"), ("1018", "'1018'"), ("5000000000", "\"5000000000\"")],
        &[("false", "\"False\""), ("observe", "Observe")],
        &[("limits", "Limits"), ("max", "MAX"), ("egress", "Egress"), ("Annot", "annot")],
    ];
    for changes in respellings {
        let text = changes.iter().fold(CLEAN.to_owned(), |text, (old, new)| text.replace(old, new));
        assert_eq!(NodeConfig::parse(&text).unwrap(), clean, "{changes:?}");
    }
}

#[test]
fn a_section_may_be_left_empty() {
    for text in [
        "",
        "# nothing\n",
        "{}",
        "limits:\n",
        "limits:\n  max:\n",
        "uplinks:\nnetworks:\npeerGroups:\n",
    ] {
        assert_eq!(NodeConfig::parse(text).unwrap(), NodeConfig::default(), "{text:?}");
    }
}

#[test]
fn a_wrong_or_repeated_key_is_named() {
    for (text, said) in [
        ("limits: {defualt: {egress: 1G}}", "limits: unknown field `defualt`"),
        ("limits: {max: {egres: 1M}}", "limits.max: unknown field `egres`"),
        ("limits: {max: {egress: 1g}}", "limits.max.egress: \"1g\" is not"),
        ("peerGroups: {a: [10.0.0.0/8], b: [10.0.0.0/8]}", "peerGroups.b: 10.0.0.0/8 is also in a"),
        ("peerGroups: {other: [10.0.0.0/8]}", "peerGroups: \"other\" is not"),
        ("mode: observe\nmode: enforce", "the key \"mode\" is there twice"),
        ("uplinks: {a: {mtu: 1, mtu: 2}}", "uplinks.a: the key \"mtu\" is there twice"),
        ("limits: {max: [1G]}", "limits.max: it must be keys with values"),
        ("unshapedSubnets: 10.0.0.0/8", "unshapedSubnets: it must be a list"),
        ("link: {advertise: sometimes}", "link.advertise: "),
        ("unshapedSubnets: [10.0.0.0/8, 10/8]", "unshapedSubnets[1]: "),
        ("uplinks: {a: {mtu: big}}", "uplinks.a.mtu: \"big\" is not"),
        ("uplinks: {a: {mtu: 1500, MTU: 9000}}", "uplinks.a: the key \"mtu\" is there twice"),
        ("mode: observe\nMode: enforce", "duplicate field `mode`"),
    ] {
        assert!(error(text).starts_with(said) && !error(text).contains("line"), "{}", error(text));
    }
    assert!(error("mode: observe\nversion: \"1").contains("line 2"));
}

#[test]
fn every_network_may_share_one_anchor() {
    let network = |n| format!("  n{n}: {{<<: *first, namespaces: *teams}}\n");
    let text = "uplinks: {u: }\nnetworks:\n  n: &first {uplink: u, namespaces: &teams [db, web]}\n";
    let text = text.to_owned() + &(1..4096).map(network).collect::<String>();
    assert_eq!(NodeConfig::parse(&text).unwrap().networks.len(), 4096);
}

#[test]
fn huge_deep_and_swelling_configs_are_refused() {
    assert!(error(&" ".repeat(MAX_BYTES + 1)).contains("the most is"));
    assert!(error(&format!("uplinks: {{a: {}", "[".repeat(100_000))).len() < 500);
    let level = |n: u32| format!("    k{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(9));
    let aliases: String = (1..30).map(level).collect();
    let said = error(&format!("uplinks:\n  a:\n    k0: &a0 x\n{aliases}"));
    assert!(said.starts_with("it is too large"), "{said}");
}
