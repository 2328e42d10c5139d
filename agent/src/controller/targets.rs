//! Which attachments a `weirctl` command is about.

use weir_api::{
    bond::BondRecord,
    names::PodName,
    protocol::{Refusal, RefusalKind, Target},
    record::Record,
};

use crate::bond;

/// The named interface of a pod, or else all of them.
pub fn interfaces<'a>(
    served: impl Iterator<Item = &'a Record>,
    target: &Target,
) -> Result<Vec<&'a Record>, Refusal> {
    let of_pod: Vec<_> = served.filter(|record| record.pod_name() == target.pod).collect();
    let mut found = of_pod.clone();
    found.retain(|record| target.interface.as_ref().is_none_or(|name| *name == record.interface));
    let names: Vec<_> = of_pod.iter().map(|record| record.interface.as_str()).collect();
    let message = match &target.interface {
        _ if !found.is_empty() => return Ok(found),
        Some(name) if !names.is_empty() => {
            format!("{} has no interface {name}; it has {}", target.pod, names.join(", "))
        }
        _ => format!("there is no pod {} on this node; `weirctl list` shows them", target.pod),
    };
    Err(RefusalKind::Unknown.because(message))
}

/// Those of a pod's `records` that are bonds over its own links. Of several, the name
/// of a `link` picks one.
pub fn own_bonds<'a>(
    records: &[&'a Record],
    pod: &PodName,
    link: Option<&str>,
) -> Result<Vec<&'a Record>, Refusal> {
    let members = |record| bond::wiring(record).map_or(&[][..], BondRecord::members);
    let has_link =
        |record: &&'a Record| members(record).iter().any(|it| Some(it.name.as_str()) == link);
    let mut own: Vec<_> =
        records.iter().copied().filter(|record| !members(record).is_empty()).collect();
    if own.iter().any(has_link) {
        own.retain(has_link);
    }
    if !own.is_empty() {
        return Ok(own);
    }
    let bonded = records.iter().find_map(|record| Some((&record.interface, bond::wiring(record)?)));
    Err(RefusalKind::Invalid.because(match bonded {
        Some((interface, BondRecord::Uplink { uplink, .. })) => format!(
            "{interface} of {pod} is on the uplink \"{uplink}\", whose pods move together: use --uplink {uplink}"
        ),
        _ => format!("{pod} has no such bond; `weirctl bonds` shows them"),
    }))
}
