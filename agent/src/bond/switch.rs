//! `weirctl failover`.

use weir_api::{
    bond_status::{BondStatus, LinkState, LinkStatus},
    names::UplinkName,
    protocol::{Refusal, RefusalKind},
    record::Record,
    text::{Printable, Quoted},
};
use weir_dataplane::bond::BondId;
use weir_net::netlink::Netlink;

use super::{Bonds, chores, driver, wiring};
use crate::{serve::failed, site::Site};

fn describe(links: &[LinkStatus]) -> String {
    let one = |link: &LinkStatus| {
        let state = if link.active { "active".to_owned() } else { link.state.to_string() };
        format!("{} ({state})", Printable(&link.name))
    };
    links.iter().map(one).collect::<Vec<_>>().join(", ")
}

/// Which of the bond's links is called `name`.
fn position(status: &BondStatus, name: &str) -> Result<usize, Refusal> {
    status.links.iter().position(|link| link.name == name).ok_or_else(|| {
        let links = describe(&status.links);
        RefusalKind::Unknown
            .because(format!("there is no link {}; there are {links}", Quoted(name)))
    })
}

fn unfit(status: &BondStatus, to: Option<&str>) -> Refusal {
    let which = to.map_or("no standby can".to_owned(), |to| format!("{} cannot", Quoted(to)));
    RefusalKind::Invalid.because(format!("{which} take over: {}", describe(&status.links)))
}

fn not_running() -> Refusal {
    RefusalKind::Failed.because("the bond is not running")
}

impl Bonds {
    fn status(&self, id: BondId) -> Result<BondStatus, Refusal> {
        self.board.status(id).ok_or_else(not_running)
    }

    pub fn switch_uplink(
        &self,
        name: &UplinkName,
        to: Option<&str>,
    ) -> Result<BondStatus, Refusal> {
        let id = self.uplinks.id(name);
        self.switch(id.map_err(|error| RefusalKind::Unknown.because(error.to_string()))?, to)
    }

    /// For a bond in eBPF over the pod's own links.
    pub fn switch_own(
        &self,
        record: &Record,
        host: &Netlink,
        to: Option<&str>,
    ) -> Result<BondStatus, Refusal> {
        let tenant = self.served.get(&record.id()).and_then(|served| served.tenant.as_ref());
        let tenant = tenant.ok_or_else(not_running)?;
        self.switch(tenant.bond, to)?;
        // So that the old link can be unplugged as soon as the command returns.
        chores::tend(tenant, self.board.tables, host, &self.monitor).map_err(failed)?;
        self.status(tenant.bond)
    }

    /// For a bond of the kernel's driver.
    pub fn switch_driver(
        &self,
        record: &Record,
        site: &Site<'_>,
        to: Option<&str>,
    ) -> Result<BondStatus, Refusal> {
        let id = BondId::own(self.served.get(&record.id()).ok_or_else(not_running)?.slot);
        let members = wiring(record).map_or(&[][..], |wiring| wiring.members());
        let status = driver::card(site, members).map_err(failed)?.status;
        let link = match to {
            Some(name) => Some(&status.links[position(&status, name)?]),
            None => status.links.iter().find(|link| !link.active && link.state == LinkState::Up),
        };
        let link = link.filter(|link| link.state == LinkState::Up);
        driver::switch(site, &link.ok_or_else(|| unfit(&status, to))?.name).map_err(failed)?;
        self.board.publish(id, driver::card(site, members).map_err(failed)?);
        self.status(id)
    }

    fn switch(&self, id: BondId, to: Option<&str>) -> Result<BondStatus, Refusal> {
        let card = self.board.card(id).unwrap_or_default();
        let status = self.status(id)?;
        let seat = to.map(|name| position(&status, name)).transpose()?.map(|it| card.seats[it]);
        let has_switched = self.monitor.call(move |monitor| monitor.switch(id, seat));
        let status = self.status(id)?;
        if has_switched.map_err(failed)? { Ok(status) } else { Err(unfit(&status, to)) }
    }
}
