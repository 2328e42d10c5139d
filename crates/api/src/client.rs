//! Calling the agent.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    os::{fd::OwnedFd, unix::net::UnixStream},
    path::{Path, PathBuf},
    time::Duration,
};

use serde::de::DeserializeOwned;
use socket2::{Domain, SockAddr, Socket, Type};

use crate::{
    paths::RunDir,
    protocol::{Envelope, MAX_REPLY_BYTES, Refusal, Reply, Request, VERSION},
};

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    /// The agent is not running, died during the call, or took too long.
    #[error("weir-agent does not answer at {}: {cause}", socket.display())]
    Unreachable { socket: PathBuf, cause: io::Error },
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("cannot understand weir-agent's reply: {0}")]
    Garbled(serde_json::Error),
}

/// Sends one request and waits for the reply, unless the agent is silent for
/// `timeout`. It does not retry.
pub fn call<T: DeserializeOwned>(
    run_dir: &RunDir,
    request: Request,
    timeout: Duration,
) -> Result<T, ClientError> {
    let socket = run_dir.socket();
    let line = exchange(&socket, request, timeout)
        .map_err(|cause| ClientError::Unreachable { socket, cause })?;
    match serde_json::from_slice(&line).map_err(ClientError::Garbled)? {
        Reply::Ok(value) => Ok(value),
        Reply::Error(refusal) => Err(refusal.into()),
    }
}

fn exchange(path: &Path, request: Request, timeout: Duration) -> io::Result<Vec<u8>> {
    // A zero timeout would mean none.
    let timeout = timeout.max(Duration::from_millis(1));
    let talk = || {
        // The timeouts go on first: connecting blocks once a stopped agent's
        // backlog is full.
        let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
        socket.set_write_timeout(Some(timeout))?;
        socket.set_read_timeout(Some(timeout))?;
        socket.connect(&SockAddr::unix(path)?)?;
        let mut stream = UnixStream::from(OwnedFd::from(socket));

        let mut line = serde_json::to_vec(&Envelope { version: VERSION, request })?;
        line.push(b'\n');
        stream.write_all(&line)?;
        line.clear();
        BufReader::new(stream.take(MAX_REPLY_BYTES)).read_until(b'\n', &mut line)?;
        match line.last() {
            Some(b'\n') => Ok(line),
            _ => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "it closed the connection")),
        }
    };
    talk().map_err(|error| match error.kind() {
        io::ErrorKind::WouldBlock => {
            io::Error::new(io::ErrorKind::TimedOut, format!("no reply in {timeout:.1?}"))
        }
        _ => error,
    })
}
