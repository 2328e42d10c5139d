//! Capping `gso_max_segs` on a pod's interface, and putting back what it was.

use anyhow::Result;
use tracing::debug;
use weir_api::names::AttachmentId;
use weir_net::link::{self, GSO_MAX_SEGS, LinkHandle};
use weir_wiring::link_record::{LinkRecord, LinkRecords};

pub struct GsoCap<'a> {
    pub pod: LinkHandle<'a>,
    pub id: AttachmentId,
    /// They hold the former value for as long as the cap is on.
    pub link_records: &'a LinkRecords,
    /// Whether egress had a pacer before. The cap may then be on with no former value
    /// noted: release 0.1.0 notes none, and a full run dir takes none.
    pub was_paced: bool,
}

impl GsoCap<'_> {
    pub fn set(&self, segments: u32) -> Result<()> {
        let mut links = self.link_records.load(self.id);
        let former = match self.noted(&mut links) {
            Some(noted) => noted,
            None => {
                let former = if self.was_paced { GSO_MAX_SEGS } else { self.pod.link.gso_max_segs };
                self.note(links, Some(former));
                former
            }
        };
        Ok(link::set_gso_max_segs(self.pod.netlink, self.pod.link, segments.min(former))?)
    }

    pub fn remove(&self) -> Result<()> {
        let mut links = self.link_records.load(self.id);
        match self.noted(&mut links) {
            Some(former) => {
                link::set_gso_max_segs(self.pod.netlink, self.pod.link, former)?;
                self.note(links, None);
            }
            None if self.was_paced => {
                link::set_gso_max_segs(self.pod.netlink, self.pod.link, GSO_MAX_SEGS)?
            }
            None => {}
        }
        Ok(())
    }

    fn noted(&self, links: &mut Option<LinkRecord>) -> Option<u32> {
        *links.as_mut()?.former_gso_max_segs(self.pod.link.index)
    }

    fn note(&self, links: Option<LinkRecord>, gso_max_segs: Option<u32>) {
        let Some(mut links) = links else { return };
        *links.former_gso_max_segs(self.pod.link.index) = gso_max_segs;
        self.link_records.save(self.id, &links).unwrap_or_else(|error| debug!("{error}"));
    }
}
