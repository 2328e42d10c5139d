//! Talking to the agent, and how long to wait for it. The timeouts are for an agent
//! that is away or silent. One that is working on a request keeps them from running out.

use std::{
    cell::Cell,
    thread,
    time::{Duration, Instant},
};

use serde::de::{DeserializeOwned, IgnoredAny};
use weir_api::{
    client::{self, ClientError},
    names::AttachmentId,
    paths::RunDir,
    protocol::Request,
};

use crate::error::{Code, Result, warn};

const RETRY_EVERY: Duration = Duration::from_millis(25);
const RELEASE_TIMEOUT: Duration = Duration::from_secs(3);

/// How much an ADD depends on the agent.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Need {
    /// The call shows no limit: an agent that is not running is not waited for.
    None,
    /// The pod may start without its limit, but it is worth a short wait.
    Wanted,
    Required,
}

impl Need {
    const fn timeout(self) -> Duration {
        Duration::from_secs(match self {
            Self::None => 1,
            Self::Wanted => 2,
            Self::Required => 10,
        })
    }
}

/// The agent, for one call. Its requests share one budget for waiting.
#[derive(Debug)]
pub struct Agent<'a> {
    run_dir: &'a RunDir,
    waited: Cell<Duration>,
}

impl<'a> Agent<'a> {
    pub fn new(run_dir: &'a RunDir) -> Self {
        Self { run_dir, waited: Duration::ZERO.into() }
    }

    /// `None` if the agent is away and the call can do without it.
    pub fn ask<T: DeserializeOwned>(&self, request: &Request, need: Need) -> Result<Option<T>> {
        let started = Instant::now();
        let timeout = need.timeout().saturating_sub(self.waited.get());
        loop {
            let left = timeout.saturating_sub(started.elapsed());
            let away = match client::call(self.run_dir, request.clone(), left) {
                Ok(reply) => return Ok(Some(reply)),
                Err(ClientError::Refused(refusal)) => return Err(refusal.into()),
                Err(error @ ClientError::Garbled(_)) => return Err(Code::AGENT.because(error)),
                Err(error @ ClientError::Unreachable { .. }) => error,
            };
            if need != Need::None && started.elapsed() + RETRY_EVERY < timeout {
                thread::sleep(RETRY_EVERY);
                continue;
            }
            self.waited.set(self.waited.get() + started.elapsed());
            return match need {
                Need::Required => Err(Code::TRY_AGAIN.because(away)),
                _ => Ok(None),
            };
        }
    }

    /// Asks a question that the call cannot do without.
    pub fn require<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        self.ask(request, Need::Required)
            .map(|reply| reply.expect("a required reply is an error if absent"))
    }

    /// Has the agent serve a record. A pod with no limit is not kept from
    /// starting just because it cannot be counted.
    pub fn apply(&self, id: AttachmentId, need: Need) -> Result<()> {
        match self.ask::<IgnoredAny>(&Request::Apply { id }, need) {
            Ok(None) if need == Need::Wanted => {
                warn("weir-agent does not answer; the limit will hold once it is back");
            }
            // The request holds nothing but an ID, so no refusal is the pod's doing.
            Err(error) if need == Need::None => warn(error),
            other => drop(other?),
        }
        Ok(())
    }

    /// Has the agent let go of an attachment. If it fails, the caller must.
    pub fn release(&self, id: AttachmentId) -> std::result::Result<(), ClientError> {
        // An agent that has just let a long wait run out gets no second one.
        let timeout = RELEASE_TIMEOUT.saturating_sub(self.waited.get()).max(RETRY_EVERY);
        let started = Instant::now();
        (client::call::<IgnoredAny>(self.run_dir, Request::Release { id }, timeout).map(drop))
            .inspect_err(|_| self.waited.set(self.waited.get() + started.elapsed()))
    }

    /// For STATUS, which waits for nothing.
    pub fn probe(&self) -> Result<()> {
        client::call::<IgnoredAny>(self.run_dir, Request::Status, RELEASE_TIMEOUT)
            .map(drop)
            .map_err(|error| Code::UNAVAILABLE.because(error))
    }
}
