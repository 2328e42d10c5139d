//! A blocking netlink socket, bound to the namespace that it was opened in.

use std::{
    fmt, io,
    sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
};

use nix::sys::{
    socket::{setsockopt, sockopt::ReceiveTimeout},
    time::TimeVal,
};

use rtnetlink::{
    packet_core::{
        DefaultNla, Emitable, NLM_F_ACK, NLM_F_CAPPED, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST,
        NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer, NetlinkHeader, NetlinkMessage, NetlinkPayload,
        NlasIterator,
    },
    packet_route::RouteNetlinkMessage,
    sys::{Socket, SocketAddr, protocols::NETLINK_ROUTE},
};

use crate::{NetError, Result};

/// The kernel fills at most 32 KiB per datagram unless one message is larger.
pub const RECEIVE_BYTES: usize = 64 << 10;
/// How often a dump is started again because its table changed under it.
const DUMP_ATTEMPTS: usize = 20;
/// The kernel has answered by the time that a request is sent, so this runs out
/// only for a reply that was lost.
const REPLY_TIMEOUT: TimeVal = TimeVal::new(5, 0);

#[derive(Debug)]
pub struct Netlink {
    socket: Socket,
    last_sequence: AtomicU32,
    /// Whether an exchange was given up before its last reply.
    is_unfinished: AtomicBool,
}

/// A reply's body, unparsed. Callers pick out the attributes that they know,
/// so that a newer kernel's additions cannot fail a request.
#[derive(Debug)]
pub struct Body(Vec<u8>);

impl Body {
    /// The 32-bit field at `offset` in the fixed header.
    pub fn field(&self, offset: usize) -> u32 {
        self.0.get(offset..).and_then(number).unwrap_or_default()
    }

    /// The attributes after a fixed header of `header_len` bytes.
    pub fn attributes(&self, header_len: usize) -> impl Iterator<Item = (u16, &[u8])> {
        attributes(self.0.get(header_len..).unwrap_or_default())
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }
}

/// Each attribute's type and value, up to the first malformed one.
pub fn attributes(bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    NlasIterator::new(bytes).map_while(|attribute| {
        let attribute = attribute.ok()?;
        let (kind, len) = (attribute.kind(), usize::from(attribute.length()));
        Some((kind, attribute.into_inner().get(4..len)?))
    })
}

/// The first attribute of one type.
pub fn attribute(bytes: &[u8], wanted: u16) -> Option<&[u8]> {
    attributes(bytes).find(|(kind, _)| *kind == wanted).map(|(_, value)| value)
}

/// The type and body of each message in a datagram, up to the first malformed one.
pub fn messages(mut datagram: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let message = NetlinkBuffer::new_checked(datagram).ok()?;
        let (kind, len) = (message.message_type(), message.length() as usize);
        let body = datagram.get(size_of::<libc::nlmsghdr>()..len)?;
        datagram = datagram.get(len.next_multiple_of(4)..).unwrap_or_default();
        Some((kind, body))
    })
}

/// The 32-bit number that `value` starts with.
pub fn number(value: &[u8]) -> Option<u32> {
    value.first_chunk().copied().map(u32::from_ne_bytes)
}

/// The C string that `value` starts with.
pub fn text(value: &[u8]) -> String {
    let end = value.iter().position(|byte| *byte == 0).unwrap_or(value.len());
    String::from_utf8_lossy(&value[..end]).into_owned()
}

/// Encodes nested attributes.
pub(crate) fn nested(attributes: &[(u16, &[u8])]) -> Vec<u8> {
    let attributes: Vec<_> =
        attributes.iter().map(|(kind, value)| DefaultNla::new(*kind, value.to_vec())).collect();
    emit(&attributes.as_slice())
}

pub(crate) fn emit(attributes: &impl Emitable) -> Vec<u8> {
    let mut bytes = vec![0; attributes.buffer_len()];
    attributes.emit(&mut bytes);
    bytes
}

/// The bodies of one exchange, and whether a change interrupted it.
struct Answer {
    bodies: Vec<Body>,
    interrupted: bool,
}

impl Netlink {
    /// Opens an rtnetlink socket in the calling thread's namespace.
    pub fn open() -> Result<Self> {
        Self::open_protocol(NETLINK_ROUTE)
    }

    pub(crate) fn open_protocol(protocol: isize) -> Result<Self> {
        let open = || -> io::Result<Socket> {
            let socket = Socket::new(protocol)?;
            socket.set_ext_ack(true)?;
            socket.set_cap_ack(true)?;
            socket.set_netlink_get_strict_chk(true)?;
            setsockopt(&socket, ReceiveTimeout, &REPLY_TIMEOUT)?;
            // A pod with NET_ADMIN can write to any other socket in its namespace.
            socket.connect(&SocketAddr::new(0, 0))?;
            Ok(socket)
        };
        let socket = open().map_err(|error| NetError::new("open a netlink socket", error))?;
        Ok(Self { socket, last_sequence: 0.into(), is_unfinished: false.into() })
    }

    /// Sends a change or a single query. `action` completes "cannot ...".
    pub fn request(
        &self,
        action: impl fmt::Display,
        message: RouteNetlinkMessage,
        flags: u16,
    ) -> Result<Vec<Body>> {
        self.request_bytes(action, |sequence| encode(message, flags | NLM_F_ACK, sequence))
    }

