//! The built image and chart, on a real cluster.
//!
//! One cluster serves every step, and each step builds on the one before.

mod bonds;
mod config;
mod iperf;
mod kubectl_weir;
mod lifecycle;
mod limits;
pub mod manifests;
mod monitoring;
mod operator;
mod policy;
mod presets;
mod release;
mod services;
mod sharing;
mod traffic_policy;
pub mod tutorial;
mod watch;

use std::time::Instant;

use release::Release;
use weir_tests::prelude::*;

type Step = fn(&Release) -> Result<()>;

macro_rules! steps {
    ($($step:path),+ $(,)?) => { [$((stringify!($step), $step as Step)),+] };
}

pub fn cases() -> Vec<Case> {
    let presets = Case::new("e2e::cluster::presets_render", presets::render);
    vec![
        case!(from_install_to_uninstall).cluster().needs(Need::Kubernetes).timeout(secs(900)),
        presets.cluster().needs(Need::Tool("helm")),
    ]
}

fn from_install_to_uninstall() -> Result<()> {
    let release = Release::prepare()?;
    let before = lifecycle::node_files()?;
    for (name, step) in steps![
        tutorial::every_command_prints_what_the_page_shows,
        Release::start_first_pods,
        lifecycle::observe_mode_leaves_the_stock_shaper,
        limits::running_pods_are_adopted,
        limits::annotations_apply_in_mid_run,
        limits::a_tenant_cannot_pass_its_cap,
        manifests::the_examples_give_the_limits_that_they_describe,
        services::limits_hold_through_kube_proxy,
        bonds::a_deployment_survives_a_cut_link,
        traffic_policy::the_schema_refuses_bad_values,
        traffic_policy::a_second_release_leaves_the_definition_to_the_first,
        traffic_policy::a_deployment_is_held_from_its_next_replicas_first_packet,
        kubectl_weir::every_command_shows_two_nodes_and_names_a_third,
        sharing::a_third_pod_of_400m_stays_pending,
        monitoring::every_query_runs_and_series_end_with_their_pod,
        policy::bad_rates_are_rejected,
        policy::every_key_is_checked_as_the_agent_does,
        config::a_change_is_in_force_when_helm_returns_or_else_fails,
        operator::doctor_works_in_the_agents_pod,
        sharing::the_agent_can_change_nothing_else_of_a_node,
        lifecycle::an_upgrade_removes_nothing,
        lifecycle::pods_start_while_the_agent_crashes,
        operator::bypass_works_from_a_pod_of_its_own,
        bonds::uninstall_waits_for_bonded_pods,
        lifecycle::uninstall_leaves_old_pods_talking,
    ] {
        let start = Instant::now();
        step(&release).inspect_err(|_| release.save_logs()).context(name)?;
        println!("{name}: {:.1?}", start.elapsed());
    }
    let after = lifecycle::node_files()?;
    let changed: Vec<_> = before.symmetric_difference(&after).map(|(path, _)| path).collect();
    ensure!(changed.is_empty(), "the node is not as it was: {changed:?}");

    let start = Instant::now();
    watch::follow(release.into_cluster()).context("watch")?;
    println!("watch::follow: {:.1?}", start.elapsed());
    Ok(())
}
