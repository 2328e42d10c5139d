//! Having TCP in a pod size each packet by its connection's rate alone.
//!
//! To a nearby peer it otherwise sends 64 KiB at once however slow the connection is, and that
//! holds a link of 50M for 10 ms. Capping the interface's `gso_max_segs` would also slow the
//! pod's traffic on the node several times over. This way, that keeps its large packets.

use weir_net::{Result, netns::Netns, sysctl::Sysctls};

use crate::link_record::LinkRecord;

const KEY: &str = "ipv4/tcp_tso_rtt_log";
const BY_RATE: &str = "0";

/// The value that [`set`] would replace, unless there is nothing to do.
pub fn former(pod: &Netns) -> Result<Option<String>> {
    Ok(Some(Sysctls::of(pod)?.get(KEY)?).filter(|value| value != BY_RATE))
}

pub fn set(pod: &Netns) -> Result<()> {
    Sysctls::of(pod)?.set(KEY, BY_RATE)
}

pub fn restore(pod: &Netns, links: &LinkRecord) -> Result<()> {
    links.tcp_tso_rtt_log.as_ref().map_or(Ok(()), |former| Sysctls::of(pod)?.set(KEY, former))
}
