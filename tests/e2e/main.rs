//! The end-to-end tests: one module for each area, each with a list of cases.

mod api_server;
mod bond;
mod clients;
mod cluster;
mod cni;
mod demo;
mod examples;
mod install;
mod kubeconfig;
mod mistakes;
mod neighbours;
mod packages;
mod policies;
mod reliability;
mod rig;
mod shaping;
mod sharing;
mod takeover;
mod upgrade;
mod weirctl;
mod witness;

fn main() {
    let mut cases = Vec::new();
    // First, since it takes longest.
    cases.extend(upgrade::cases());
    cases.extend(neighbours::cases());
    cases.extend(api_server::cases());
    cases.extend(bond::cases());
    cases.extend(clients::cases());
    cases.extend(cluster::cases());
    cases.extend(demo::cases());
    cases.extend(examples::cases());
    cases.extend(install::cases());
    cases.extend(cni::cases());
    cases.extend(packages::cases());
    cases.extend(kubeconfig::cases());
    cases.extend(mistakes::cases());
    cases.extend(policies::cases());
    cases.extend(takeover::cases());
    cases.extend(weirctl::cases());
    cases.extend(reliability::cases());
    cases.extend(rig::cases());
    cases.extend(shaping::cases());
    cases.extend(sharing::cases());
    weir_tests::harness::main(cases)
}
