//! Stubs as TC filters, for kernels without tcx.
//!
//! A link has room for one `clsact` or `ingress` qdisc, and a filter priority for one kind
//! of filter. VM runtimes and other CNIs fail where they find either taken. So a hook in
//! front of a pacer is a filter of that pacer, and any other takes a priority that nobody
//! asks for.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
};

use anyhow::{Context, Result};
use nix::errno::Errno;
use weir_dataplane::maps::Hook;
use weir_net::tc::{
    filter::{self, Clsact, Filter, Parent},
    pacer::{self, Root},
};

use crate::{
    hooks::{Attached, HookPoint},
    stub,
    sys::Position,
};

/// Behind the low numbers that tools ask for, and ahead of those that the kernel hands out.
const FIRST_PRIORITY: u16 = 0x5745;
const LAST_PRIORITY: u16 = 0xfff0;

/// Also true for a filter that an earlier attachment of the link left.
pub fn runs(filter: &Filter, hook: Hook) -> bool {
    let program = filter.name.as_deref().and_then(|name| name.split_once(':'));
    program.is_some_and(|(program, _)| program == hook.program())
}

fn name(point: &HookPoint<'_>) -> Option<String> {
    Some(format!("{}:{}", point.hook.program(), point.slot.0))
}

fn list(point: &HookPoint<'_>, parent: Parent) -> Result<Vec<Filter>> {
    Ok(filter::list(point.link.netlink, point.index(), parent)?)
}

fn feeds_a_pacer(point: &HookPoint<'_>) -> bool {
    matches!(point.hook, Hook::PodOut | Hook::HostOut) && point.side == filter::TcAttachType::Egress
}

/// A hook that is on `clsact` stays there: an `fq` takes no filter, and replacing it would
/// drop its queue.
pub fn belongs_on_pacer(point: &HookPoint<'_>) -> Result<bool> {
    Ok(feeds_a_pacer(point)
        && !list(point, point.side.into())?.iter().any(|it| runs(it, point.hook)))
}

/// Whether the stub runs once on `clsact`, and in its place.
pub fn is_attached(point: &HookPoint<'_>) -> Result<bool> {
    Ok(is_in_place(point, &list(point, point.side.into())?))
}

/// Whether a stub that belongs first is out of its place, or has another priority than it
/// would be given now.
pub fn may_move(point: &HookPoint<'_>) -> Result<bool> {
    let filters = list(point, point.side.into())?;
    Ok(!is_in_place(point, &filters)
        || filters.first().map(|filter| filter.priority) != priority_ahead_of(&filters))
}

fn is_in_place(point: &HookPoint<'_>, filters: &[Filter]) -> bool {
    let index = filters.iter().position(|filter| filter.name == name(point));
    index.is_some_and(|index| point.position.is_at(index, filters.len()))
        && filters.iter().filter(|filter| runs(filter, point.hook)).count() == 1
}

pub fn attach(point: &HookPoint<'_>, stub: impl Fn() -> io::Result<OwnedFd>) -> Result<Attached> {
    if belongs_on_pacer(point)?
        && let Root::Ours(qdisc) = pacer::root(point.link.netlink, point.index())?
        && qdisc.kind != "fq"
    {
        return attach_to_pacer(point, qdisc.kind == "htb", stub);
    }
    attach_to_clsact(point, stub)
}

pub fn detach(point: &HookPoint<'_>) -> Result<()> {
    let on_pacer = feeds_a_pacer(point).then_some(Parent::Pacer);
    for parent in on_pacer.into_iter().chain([point.side.into()]) {
        remove_all_but(point, parent, &list(point, parent)?, None)?;
    }
    Ok(())
}

fn remove_all_but(
    point: &HookPoint<'_>,
    parent: Parent,
    filters: &[Filter],
    kept: Option<&Filter>,
) -> Result<()> {
    for old in filters.iter().filter(|it| runs(it, point.hook) && Some(*it) != kept) {
        filter::delete(point.link.netlink, point.index(), parent, old)?;
    }
    Ok(())
}

/// Returns false if filters of another kind or protocol have the priority.
fn add(
    point: &HookPoint<'_>,
    parent: Parent,
    mut filter: Filter,
    beside: &[Filter],
    program: OwnedFd,
) -> Result<bool> {
    filter.handle = (filter.handle..u32::MAX)
        .find(|handle| beside.iter().all(|other| other.handle != *handle))
        .context("no filter handle is free")?;
    match filter::add(point.link.netlink, point.index(), parent, &filter, program.as_fd()) {
        Err(error) if error.is(Errno::EINVAL) => Ok(false),
        other => Ok(other.map(|()| true)?),
    }
}

