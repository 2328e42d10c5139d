//! The end-to-end tests: one module for each area, each with a list of cases.

mod rig;
mod shaping;

fn main() {
    let mut cases = Vec::new();
    cases.extend(rig::cases());
    cases.extend(shaping::cases());
    weir_tests::harness::main(cases)
}
