//! Packet sockets that read everything on a link. They get each packet ahead of every
//! TC hook.

use std::fs;

use crate::{NetError, Result, link::IfIndex, netns::Netns};

/// Whether such a socket is bound to `link`, or to all links.
pub fn exist(netns: &Netns, link: IfIndex) -> Result<bool> {
    match netns.run(|| fs::read_to_string("/proc/thread-self/net/packet"))? {
        Ok(table) => Ok(lists(&table, link)),
        // The kernel has no packet sockets.
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(false),
        Err(error) => Err(NetError::new("list the packet sockets", error)),
    }
}

/// `table` is the text of `/proc/net/packet`.
pub fn lists(table: &str, link: IfIndex) -> bool {
    const ETH_P_ALL: &str = "0003";
    table.lines().any(|line| {
        let mut columns = line.split_whitespace().skip(3);
        let (protocol, index) = (columns.next(), columns.next().and_then(|it| it.parse().ok()));
        protocol == Some(ETH_P_ALL) && (index == Some(0) || index == Some(link.0))
    })
}
