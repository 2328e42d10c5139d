//! The commands, one to a file.

mod bonds;
mod bypass;
mod completions;
mod doctor;
mod failover;
mod list;
mod set;
mod status;
mod top;

use std::process::ExitCode;

use anyhow::Result;
use clap::Subcommand;

use crate::Context;

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Show the agent's state, and anything that needs a look
    Status,
    /// List each pod interface with its live rates and its limits
    List(list::Filter),
    /// Watch rates, drops and queue delay, busiest first
    Top(top::Args),
    /// Give a pod a limit that outranks every other, until `unset` or the pod's end
    Set(set::SetArgs),
    /// Take back what `set` chose
    Unset(set::TargetArgs),
    /// Show each bond and uplink: its links, and when and why it last switched
    Bonds,
    /// Move a bond's traffic to another link without loss, as before maintenance
    Failover(failover::Args),
    /// Lift every limit on this node, or restore them. Works with the agent dead.
    Bypass(bypass::Args),
    /// Check this node, and say how to mend what is wrong. Works with the agent dead.
    Doctor(doctor::Args),
    /// Print the completion script for a shell
    Completions(completions::Args),
}

impl Command {
    pub fn run(self, context: &Context) -> Result<ExitCode> {
        match self {
            Self::Status => status::run(context)?,
            Self::List(args) => list::run(context, &args)?,
            Self::Top(args) => top::run(context, &args)?,
            Self::Doctor(args) => return doctor::run(context, args),
            Self::Completions(args) => completions::run(context, &args)?,
            Self::Set(args) => set::set(context, args)?,
            Self::Unset(args) => set::unset(context, args)?,
            Self::Bonds => bonds::run(context)?,
            Self::Failover(args) => failover::run(context, args)?,
            Self::Bypass(args) => bypass::run(context, &args)?,
        }
        Ok(ExitCode::SUCCESS)
    }
}
