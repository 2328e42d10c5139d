//! Timed transfers, added up.

use std::{
    io,
    time::{Duration, Instant},
};

use anyhow::Result;
use weir_tests::traffic::{Connection, Route, Unconnected, is_timeout};

use super::{figures::Part, plan::Row};

#[derive(Debug, Default)]
pub struct Tally {
    /// Infinite for a transfer that was given up.
    pub times_ms: Vec<f64>,
    /// Of the transfers that ended.
    pub bytes: usize,
    /// The time of all transfers.
    pub busy: Duration,
    pub lost: u64,
}

impl Tally {
    /// Returns whether the transfer of `size` bytes ended.
    pub fn time(&mut self, size: usize, transfer: impl FnOnce() -> io::Result<()>) -> Result<bool> {
        let start = Instant::now();
        let outcome = transfer();
        let time = start.elapsed();
        self.busy += time;
        match outcome {
            Ok(()) => {
                self.bytes += size;
                self.times_ms.push(time.as_secs_f64() * 1e3);
                Ok(true)
            }
            Err(error) if is_timeout(&error) => {
                self.times_ms.push(f64::INFINITY);
                Ok(false)
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Times one reply, with the handshake unless there is a connection to use again.
    /// Returns the connection, if the reply came.
    pub fn fetch(
        &mut self,
        route: Route<'_>,
        mut connection: Option<Connection>,
        size: usize,
    ) -> Result<Option<Connection>> {
        let unconnected = connection.is_none().then(|| Unconnected::new(route)).transpose()?;
        let has_ended = self.time(size, || {
            if let Some(unconnected) = unconnected {
                connection = Some(unconnected.connect()?);
            }
            connection.iter().try_for_each(|it| it.ask(size).and_then(|()| it.receive(size)))
        })?;
        if !has_ended && let Some(connection) = connection.take() {
            self.lost += connection.abort()?;
        }
        Ok(connection)
    }

    pub fn close(&mut self, connections: impl IntoIterator<Item = Connection>) -> Result<()> {
        for connection in connections {
            self.lost += connection.close()?;
        }
        Ok(())
    }

    /// Payload over what the limit passes in `time`.
    pub fn goodput(&self, row: &Row, time: Duration) -> f64 {
        self.bytes as f64 * 8.0 / time.as_secs_f64() / row.bits()
    }

    /// The pauses between transfers do not count against the goodput.
    pub fn part(&self, row: &Row) -> Part {
        Part::whole(self.goodput(row, self.busy), &self.times_ms, self.lost)
    }
}
