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
    for text in ["", "# nothing\n", "{}", "limits:\n", "limits:\n  max:\n", "uplinks:\nnetworks:\n"]
    {
        assert_eq!(NodeConfig::parse(text).unwrap(), NodeConfig::default(), "{text:?}");
    }
}

#[test]
fn a_wrong_or_repeated_key_is_named() {
    assert!(error("limits: {max: {egres: 1M}}").contains("egres`"));
    assert!(error("mode: observe\nMode: enforce").contains("mode"));
}

#[test]
fn huge_deep_and_swelling_configs_are_refused() {
    assert!(error(&" ".repeat(MAX_BYTES + 1)).contains("the most is"));
    assert!(error(&format!("uplinks: {{a: {}", "[".repeat(100_000))).len() < 500);
    let level = |n: u32| format!("    k{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(9));
    let aliases: String = (1..30).map(level).collect();
    assert!(error(&format!("uplinks:\n  a:\n    k0: &a0 x\n{aliases}")).len() < 2000);
}
