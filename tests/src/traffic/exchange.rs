//! Requests and replies over TCP with CUBIC. One thread plays both ends.

use std::{
    io::{self, Read, Write},
    net::{Shutdown, SocketAddr},
    time::Duration,
};

use anyhow::Result;
use nix::sys::socket::{setsockopt, sockopt};
use socket2::{Domain, Socket, Type};

use super::{Congestion, Route, tcp_info::TcpInfo};
use crate::{ns::Ns, wait::secs};

const REQUEST: [u8; 100] = [0; 100];
/// The server hands over a whole reply before the client reads any of it.
const SEND_BUFFER: usize = 8 << 20;
static ZEROS: [u8; 1 << 16] = [0; 1 << 16];
/// The longest that any step waits; see [`is_timeout`].
const TIMEOUT: Duration = secs(20);

/// A client and a server that have sent nothing yet.
#[derive(Debug)]
pub struct Unconnected {
    client: Socket,
    listener: Socket,
}

#[derive(Debug)]
pub struct Connection {
    client: Socket,
    server: Socket,
}

impl Unconnected {
    /// Replies take `route`, over IPv4.
    pub fn new(route: Route<'_>) -> Result<Self> {
        let open = |ns: &Ns| {
            let socket = ns.enter(|| Ok(Socket::new(Domain::IPV4, Type::STREAM, None)?))?;
            socket.set_tcp_congestion(Congestion::Cubic.name().as_bytes())?;
            socket.set_tcp_nodelay(true)?;
            socket.set_read_timeout(Some(TIMEOUT))?;
            socket.set_write_timeout(Some(TIMEOUT))?;
            anyhow::Ok(socket)
        };
        let (listener, client) = (open(route.from)?, open(route.to)?);
        setsockopt(&listener, sockopt::SndBufForce, &SEND_BUFFER)?;
        listener.bind(&SocketAddr::new(route.from.v4(), 0).into())?;
        listener.listen(1)?;
        Ok(Self { client, listener })
    }

    pub fn connect(self) -> io::Result<Connection> {
        self.client.connect_timeout(&self.listener.local_addr()?, TIMEOUT)?;
        Ok(Connection { client: self.client, server: self.listener.accept()?.0 })
    }
}

impl Connection {
    /// Returns once the server has got a request, and has queued a reply of `size` bytes.
    pub fn ask(&self, size: usize) -> io::Result<()> {
        (&self.client).write_all(&REQUEST)?;
        (&self.server).read_exact(&mut [0; REQUEST.len()])?;
        for start in (0..size).step_by(ZEROS.len()) {
            (&self.server).write_all(&ZEROS[..ZEROS.len().min(size - start)])?;
        }
        Ok(())
    }

    pub fn receive(&self, size: usize) -> io::Result<()> {
        let mut buffer = vec![0; size.min(ZEROS.len())];
        for start in (0..size).step_by(ZEROS.len()) {
            (&self.client).read_exact(&mut buffer[..ZEROS.len().min(size - start)])?;
        }
        Ok(())
    }

    /// Closes both ends, and returns how many of the server's segments were lost. By
    /// then the client has reported those that it got twice, which do not count.
    pub fn close(self) -> io::Result<u64> {
        for (from, mut to) in [(&self.server, &self.client), (&self.client, &self.server)] {
            from.shutdown(Shutdown::Write)?;
            match to.read(&mut [0]) {
                Err(error) if !is_timeout(&error) => return Err(error),
                _ => {}
            }
        }
        self.abort()
    }

    /// The same at once, discarding what is unsent.
    pub fn abort(self) -> io::Result<u64> {
        self.server.set_linger(Some(Duration::ZERO))?;
        let info = TcpInfo::of(&self.server)?;
        Ok(info.retransmitted_segments.saturating_sub(info.doubled_segments).into())
    }
}

/// Whether a step gave up because nothing came.
pub fn is_timeout(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut)
}
