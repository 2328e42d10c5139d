//! `cargo xtask demo`: a small node in namespaces, with Weir beside the stock
//! plugin.

mod failover;
mod shaping;
mod sharing;

use anyhow::Result;
use weir_tests::{node::Node, sandbox};

fn main() -> Result<()> {
    sandbox::enter()?;
    show().inspect_err(|_| sandbox::print_logs())
}

fn show() -> Result<()> {
    println!("Starting a node and weir-agent, in namespaces that end with this command.");
    let node = Node::new()?;
    node.write_config("{}")?;
    node.start_agent()?;
    shaping::show(&node)?;
    failover::show(&node)?;
    sharing::show(&node)
}
