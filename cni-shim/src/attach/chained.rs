//! An interface that an earlier plugin made.

use weir_api::{
    json::Value,
    rate::PerDirection,
    record::{Kind, Phase, Record, RecordLimits},
};
use weir_net::link::IfIndex;

use super::{Add, extra};
use crate::{
    agent::Need,
    detach::{Unreleased, detach_children},
    env::Key,
    error::{Code, Result, warn},
    result::MAX_ADDRESSES,
};

pub(super) fn chained(add: &Add<'_>) -> Result<()> {
    if add.sandbox.link(&add.key)?.is_none() {
        return Err(Code::ENVIRONMENT.because(format_args!(
            "CNI_IFNAME: there is no interface \"{}\" in {:?}",
            add.key.interface, add.sandbox.reference.path
        )));
    }
    let run_dir = &add.call.config.run_dir;
    let mut record = Record { phase: Phase::Ready, ..add.record(Kind::Chained)? };
    let need = add.need(&record);
    // The earlier plugin may be Weir too, as in a chain of bond and bandwidth.
    let earlier = run_dir.load_record(add.key.id()).map_err(warn).ok().flatten();
    let earlier = earlier.filter(|earlier| {
        (earlier.netns.cookie == record.netns.cookie && earlier.phase == Phase::Ready)
            && earlier.kind != Kind::Adopted
    });
    if let Some(earlier) = &earlier {
        let children = if earlier.children.is_empty() { &record } else { earlier }.children.clone();
        record =
            Record { limits: merge(record.limits, &earlier.limits), children, ..earlier.clone() };
    }
    let has_extras = earlier.as_ref().is_some_and(|earlier| !earlier.children.is_empty());
    match earlier {
        Some(_) => run_dir.save_record(&record)?,
        None => add.save(&record, &[]).inspect_err(|_| add.remove_link_record())?,
    }
    let extras = |()| if has_extras { Ok(()) } else { extra::add_extras(add) };
    add.agent.apply(record.id(), need).and_then(extras).inspect_err(|_| match &earlier {
        None => add.undo(None),
        Some(earlier) => {
            if !has_extras {
                detach_children(run_dir, add.agent, &record, Unreleased::Forget);
            }
            run_dir.save_record(earlier).unwrap_or_else(warn);
            add.agent.apply(record.id(), Need::None).unwrap_or_else(warn);
        }
    })
}

/// The other veths that the earlier plugins say they have made in the pod, as EKS makes
/// one for an IPv6 pod's IPv4 traffic. A result that cannot be read lists none.
pub(super) fn siblings(add: &Add<'_>) -> Result<Vec<IfIndex>> {
    let result = add.call.document.root.object("prevResult");
    let listed = result.and_then(|it| it.list("interfaces", MAX_ADDRESSES, Value::object));
    let mut found = Vec::new();
    for interface in listed.unwrap_or_default() {
        let text = |key| interface.get(key).map(|it| it.scalar().to_string()).unwrap_or_default();
        let Ok(name) = text("name").parse() else { continue };
        let key = Key { interface: name, ..add.key.clone() };
        let is_another_attachment = add.call.config.run_dir.record(key.id()).exists();
        if text("sandbox").is_empty() || key.interface == add.key.interface || is_another_attachment
        {
            continue;
        }
        let link = add.sandbox.link(&key)?.filter(|it| it.is_pair() && it.controller.is_none());
        found.extend(link.map(|link| link.index));
    }
    Ok(found)
}

/// Where both entries of a chain set something, the later one wins.
fn merge(later: RecordLimits, earlier: &RecordLimits) -> RecordLimits {
    let list =
        |later: Vec<_>, earlier: &[_]| if later.is_empty() { earlier.to_vec() } else { later };
    RecordLimits {
        share: later.share.or(earlier.share),
        controls: later.controls.or(earlier.controls),
        config: PerDirection::from_fn(|it| later.config[it].or(earlier.config[it])),
        runtime: PerDirection::from_fn(|it| later.runtime[it].or(earlier.runtime[it])),
        annotations: earlier.annotations.clone().into_iter().chain(later.annotations).collect(),
        capability: later.capability || earlier.capability,
        unshaped_subnets: list(later.unshaped_subnets, &earlier.unshaped_subnets),
        shaped_subnets: list(later.shaped_subnets, &earlier.shaped_subnets),
    }
}