/// `htb` has read the priority by the time that its filters run, so a second filter hands it
/// the class that the hook has put there.
fn attach_to_pacer(
    point: &HookPoint<'_>,
    is_htb: bool,
    stub: impl Fn() -> io::Result<OwnedFd>,
) -> Result<Attached> {
    let (filters, handle) = (list(point, Parent::Pacer)?, filter::FIRST_HANDLE_IN_OWN_QDISC);
    let picker = Some(stub::CLASS_PICKER.to_owned());
    if is_htb && filters.iter().all(|filter| filter.name != picker) {
        let filter = Filter { priority: LAST_PRIORITY, handle, name: picker, ..Filter::default() };
        if !add(point, Parent::Pacer, filter, &filters, stub::load_class_picker()?)? {
            return Ok(Attached::Blocked);
        }
    }
    let placed = filters.first().filter(|filter| filter.name == name(point));
    let filter = Filter { priority: 1, handle, name: name(point), ..Filter::default() };
    if placed.is_none() && !add(point, Parent::Pacer, filter, &filters, stub()?)? {
        return Ok(Attached::Blocked);
    }
    remove_all_but(point, Parent::Pacer, &filters, placed)?;
    Ok(if placed.is_some() { Attached::Already } else { Attached::Newly })
}

fn attach_to_clsact(
    point: &HookPoint<'_>,
    stub: impl Fn() -> io::Result<OwnedFd>,
) -> Result<Attached> {
    let (netlink, link, parent) = (point.link.netlink, point.index(), point.side.into());
    let clsact = filter::ensure_clsact(netlink, link, point.side)?;
    let filters = list(point, parent)?;
    let priority = match point.position {
        Position::First => priority_ahead_of(&filters),
        Position::Last | Position::Anywhere => Some(LAST_PRIORITY),
    };
    let Some(priority) = priority.filter(|_| clsact != Clsact::NoRoom) else {
        return Ok(Attached::Blocked);
    };
    // Nothing can go behind a filter with a still later priority.
    let may_stay = |index, filter: &Filter| {
        point.position != Position::First || (index == 0 && filter.priority == priority)
    };
    let placed = (filters.iter().enumerate())
        .find(|(index, filter)| filter.name == name(point) && may_stay(*index, filter))
        .map(|(_, filter)| filter);
    if placed.is_none() {
        let is_own_qdisc = clsact == Clsact::Made
            || filter::list_both_sides(netlink, link)?.iter().any(Filter::is_in_own_qdisc);
        let handle = match is_own_qdisc {
            true => filter::FIRST_HANDLE_IN_OWN_QDISC,
            false => filter::FIRST_HANDLE_IN_FOREIGN_QDISC,
        };
        let filter = Filter { priority, handle, name: name(point), ..Filter::default() };
        if !add(point, parent, filter, &filters, stub()?)? {
            return Ok(Attached::Blocked);
        }
    }
    remove_all_but(point, parent, &filters, placed)?;
    Ok(if placed.is_some() { Attached::Already } else { Attached::Newly })
}

/// The priority at which a new filter runs ahead of the others' filters, if there is one.
/// It shares theirs where it can, and so takes no number that a tool may yet want.
fn priority_ahead_of(filters: &[Filter]) -> Option<u16> {
    match filters.iter().find(|filter| !filter.is_ours()) {
        Some(first) if first.priority <= FIRST_PRIORITY => {
            let can_share = first.is_bpf && first.takes_all_protocols;
            Some(first.priority - u16::from(!can_share)).filter(|priority| *priority > 0)
        }
        _ => Some(FIRST_PRIORITY),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn foreign(priority: u16, is_bpf: bool) -> Filter {
        Filter { priority, is_bpf, takes_all_protocols: true, ..Filter::default() }
    }

    #[test]
    fn a_low_priority_is_taken_only_to_get_ahead_of_another_filter() {
        let own = Filter { name: Some("weir_host_in:1".into()), ..foreign(1, true) };
        assert_eq!(priority_ahead_of(&[own]), Some(FIRST_PRIORITY));
        assert_eq!(priority_ahead_of(&[foreign(49152, false)]), Some(FIRST_PRIORITY));
        assert_eq!(priority_ahead_of(&[foreign(2, true)]), Some(2));
        assert_eq!(priority_ahead_of(&[foreign(10, false)]), Some(9));
        assert_eq!(priority_ahead_of(&[foreign(1, false)]), None);
    }
}
