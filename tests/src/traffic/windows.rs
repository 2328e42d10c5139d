//! The receive windows that a TCP sender is offered, as they come off its link.

use std::{collections::HashMap, io::Read};

use anyhow::Result;
use etherparse::{LaxSlicedPacket, TcpOptionElement, TcpSlice, TransportSlice};
use nix::sys::socket::{setsockopt, sockopt};
use socket2::{Domain, Socket, Type};

use super::{Route, Running, TICK, ready};

#[derive(Debug, Default)]
pub struct Windows {
    /// Of the connections whose handshake was seen.
    pub acks: u64,
    /// In bytes, and not counting handshakes.
    pub largest: u32,
    /// How often a window's right edge moved back.
    pub retreats: u64,
}

#[derive(Default)]
struct Connection {
    scale: u8,
    /// The highest ACK, and the right edge that came with it.
    last: Option<(u32, u32)>,
}

impl Windows {
    /// Watches what comes back to the route's sender, until it is stopped.
    pub fn watch(route: Route<'_>) -> Result<Running<Self>> {
        let kind = if route.address.is_ipv4() { libc::ETH_P_IP } else { libc::ETH_P_IPV6 };
        let protocol = i32::from((kind as u16).to_be()).into();
        let socket =
            route.from.enter(|| Ok(Socket::new(Domain::PACKET, Type::DGRAM, Some(protocol))?))?;
        setsockopt(&socket, sockopt::RcvBufForce, &(32 << 20))?;
        socket.set_read_timeout(Some(TICK))?;
        Ok(Running::spawn(move |control| {
            let (mut windows, mut connections) = (Self::default(), HashMap::new());
            let mut headers = [0; 128];
            while !control.is_stopped() {
                let Some(len) = ready((&socket).read(&mut headers))? else { continue };
                let transport = LaxSlicedPacket::from_ip(&headers[..len])?.transport;
                let Some(TransportSlice::Tcp(tcp)) = transport else { continue };
                let ports = (tcp.source_port(), tcp.destination_port());
                if tcp.syn() {
                    connections.insert(ports, Connection { scale: scale_of(&tcp), last: None });
                }
                if let Some(connection) = connections.get_mut(&ports).filter(|_| tcp.ack()) {
                    windows.note(connection, &tcp);
                }
            }
            Ok(windows)
        }))
    }

    fn note(&mut self, connection: &mut Connection, tcp: &TcpSlice<'_>) {
        let window = u32::from(tcp.window_size()) << if tcp.syn() { 0 } else { connection.scale };
        let ack = tcp.acknowledgment_number();
        let edge = ack.wrapping_add(window);
        let is_before = |number: u32, other| number.wrapping_sub(other).cast_signed() < 0;
        if tcp.rst() || connection.last.is_some_and(|(last, _)| is_before(ack, last)) {
            return;
        }
        self.acks += 1;
        self.retreats += u64::from(connection.last.is_some_and(|(_, last)| is_before(edge, last)));
        if !tcp.syn() {
            self.largest = self.largest.max(window);
        }
        connection.last = Some((ack, edge));
    }
}

fn scale_of(syn: &TcpSlice<'_>) -> u8 {
    for option in syn.options_iterator() {
        if let Ok(TcpOptionElement::WindowScale(scale)) = option {
            return scale;
        }
    }
    0
}
