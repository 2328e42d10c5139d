//! The commands.

mod bonds;
mod bypass;
mod completions;
mod doctor;
mod drain;
mod failover;
mod link;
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
    #[command(after_help = "Example:\n  weirctl status")]
    Status,
    /// List each pod interface with its live rates and its limits
    #[command(after_help = "Example:\n  weirctl list --namespace shop")]
    List(list::Filter),
    /// Watch rates, drops and queue delay, busiest first. The key q quits.
    #[command(after_help = "Example:\n  weirctl top --sort-by drops --interval 2")]
    Top(list::TopArgs),
    /// Say why a pod is as fast as it is: its limits, where each comes from, its share and its drops
    #[command(after_help = "Example:\n  weirctl describe shop/web")]
    Describe(list::DescribeArgs),
    /// Show each shared link and budget, with every pod's guarantee, share and use
    #[command(after_help = "Example:\n  weirctl link --output json")]
    Link,
    /// Give a pod a limit, class or guarantee that outranks every other, until `unset` or the pod's end
    #[command(after_help = "Example:\n  weirctl set shop/web --egress 50M --for 30m")]
    Set(set::SetArgs),
    /// Take back what `set` chose
    #[command(after_help = "Example:\n  weirctl unset shop/web")]
    Unset(set::TargetArgs),
    /// Show each bond and uplink: its links, and when and why it last switched
    #[command(after_help = "Example:\n  weirctl bonds")]
    Bonds,
    /// Move a bond's traffic to another link without loss, until that fails or the primary returns
    #[command(after_help = "Example:\n  weirctl failover --uplink provider --to enp9s0")]
    Failover(failover::Args),
    /// Keep a bond's traffic off a link, as for maintenance, until `undrain` or a reboot
    #[command(after_help = "Example:\n  weirctl drain enp8s0 --uplink provider")]
    Drain(drain::Args),
    /// Let a bond use a drained link again
    #[command(after_help = "Example:\n  weirctl undrain net1 --pod shop/web")]
    Undrain(drain::Args),
    /// Lift every limit on this node, or restore them. Works with the agent dead.
    #[command(after_help = "Example:\n  weirctl bypass on")]
    Bypass(bypass::Args),
    /// Check this node, and say how to mend what is wrong. Works with the agent dead.
    #[command(after_help = "Example:\n  weirctl doctor --skip ipam")]
    Doctor(doctor::Args),
    /// Print the completion script for a shell
    #[command(after_help = "Example:\n  weirctl completions bash > /etc/bash_completion.d/weirctl")]
    Completions(completions::Args),
}

impl Command {
    pub fn run(self, context: &Context) -> Result<ExitCode> {
        match self {
            Self::Status => status::run(context)?,
            Self::List(args) => list::list(context, &args)?,
            Self::Top(args) => list::top(context, &args)?,
            Self::Describe(args) => list::describe(context, &args)?,
            Self::Link => link::run(context)?,
            Self::Doctor(args) => return doctor::run(context, args),
            Self::Completions(args) => completions::run(context, &args)?,
            Self::Set(args) => set::set(context, args)?,
            Self::Unset(args) => set::unset(context, args)?,
            Self::Bonds => bonds::run(context)?,
            Self::Failover(args) => failover::run(context, args)?,
            Self::Drain(args) => drain::drain(context, args)?,
            Self::Undrain(args) => drain::undrain(context, args)?,
            Self::Bypass(args) => bypass::run(context, &args)?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

#[cfg(test)]
mod tests {
    use clap::{CommandFactory, Parser};

    use crate::Cli;

    #[test]
    fn every_help_has_an_example_that_parses() {
        let root = Cli::command();
        for command in root.get_subcommands().chain([&root]) {
            let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            let example = help.lines().last().unwrap_or_default();
            let words = example.split_whitespace().take_while(|word| *word != ">");
            assert!(example.contains(command.get_name()), "{} has none", command.get_name());
            Cli::try_parse_from(words).expect(example);
        }
    }
}
