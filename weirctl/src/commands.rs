//! The commands, one to a file.

mod bypass;
mod list;
mod set;
mod status;

use std::process::ExitCode;

use anyhow::Result;
use clap::Subcommand;

use crate::Context;

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Show the agent's state, and anything that needs a look
    Status,
    /// List each pod interface with its live rates and its limits
    List(list::Args),
    /// Give a pod a limit that outranks every other, until `unset` or the pod's end
    Set(set::SetArgs),
    /// Take back what `set` chose
    Unset(set::TargetArgs),
    /// Lift every limit on this node, or restore them. Works with the agent dead.
    Bypass(bypass::Args),
}

impl Command {
    pub fn run(self, context: &Context) -> Result<ExitCode> {
        match self {
            Self::Status => status::run(context)?,
            Self::List(args) => list::run(context, &args)?,
            Self::Set(args) => set::set(context, args)?,
            Self::Unset(args) => set::unset(context, args)?,
            Self::Bypass(args) => bypass::run(context, &args)?,
        }
        Ok(ExitCode::SUCCESS)
    }
}
