//! CNI errors, with the specification's codes.

use std::{
    fmt,
    io::{self, Write},
};

use weir_api::{
    json,
    protocol::{Refusal, RefusalKind},
    store::StoreError,
    text::Printable,
};
use weir_net::NetError;
use weir_wiring::ipam::{Failure, IpamError};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Code(pub u32);

impl Code {
    pub const VERSION: Self = Self(1);
    pub const UNSUPPORTED: Self = Self(2);
    pub const UNKNOWN_CONTAINER: Self = Self(3);
    pub const ENVIRONMENT: Self = Self(4);
    pub const IO: Self = Self(5);
    pub const DECODE: Self = Self(6);
    pub const CONFIG: Self = Self(7);
    pub const HOST_NAMESPACE: Self = Self(8);
    pub const TRY_AGAIN: Self = Self(11);
    pub const UNAVAILABLE: Self = Self(50);
    /// The kernel refused a change.
    pub const KERNEL: Self = Self(100);
    /// The IPAM plugin failed without a CNI error of its own.
    pub const IPAM: Self = Self(101);
    /// The agent could not serve the interface.
    pub const AGENT: Self = Self(102);
    /// CHECK found the attachment changed.
    pub const DRIFT: Self = Self(103);

    /// Whether the cause lies with Weir or the node, and not with the call.
    pub const fn is_weirs_own(self) -> bool {
        matches!(self, Self::IO | Self::KERNEL | Self::AGENT)
    }

    pub fn because(self, message: impl fmt::Display) -> Error {
        Error { code: self, message: message.to_string() }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub code: Code,
    pub message: String,
}

impl Error {
    /// Says what the error is about.
    pub fn about(self, subject: impl fmt::Display) -> Self {
        self.code.because(format_args!("{subject}: {self}"))
    }

    pub fn to_json(&self, cni_version: &str) -> String {
        let message = Printable(&self.message).to_string();
        serde_json::json!({"cniVersion": cni_version, "code": self.code.0, "msg": message})
            .to_string()
    }
}

/// Reports what does not fail the call. Runtimes log a plugin's stderr.
pub fn warn(problem: impl fmt::Display) {
    // A closed stderr must not stop a teardown.
    let _ = writeln!(io::stderr(), "weir: {}", Printable(&problem.to_string()));
}

impl From<json::Error> for Error {
    fn from(error: json::Error) -> Self {
        Code::CONFIG.because(error)
    }
}

impl From<NetError> for Error {
    fn from(error: NetError) -> Self {
        Code::KERNEL.because(error)
    }
}

impl From<StoreError> for Error {
    fn from(error: StoreError) -> Self {
        Code::IO.because(error)
    }
}

impl From<IpamError> for Error {
    fn from(error: IpamError) -> Self {
        match error.failure {
            Failure::Refused { code, .. } => Code(code),
            Failure::TimedOut(_) => Code::TRY_AGAIN,
            _ => Code::IPAM,
        }
        .because(error)
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        match refusal.kind {
            RefusalKind::Invalid => Code::CONFIG.because(refusal),
            _ => Code::AGENT.because(refusal).about("weir-agent"),
        }
    }
}