    /// Sends what `encode` makes of a sequence number, and reads up to the first
    /// acknowledgement or error.
    pub(crate) fn request_bytes(
        &self,
        action: impl fmt::Display,
        encode: impl FnOnce(u32) -> Vec<u8>,
    ) -> Result<Vec<Body>> {
        Ok(self.exchange(&action, encode)?.bodies)
    }

    /// Lists a table as it stood at one moment.
    pub fn dump(
        &self,
        action: impl fmt::Display,
        message: RouteNetlinkMessage,
    ) -> Result<Vec<Body>> {
        for _ in 0..DUMP_ATTEMPTS {
            let answer =
                self.exchange(&action, |sequence| encode(message.clone(), NLM_F_DUMP, sequence))?;
            if !answer.interrupted {
                return Ok(answer.bodies);
            }
        }
        Err(NetError::new(action, io::Error::other("the table keeps changing")))
    }

    fn exchange(
        &self,
        action: &dyn fmt::Display,
        encode: impl FnOnce(u32) -> Vec<u8>,
    ) -> Result<Answer> {
        let failed = |error: io::Error| NetError::new(action, error);
        let sequence = self.send(encode).map_err(failed)?;
        let mut answer = Answer { bodies: Vec::new(), interrupted: false };
        let mut datagram = Vec::with_capacity(RECEIVE_BYTES);
        loop {
            datagram.clear();
            let (_, sender) = match self.socket.recv_from(&mut datagram, 0) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    return Err(failed(io::ErrorKind::TimedOut.into()));
                }
                other => other.map_err(failed)?,
            };
            if sender.port_number() != 0 {
                continue;
            }
            let mut rest = datagram.as_slice();
            while !rest.is_empty() {
                let reply = NetlinkBuffer::new_checked(rest)
                    .map_err(|error| failed(io::Error::other(error.to_string())))?;
                let len = reply.length() as usize;
                let body = Body(rest[size_of::<libc::nlmsghdr>()..len].to_vec());
                rest = rest.get(len.next_multiple_of(4)..).unwrap_or_default();
                if reply.sequence_number() != sequence {
                    continue;
                }
                answer.interrupted |= reply.flags() & NLM_F_DUMP_INTR != 0;
                if matches!(reply.message_type(), NLMSG_ERROR | NLMSG_DONE) {
                    self.is_unfinished.store(false, Relaxed);
                    return match body.field(0) as i32 {
                        0 => Ok(answer),
                        code => Err(failed(io::Error::from_raw_os_error(-code))
                            .with_detail(explanation(&body, reply.flags()))),
                    };
                }
                answer.bodies.push(body);
            }
        }
    }

    /// Returns the number that the replies will have.
    fn send(&self, encode: impl FnOnce(u32) -> Vec<u8>) -> io::Result<u32> {
        // The kernel starts no dump until the last one has been read to its end.
        if self.is_unfinished.swap(true, Relaxed) {
            let mut rest = Vec::with_capacity(RECEIVE_BYTES);
            while self.socket.recv(&mut rest, libc::MSG_DONTWAIT).is_ok() {
                rest.clear();
            }
        }
        let sequence = self.last_sequence.fetch_add(1, Relaxed).wrapping_add(1);
        self.socket.send(&encode(sequence), 0)?;
        Ok(sequence)
    }
}

/// A request's bytes.
pub fn encode(message: RouteNetlinkMessage, flags: u16, sequence: u32) -> Vec<u8> {
    let mut request =
        NetlinkMessage::new(NetlinkHeader::default(), NetlinkPayload::InnerMessage(message));
    request.header.flags = flags | NLM_F_REQUEST;
    request.header.sequence_number = sequence;
    request.finalize();
    let mut bytes = vec![0; request.buffer_len()];
    request.serialize(&mut bytes);
    bytes
}

/// The message in an extended ACK.
fn explanation(error: &Body, flags: u16) -> Option<String> {
    const NLMSGERR_ATTR_MSG: u16 = 1;
    let header_len = if flags & NLM_F_CAPPED != 0 { size_of::<libc::nlmsgerr>() } else { 4 };
    (error.attributes(header_len))
        .find(|(kind, _)| *kind == NLMSGERR_ATTR_MSG)
        .map(|(_, value)| text(value))
}

#[cfg(test)]
mod tests {
    use rtnetlink::packet_route::link::LinkMessage;

    use super::*;

    fn query(index: u32) -> RouteNetlinkMessage {
        let mut message = LinkMessage::default();
        message.header.index = index;
        RouteNetlinkMessage::GetLink(message)
    }

    /// It only reads `lo`, which needs no privilege.
    #[test]
    fn the_reply_to_another_request_is_passed_over() {
        let netlink = Netlink::open().unwrap();
        let no_such_link = query(i32::MAX as u32);
        netlink.socket.send(&encode(no_such_link, NLM_F_ACK, 999), 0).unwrap();
        assert_eq!(netlink.request("read lo", query(1), 0).unwrap()[0].field(4), 1);

        netlink.send(|sequence| encode(query(0), NLM_F_DUMP, sequence)).unwrap();
        assert_eq!(netlink.dump("list links", query(0)).unwrap()[0].field(4), 1);
    }
}
