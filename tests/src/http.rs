//! Enough HTTP to read from servers on the sandbox's loopback.

use std::{
    io::{Read, Write},
    net::TcpStream,
};

use anyhow::{Context, Result, ensure};

use crate::{sandbox, wait::PATIENCE};

#[derive(Debug)]
pub struct Response {
    pub status: u16,
    pub body: String,
}

impl Response {
    /// The body, if the status is 200.
    pub fn success(self) -> Result<String> {
        ensure!(self.status == 200, "HTTP status {}: {}", self.status, self.body.trim());
        Ok(self.body)
    }
}

pub fn get(address: &str, path: &str) -> Result<Response> {
    sandbox::require()?;
    let mut stream = TcpStream::connect(address).with_context(|| format!("reach {address}"))?;
    stream.set_read_timeout(Some(PATIENCE))?;
    // In HTTP/1.0 a body is never chunked, and ends with the connection.
    stream.write_all(format!("GET {path} HTTP/1.0\r\nHost: {address}\r\n\r\n").as_bytes())?;
    let mut reply = String::new();
    stream.read_to_string(&mut reply)?;
    let (head, body) = reply.split_once("\r\n\r\n").context("a reply with no headers")?;
    let status = head.split(' ').nth(1).context("a reply with no status")?.parse()?;
    Ok(Response { status, body: body.to_owned() })
}
