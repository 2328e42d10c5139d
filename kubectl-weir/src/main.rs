//! `kubectl weir`: Weir's state on every node, through the API server.

mod agents;
mod bonds;
mod doctor;

use std::{path::PathBuf, process::ExitCode, time::Duration};

use anyhow::Result;
use clap::{Parser, Subcommand};
use weir_api::names::PodName;
use weir_view::{
    describe, list,
    live::Live,
    output::{Format, Output},
    top,
};

use crate::agents::Agents;

/// Shows pods' bandwidth limits, rates and bonds on every node of a cluster.
#[derive(Debug, Parser)]
#[command(name = "kubectl-weir", bin_name = "kubectl weir", version)]
#[command(after_help = "Example:\n  kubectl weir top -A")]
struct Cli {
    /// How to print the result
    #[arg(short, long, global = true, value_enum, ignore_case = true, default_value_t)]
    output: Format,
    /// Only this namespace's pods [default: the context's]
    #[arg(short, long, global = true)]
    namespace: Option<String>,
    /// The pods of every namespace
    #[arg(short = 'A', long, global = true)]
    all_namespaces: bool,
    /// Ask only this node
    #[arg(long, global = true, value_name = "NAME")]
    node: Option<String>,
    /// Where Weir's agents run
    #[arg(
        long,
        global = true,
        env = "WEIR_NAMESPACE",
        default_value = "kube-system",
        value_name = "NAME"
    )]
    weir_namespace: String,
    /// How long each node has to answer
    #[arg(long, global = true, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..), value_name = "SECONDS")]
    timeout: u16,
    /// As for kubectl
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// As for kubectl
    #[arg(long, global = true, value_name = "NAME")]
    context: Option<String>,
    /// As for kubectl
    #[arg(long = "as", global = true, value_name = "USER")]
    user: Option<String>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Watch rates, drops and queue delay, busiest first. The key q quits.
    #[command(after_help = "Example:\n  kubectl weir top -A --sort-by use")]
    Top(top::Args),
    /// List each pod interface with its live rates and its limits
    #[command(after_help = "Example:\n  kubectl weir list -n shop")]
    List,
    /// Say why a pod is as fast as it is: its limits, where each comes from, its share and its drops
    #[command(after_help = "Example:\n  kubectl weir describe shop/web")]
    Describe {
        #[arg(value_name = "[NAMESPACE/]POD")]
        pod: PodName,
    },
    /// Show each node's uplinks, and the pods' own bonds
    #[command(after_help = "Example:\n  kubectl weir bonds -A --node worker-3")]
    Bonds,
    /// Name the nodes whose agent is silent or has a problem
    #[command(after_help = "Example:\n  kubectl weir doctor")]
    Doctor,
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    let out = Output(cli.output);
    run(cli, &out).unwrap_or_else(|error| out.fail("kubectl weir", &error))
}

fn run(cli: Cli, out: &Output) -> Result<ExitCode> {
    let mut agents = Agents::connect(agents::Options {
        kubeconfig: cli.kubeconfig,
        context: cli.context,
        user: cli.user,
        namespace: cli.weir_namespace,
        node: cli.node,
        timeout: Duration::from_secs(cli.timeout.into()),
    })?;
    let namespace = cli.namespace.clone().unwrap_or_else(|| agents.default_namespace().to_owned());
    let is_wanted = |name: &str| cli.all_namespaces || name == namespace;
    match cli.command {
        Command::Top(args) => {
            top::run(out, &args, || agents.sample(|it| is_wanted(&it.namespace)))?
        }
        Command::List => {
            list::show(out, &Live::measure(|| agents.sample(|it| is_wanted(&it.namespace)))?)?
        }
        Command::Describe { mut pod } => {
            if pod.namespace.is_empty() {
                pod.namespace = namespace;
            }
            agents.narrow_to(&pod);
            describe::show(
                out,
                &pod,
                &Live::measure(|| agents.sample(|it| it.pod_name() == pod))?,
            )?;
        }
        Command::Bonds => bonds::run(out, &mut agents, is_wanted)?,
        Command::Doctor => return doctor::run(out, &mut agents, cli.namespace.as_deref()),
    }
    Ok(ExitCode::SUCCESS)
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn every_help_has_an_example_that_parses() {
        let root = Cli::command();
        for command in root.get_subcommands().chain([&root]) {
            let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            Cli::try_parse_from(help.split_whitespace().skip(2)).expect(&help);
        }
    }
}
