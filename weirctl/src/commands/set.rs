//! `weirctl set` and `weirctl unset`

use anyhow::Result;
use clap::ArgGroup;
use weir_api::{
    names::{IfName, PodName},
    protocol::{Request, Target},
    rate::{Direction, Limit, PerDirection},
    status::AttachmentStatus,
};

use crate::{Context, live};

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
}

impl From<TargetArgs> for Target {
    fn from(TargetArgs { pod, interface }: TargetArgs) -> Self {
        Self { pod, interface }
    }
}

pub fn set(context: &Context, args: SetArgs) -> Result<()> {
    let limits = PerDirection { ingress: args.ingress, egress: args.egress };
    change(context, Request::Set { target: args.target.into(), limits })
}

pub fn unset(context: &Context, args: TargetArgs) -> Result<()> {
    change(context, Request::Unset { target: args.into() })
}

fn change(context: &Context, request: Request) -> Result<()> {
    let changed: Vec<AttachmentStatus> = context.agent.ask(request)?;
    let object = serde_json::json!({ "attachments": changed });
    context.out.show(&object, || changed.iter().map(confirmation).collect())
}

/// Such as `shop/web eth0: ingress unlimited, egress 10M (weirctl)`.
fn confirmation(status: &AttachmentStatus) -> String {
    let [ingress, egress] = Direction::BOTH.map(|direction| {
        let side = status.direction(direction);
        let limit = side.limit_bits_per_second.map_or("unlimited".into(), |rate| rate.to_string());
        let source = side.source.map(|source| format!(" ({source})")).unwrap_or_default();
        format!("{direction} {limit}{source}")
    });
    let mut parts =
        vec![format!("{} {}: {ingress}, {egress}", status.pod_name(), status.interface)];
    parts.extend(live::remarks(status));
    parts.join("; ")
}
