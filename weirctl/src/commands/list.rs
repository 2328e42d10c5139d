//! `weirctl list`, `top` and `describe`, which all show the agent's listing.

use anyhow::Result;
use weir_api::{names::PodName, protocol::Request, status::AttachmentStatus};
use weir_view::live::{Live, Sample};

use crate::Context;

#[derive(Debug, clap::Args)]
pub struct Filter {
    /// Only this namespace's pods
    #[arg(short, long)]
    namespace: Option<String>,
}

impl Filter {
    fn sample(&self, context: &Context) -> Result<Sample> {
        sample(context, |it| self.namespace.as_ref().is_none_or(|name| it.namespace == *name))
    }
}

#[derive(Debug, clap::Args)]
pub struct TopArgs {
    #[command(flatten)]
    filter: Filter,
    #[command(flatten)]
    top: weir_view::top::Args,
}

#[derive(Debug, clap::Args)]
pub struct DescribeArgs {
    /// The pod, as `weirctl list` names it
    #[arg(value_name = "NAMESPACE/POD")]
    pod: PodName,
}

fn sample(context: &Context, is_wanted: impl Fn(&AttachmentStatus) -> bool) -> Result<Sample> {
    let mut sample = Sample::of_this_node(context.agent.ask(Request::List)?);
    sample.retain(is_wanted);
    Ok(sample)
}

pub fn list(context: &Context, filter: &Filter) -> Result<()> {
    weir_view::list::show(&context.out, &Live::measure(|| filter.sample(context))?)
}

pub fn top(context: &Context, args: &TopArgs) -> Result<()> {
    weir_view::top::run(&context.out, &args.top, || args.filter.sample(context))
}

pub fn describe(context: &Context, DescribeArgs { pod }: &DescribeArgs) -> Result<()> {
    let live = Live::measure(|| sample(context, |it| it.pod_name() == *pod))?;
    weir_view::describe::show(&context.out, pod, &live)
}
