//! Refuses to embed kernel programs that are older than their sources.

#[path = "../../xtask/src/ebpf/digest.rs"]
mod digest;

use std::path::Path;

fn main() {
    let root = Path::new("../..");
    for path in digest::SOURCES.into_iter().chain([digest::FILE]) {
        println!("cargo::rerun-if-changed={}", root.join(path).display());
    }
    let problem = match digest::is_current(root) {
        Ok(true) => return,
        Ok(false) => "is older than its sources".to_owned(),
        Err(error) => format!("cannot be compared with its sources ({error})"),
    };
    println!("cargo::error=dataplane-ebpf/weir.bpf.o {problem}: run `cargo xtask ebpf`");
}
