//! The crate's one error: what was being done, and what the kernel said.

use std::{fmt, io};

use nix::errno::Errno;

pub type Result<T> = std::result::Result<T, NetError>;

#[derive(Debug)]
pub struct NetError {
    action: String,
    cause: io::Error,
    /// The kernel's own explanation, from netlink's extended ACK.
    detail: Option<String>,
}

impl NetError {
    /// `action` completes the sentence "cannot ...".
    pub fn new(action: impl fmt::Display, cause: impl Into<io::Error>) -> Self {
        Self { action: action.to_string(), cause: cause.into(), detail: None }
    }

    pub(crate) fn with_detail(self, detail: Option<String>) -> Self {
        Self { detail, ..self }
    }

    pub fn is(&self, errno: Errno) -> bool {
        self.cause.raw_os_error() == Some(errno as i32)
    }
}

impl fmt::Display for NetError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cannot {}: {}", self.action, self.cause)?;
        self.detail.iter().try_for_each(|detail| write!(f, ": {detail}"))
    }
}

impl std::error::Error for NetError {}

/// A change that fails with one of the `harmless` errors was not needed.
pub(crate) fn unless(harmless: &[Errno], result: Result<impl Sized>) -> Result<()> {
    match result {
        Err(error) if !harmless.iter().any(|errno| error.is(*errno)) => Err(error),
        _ => Ok(()),
    }
}
