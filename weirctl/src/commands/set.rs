//! `weirctl set` and `weirctl unset`

use anyhow::Result;
use clap::ArgGroup;
use weir_api::{
    condition::Reason,
    names::{IfName, PodName},
    protocol::{Request, Target},
    rate::{Direction, Limit, PerDirection},
    sharing::{Class, Guarantee, ShareTerms},
    status::AttachmentStatus,
    text::Quoted,
};
use weir_view::remarks;

use crate::Context;

const MAX_SECONDS: u32 = 365 * 24 * 3600;

#[derive(Debug, clap::Args)]
pub struct TargetArgs {
    /// The pod, as `weirctl list` names it
    #[arg(value_name = "NAMESPACE/POD")]
    pod: PodName,
    /// Only this interface [default: each of the pod's]
    #[arg(short, long, value_name = "NAME")]
    interface: Option<IfName>,
}

#[derive(Debug, clap::Args)]
#[command(group(ArgGroup::new("limits").required(true).multiple(true)))]
pub struct SetArgs {
    #[command(flatten)]
    target: TargetArgs,
    /// What the pod may receive, in bits per second, such as 10M; or `unlimited`
    #[arg(long, group = "limits", value_name = "RATE", allow_hyphen_values = true)]
    ingress: Option<Limit>,
    /// What the pod may send, in bits per second, such as 10M; or `unlimited`
    #[arg(long, group = "limits", value_name = "RATE", allow_hyphen_values = true)]
    egress: Option<Limit>,
    /// Its class on a shared link and in its namespace's budget: high, normal or low
    #[arg(long, group = "limits")]
    class: Option<Class>,
    /// What it may receive before any class counts, such as 10M; or `none`
    #[arg(long, group = "limits", value_name = "RATE", allow_hyphen_values = true)]
    ingress_guarantee: Option<Guarantee>,
    /// What it may send before any class counts, such as 10M; or `none`
    #[arg(long, group = "limits", value_name = "RATE", allow_hyphen_values = true)]
    egress_guarantee: Option<Guarantee>,
    /// Take it back after this time, such as 90s, 30m or 2h [default: never]
    #[arg(long = "for", value_name = "TIME", value_parser = seconds)]
    seconds: Option<u32>,
}

fn seconds(text: &str) -> Result<u32, String> {
    let seconds = humantime::parse_duration(text).ok().map(|span| span.as_secs());
    let seconds =
        seconds.and_then(|it| u32::try_from(it).ok()).filter(|it| (1..=MAX_SECONDS).contains(it));
    seconds.ok_or_else(|| format!("{} is not a time from 1s to 365d, such as 30m", Quoted(text)))
}

impl From<TargetArgs> for Target {
    fn from(TargetArgs { pod, interface }: TargetArgs) -> Self {
        Self { pod, interface }
    }
}

pub fn set(context: &Context, args: SetArgs) -> Result<()> {
    let limits = PerDirection { ingress: args.ingress, egress: args.egress };
    let guarantee = PerDirection { ingress: args.ingress_guarantee, egress: args.egress_guarantee };
    let (target, share) = (args.target.into(), ShareTerms { class: args.class, guarantee });
    // An older agent knows only the plainer requests.
    let request = match args.seconds {
        Some(seconds) => Request::SetFor { target, limits, share, seconds },
        None if share.is_empty() => Request::Set { target, limits },
        None => Request::SetShare { target, limits, share },
    };
    let changed = change(context, request)?;
    let is_in_a_pool = changed.iter().any(|it| it.ingress.share.or(it.egress.share).is_some());
    if !share.is_empty() && !is_in_a_pool {
        context.out.note("The pod is in no pool, so its class and guarantees have no effect yet.");
    }
    Ok(())
}

pub fn unset(context: &Context, args: TargetArgs) -> Result<()> {
    change(context, Request::Unset { target: args.into() }).map(drop)
}

fn change(context: &Context, request: Request) -> Result<Vec<AttachmentStatus>> {
    let changed: Vec<AttachmentStatus> = context.agent.ask(request)?;
    let object = serde_json::json!({ "attachments": changed });
    context.out.show(&object, || changed.iter().map(confirmation).collect())?;
    Ok(changed)
}

/// Such as `shop/web eth0: ingress unlimited, egress 10M (weirctl)`.
fn confirmation(status: &AttachmentStatus) -> String {
    let [ingress, egress] = Direction::BOTH.map(|direction| {
        let side = status.direction(direction);
        let limit = side.limit_bits_per_second.map_or("unlimited".into(), |rate| rate.to_string());
        let source = side.source_name().map(|source| format!(" ({source})")).unwrap_or_default();
        format!("{direction} {limit}{source}")
    });
    let mut parts =
        vec![format!("{} {}: {ingress}, {egress}", status.pod_name(), status.interface)];
    parts.extend(
        status.egress.share.or(status.ingress.share).map(|it| format!("class {}", it.class)),
    );
    for direction in Direction::BOTH {
        let guarantee = status.direction(direction).share.map(|it| it.guarantee_bits_per_second);
        let guarantee = guarantee.filter(|bits| *bits != 0).map(Guarantee::from);
        parts.extend(guarantee.map(|it| format!("{direction} guarantee {it}")));
    }
    parts.extend(remarks::about(status));
    let lifted = status.conditions.iter().filter(|it| it.reason == Reason::CapLifted);
    parts.extend(lifted.map(ToString::to_string));
    parts.join("; ")
}
