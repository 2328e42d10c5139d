//! The agent's socket: one line of JSON in, one line out.
//!
//! While the agent works on a request of the CNI plugin, it sends a space now and
//! then, ahead of the reply. So a caller's timeout runs out only on a silent agent.

use serde::{Deserialize, Serialize};

use crate::{
    bond::VlanId,
    bond_status::BondTarget,
    names::{AttachmentId, IfName, PodName, UplinkName},
    rate::{Limit, PerDirection},
    sharing::ShareTerms,
    text::Quoted,
};

pub const VERSION: u32 = 1;
/// The longest request, with its newline.
pub const MAX_REQUEST_BYTES: u64 = 512 << 10;
/// The longest reply. A list of 4,096 attachments takes about 4 MiB.
pub const MAX_REPLY_BYTES: u64 = 64 << 20;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Envelope {
    pub version: u32,
    #[serde(flatten)]
    pub request: Request,
}

impl Envelope {
    /// Reads a request line, with its newline.
    pub fn parse(line: &[u8]) -> Result<Request, Refusal> {
        #[derive(Deserialize)]
        struct Header {
            version: u32,
        }

        let invalid = |message: String| RefusalKind::Invalid.because(message);
        let garbled = |error: serde_json::Error| {
            invalid(format!("cannot understand the request: {}", Quoted(&error.to_string())))
        };
        if line.len() as u64 > MAX_REQUEST_BYTES {
            return Err(invalid(format!("the request is longer than {MAX_REQUEST_BYTES} bytes")));
        }
        match serde_json::from_slice(line).map_err(garbled)? {
            Header { version: VERSION } => {
                Ok(serde_json::from_slice::<Self>(line).map_err(garbled)?.request)
            }
            Header { version } => Err(invalid(format!(
                "protocol version {version} is unknown; this agent speaks {VERSION}"
            ))),
        }
    }
}

/// Each variant names what its [`Reply`] holds.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(tag = "op", rename_all = "camelCase", rename_all_fields = "camelCase")]
#[strum(serialize_all = "snake_case")]
pub enum Request {
    /// Read this record again and make the kernel match it. Holds an
    /// [`crate::status::AttachmentStatus`]; fails if the interface cannot be
    /// served. A limit that is not enforced is no failure: the status says why.
    Apply { id: AttachmentId },
    /// Remove everything that the agent put on this attachment, and leave it
    /// alone until the next `Apply`. Holds `()`.
    Release { id: AttachmentId },
    /// Holds a [`crate::status::NodeStatus`].
    Status,
    /// Holds a [`crate::status::Listing`].
    List,
    /// A direction that is `None` stays as it is. Holds the
    /// [`crate::status::AttachmentStatus`] of each interface changed.
    Set { target: Target, limits: PerDirection<Option<Limit>> },
    /// `Set`, with a class or guarantees as well. It holds the same.
    SetShare { target: Target, limits: PerDirection<Option<Limit>>, share: ShareTerms },
    /// `SetShare`, for so many seconds. What was set before then holds again.
    SetFor { target: Target, limits: PerDirection<Option<Limit>>, share: ShareTerms, seconds: u32 },
    /// Holds a [`crate::pool_status::PoolListing`].
    Pools,
    /// Holds the same as `Set`.
    Unset { target: Target },
    /// Holds `()`.
    Bypass { on: bool },
    /// Holds a [`crate::bond_status::BondListing`].
    Bonds,
    /// Make `to` the active link, or else the best standby. Holds the
    /// [`crate::bond_status::BondListing`] of the bonds that it was about.
    Failover { target: BondTarget, to: Option<String> },
    /// Use `link` only while no other is up. Holds the same as `Failover`.
    Drain { target: BondTarget, link: String },
    /// Holds the same.
    Undrain { target: BondTarget, link: String },
    /// May a pod of this namespace use this uplink and VLAN? Holds an
    /// [`UplinkGrant`].
    Uplink { uplink: UplinkName, vlan: Option<VlanId>, namespace: String },
    /// Which interfaces does the pod's `weir/interfaces` ask for? Without
    /// `annotation`, the agent takes it from the API server. Holds a list of
    /// [`crate::interfaces::ExtraInterface`].
    Interfaces { pod: Option<PodName>, pod_uid: Option<String>, annotation: Option<String> },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct UplinkGrant {
    /// The largest MTU that every link of the uplink carries.
    pub mtu: u32,
}

/// Interfaces of one pod.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Target {
    pub pod: PodName,
    pub interface: Option<IfName>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Reply<T> {
    Ok(T),
    Error(Refusal),
}

/// Why the agent did not do what was asked.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub kind: RefusalKind,
    pub message: String,
}

impl Refusal {
    /// The agent tried and failed. The message includes the error's causes.
    pub fn failed(error: impl std::fmt::Display) -> Self {
        RefusalKind::Failed.because(format!("{error:#}"))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum RefusalKind {
    /// The request, or the config behind it, is wrong or not allowed.
    Invalid,
    /// There is no such attachment, pod or link.
    Unknown,
    /// The agent tried and failed.
    #[serde(other)]
    Failed,
}

impl RefusalKind {
    pub fn because(self, message: impl Into<String>) -> Refusal {
        Refusal { kind: self, message: message.into() }
    }
}
