//! Keeping a pacer on a link.

use std::time::Duration;

use anyhow::Result;
use weir_api::{rate::Rate, status};
use weir_dataplane::shaper::{Pacer, Shape};
use weir_net::tc::{
    pacer::{PacerSpec, Root},
    qdisc,
};

use crate::site::End;

/// Below this rate `htb` can owe seconds for one packet, and a class keeps its
/// debt when the rate is raised.
const SLOW_BITS_PER_SECOND: u64 = 200_000;

/// The link's root qdisc is someone else's.
#[derive(Debug, thiserror::Error)]
#[error("{link} has another program's root qdisc, {kind}")]
pub struct ForeignQdisc {
    link: String,
    kind: String,
}

pub const fn pacer_of(pacer: status::Pacer) -> Pacer {
    match pacer {
        status::Pacer::Fq => Pacer::FQ,
        status::Pacer::Htb => Pacer::HTB,
    }
}

/// Makes the link's pacer fit `shape`, and says whether it had to be installed.
/// `old` is what the programs have now. An audit trusts the pacer's settings.
pub fn ensure(end: End<'_>, shape: &Shape, old: &Shape, is_audit: bool) -> Result<bool> {
    let spec = match shape.pacer {
        Pacer::FQ => PacerSpec::Fq,
        _ => PacerSpec::Htb {
            rate: Rate::clamped(shape.bits_per_second),
            burst: Duration::from_nanos(shape.credit.nanos()),
        },
    };
    let mut root = end.netlink.root(end.link.index)?;
    let is_there = match &root {
        Root::Foreign(qdisc) => {
            return Err(
                ForeignQdisc { link: end.link.name.clone(), kind: qdisc.kind.clone() }.into()
            );
        }
        Root::Ours(qdisc) => qdisc.kind == spec.kind(),
        Root::Default => false,
    };
    let is_freed =
        (1..SLOW_BITS_PER_SECOND.min(shape.bits_per_second)).contains(&old.bits_per_second);
    if is_there && is_freed && shape.pacer == Pacer::HTB {
        end.netlink.delete_qdisc(end.link.index, qdisc::ROOT)?;
        root = Root::Default;
    }
    if !is_there || !is_audit {
        end.netlink.set_pacer(end.link.index, &root, spec)?;
    }
    Ok(!is_there)
}
