//! Names and identifiers, checked once where they enter.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{
    record::NetnsCookie,
    text::{Printable, Quoted},
};

/// A name that breaks its rule. The caller adds the key.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{} is not {expected}", Quoted(.value))]
pub struct NameError {
    value: String,
    expected: &'static str,
}

impl NameError {
    fn new(value: &str, expected: &'static str) -> Self {
        Self { value: value.to_owned(), expected }
    }
}

/// Stores a type as the string that `Display` and `FromStr` agree on.
macro_rules! stored_as_string {
    ($name:ident) => {
        impl TryFrom<String> for $name {
            type Error = NameError;

            fn try_from(text: String) -> Result<Self, NameError> {
                text.parse()
            }
        }

        impl From<$name> for String {
            fn from(name: $name) -> Self {
                name.to_string()
            }
        }
    };
}

macro_rules! checked_name {
    ($(#[$doc:meta])* $name:ident, $valid:expr, $expected:literal) => {
        $(#[$doc])*
        #[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(try_from = "String", into = "String")]
        pub struct $name(String);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl FromStr for $name {
            type Err = NameError;

            fn from_str(text: &str) -> Result<Self, NameError> {
                match $valid(text) {
                    true => Ok(Self(text.to_owned())),
                    false => Err(NameError::new(text, $expected)),
                }
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }

        stored_as_string!($name);
    };
}

/// The CNI specification's rule for container IDs and network names.
fn is_cni_name(text: &str) -> bool {
    text.len() <= 255
        && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
}

/// The kernel's `dev_valid_name`, less control characters and `%`, which the
/// kernel would take for a name template.
fn is_interface_name(text: &str) -> bool {
    (1..=15).contains(&text.len())
        && !matches!(text, "." | "..")
        && !text.chars().any(|c| c.is_whitespace() || c.is_control() || "/:%".contains(c))
}

checked_name!(
    /// The runtime's name for a pod sandbox.
    ContainerId,
    is_cni_name,
    "a container ID: up to 255 letters, digits, '_', '.' and '-', starting with a letter or digit"
);
checked_name!(
    /// The name of a CNI network, or of one in the node config.
    NetworkName,
    is_cni_name,
    "a network name: up to 255 letters, digits, '_', '.' and '-', starting with a letter or digit"
);
checked_name!(
    /// The name of a set of host links in the node config.
    UplinkName,
    is_cni_name,
    "an uplink name: up to 255 letters, digits, '_', '.' and '-', starting with a letter or digit"
);
checked_name!(
    /// A network interface's name.
    IfName,
    is_interface_name,
    "an interface name: 1 to 15 bytes, without '/', ':', '%', white space or control characters"
);

impl ContainerId {
    /// Stands in for the ID of a pod that the agent found running. A DEL or an
    /// ADD knows the namespace too, and so can find the record.
    pub fn adopted(netns: NetnsCookie) -> Self {
        format!("adopted-{}", netns.0).parse().expect("letters, a dash and digits make a name")
    }
}

impl IfName {
    /// Every CRI runtime calls the pod's first interface `eth0`.
    pub fn is_primary(&self) -> bool {
        self.0 == "eth0"
    }
}

/// Names an attachment in files and pins: a digest of its container ID and
/// interface name, so that neither ever becomes part of a path.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct AttachmentId(pub [u8; 16]);

impl AttachmentId {
    pub fn new(container: &ContainerId, interface: &IfName) -> Self {
        let digest = Sha256::digest(format!("{container}/{interface}"));
        Self(std::array::from_fn(|i| digest[i]))
    }
}

impl fmt::Display for AttachmentId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", u128::from_be_bytes(self.0))
    }
}

impl FromStr for AttachmentId {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        u128::from_str_radix(text, 16)
            .map(|number| Self(number.to_be_bytes()))
            .ok()
            .filter(|id| id.to_string() == text)
            .ok_or_else(|| NameError::new(text, "an attachment ID: 32 hexadecimal digits"))
    }
}

stored_as_string!(AttachmentId);

/// An Ethernet address.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Mac(pub [u8; 6]);

impl fmt::Display for Mac {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0.map(|byte| format!("{byte:02x}")).join(":"))
    }
}

impl FromStr for Mac {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        let octet = |part: &str| {
            let two_digits = part.len() == 2 && part.bytes().all(|b| b.is_ascii_hexdigit());
            u8::from_str_radix(part, 16).ok().filter(|_| two_digits)
        };
        (text.split([':', '-']).map(octet).collect::<Option<Vec<u8>>>())
            .and_then(|octets| octets.try_into().ok())
            .map(Self)
            .ok_or_else(|| NameError::new(text, "a MAC address such as 02:00:5e:10:00:01"))
    }
}

stored_as_string!(Mac);

/// A pod's namespace and name, as the runtime gave them. Neither is trusted:
/// `Display` escapes them.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PodName {
    pub namespace: String,
    pub name: String,
}

impl PodName {
    /// The most bytes in either part. Kubernetes allows 253.
    pub const MAX_LEN: usize = 512;
}

impl fmt::Display for PodName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.namespace.as_str() {
            "" => Printable(&self.name).fmt(f),
            namespace => write!(f, "{}/{}", Printable(namespace), Printable(&self.name)),
        }
    }
}

impl FromStr for PodName {
    type Err = NameError;

    /// `NAMESPACE/POD`, or the bare container ID of an attachment that was
    /// added without Kubernetes.
    fn from_str(text: &str) -> Result<Self, NameError> {
        let (namespace, name) = text.split_once('/').unwrap_or(("", text));
        if name.is_empty() || namespace.len().max(name.len()) > Self::MAX_LEN {
            return Err(NameError::new(text, "NAMESPACE/POD"));
        }
        Ok(Self { namespace: namespace.to_owned(), name: name.to_owned() })
    }
}
