//! The network config on standard input. Parsing touches nothing, so a bad
//! config changes nothing.

pub mod bond;
pub mod limits;

use std::{io::Read, path::PathBuf};

use weir_api::{
    bond::VlanId,
    bond_keys::read_mtu,
    json::{self, Object, Value},
    names::{Mac, NetworkName, UplinkName},
    paths::{DEFAULT_RUN_DIR, RunDir},
    text::{self, Quoted},
};

use self::{bond::BondConfig, limits::Limits};
use crate::{
    error::{Code, Result, warn},
    version::Version,
};

/// Kubernetes allows a pod 256 KiB of annotations, which JSON can swell sixfold.
pub const MAX_BYTES: usize = 2 << 20;
const DEFAULT_IPAM_TIMEOUT_SECONDS: u32 = 60;

/// Reads a config, without its byte order mark.
pub fn read(input: impl Read) -> Result<String> {
    let mut bytes = Vec::new();
    (input.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
        .map_err(|error| Code::IO.because(error).about("cannot read the config"))?;
    if bytes.len() > MAX_BYTES {
        return Err(Code::DECODE.because(format_args!("the config is over {MAX_BYTES} bytes")));
    }
    Ok(decode("the config", &bytes))
}

/// JSON from the runtime or from another plugin, which a warning calls `subject`.
pub fn decode(subject: &str, bytes: &[u8]) -> String {
    let (text, replaced) = text::decode_json(bytes);
    if let Some(problem) = replaced {
        warn(format_args!("{subject}: {problem}, which is read as U+FFFD"));
    }
    text.into_owned()
}

/// The plugin that Weir stands in for, by the config's `type`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Weir,
    Bandwidth,
    Bond,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum OnAgentDown {
    #[default]
    Allow,
    Deny,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct IpamConfig {
    /// The plugin's file name.
    pub plugin: String,
    pub timeout_seconds: u32,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Wiring {
    Chained,
    Routed(Interface),
    Bonded(Box<BondConfig>, Interface),
    Uplink(UplinkName, Option<VlanId>, Interface),
}

/// What a config asks of an interface that Weir makes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Interface {
    pub mtu: Option<u32>,
    pub mac: Option<Mac>,
}

/// A config that is known to be a JSON object. DEL, which has to work with a
/// bad config, takes from it what it can.
#[derive(Debug, Clone, Default)]
pub struct Document<'a> {
    pub text: &'a str,
    pub root: Object<'a>,
}

/// A config that is valid throughout.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Config {
    pub version: Version,
    pub name: NetworkName,
    pub role: Role,
    pub run_dir: RunDir,
    pub on_agent_down: OnAgentDown,
    pub limits: Limits,
    pub wiring: Wiring,
    /// Absent for a chained attachment.
    pub ipam: Option<IpamConfig>,
}

impl Config {
    pub fn parse(text: &str) -> Result<Self> {
        Document::parse(text)?.config()
    }
}

impl<'a> Document<'a> {
    pub fn parse(text: &'a str) -> Result<Self> {
        let root = Object::parse(text)
            .map_err(|error| Code::DECODE.because(error).about("cannot decode the config"))?;
        Ok(Self { text, root })
    }

    pub fn config(&self) -> Result<Config> {
        let (version, ipam) = (self.version()?, self.ipam()?);
        let policies = [("allow", OnAgentDown::Allow), ("deny", OnAgentDown::Deny)];
        let on_agent_down = self.root.read("onAgentDown", |value| value.choice(&policies))?;
        self.ipam_timeout()?;
        self.root.read("prevResult", Value::object)?;
        let wiring = self.wiring(ipam.is_some())?;
        Ok(Config {
            version,
            name: self.root.required("name")?.parse()?,
            role: self.role(),
            run_dir: self.run_dir()?,
            on_agent_down: on_agent_down.unwrap_or_default(),
            limits: Limits::parse(&self.root)?,
            ipam: ipam.filter(|_| wiring != Wiring::Chained),
            wiring,
        })
    }

    pub fn version(&self) -> Result<Version> {
        let version = self.root.read("cniVersion", Value::parse);
        Ok(version.map_err(|error| Code::VERSION.because(error))?.unwrap_or_default())
    }

    fn own_type(&self) -> String {
        self.root.get("type").map(|value| value.scalar()).unwrap_or_default()
    }

    pub fn role(&self) -> Role {
        match self.own_type().to_ascii_lowercase().as_str() {
            "bandwidth" => Role::Bandwidth,
            "bond" => Role::Bond,
            _ => Role::Weir,
        }
    }

    pub fn run_dir(&self) -> Result<RunDir> {
        let path = self.root.read("runDir", |value| match PathBuf::from(value.text()?) {
            path if path.is_absolute() => Ok(path),
            _ => Err(value.is_not("an absolute path")),
        })?;
        Ok(RunDir(path.unwrap_or_else(|| DEFAULT_RUN_DIR.into())))
    }

    pub fn prev_result(&self) -> Option<Value<'a>> {
        self.root.get("prevResult")
    }

    pub fn ipam_timeout(&self) -> Result<u32> {
        let seconds = self.root.read("ipamTimeout", |value| value.number(1..=600))?;
        Ok(seconds.unwrap_or(DEFAULT_IPAM_TIMEOUT_SECONDS))
    }

    /// `ipam` without a `type` means none.
    pub fn ipam(&self) -> Result<Option<IpamConfig>> {
        if self.role() == Role::Bandwidth {
            return Ok(None);
        }
        let Some(value) = self.root.object("ipam")?.get("type") else { return Ok(None) };
        let plugin = value.text()?;
        if plugin.is_empty() {
            return Ok(None);
        }
        // Weir would delegate to itself without end.
        let ourselves = ["weir", "bond", "bandwidth", &self.own_type()].contains(&plugin.as_str());
        if ourselves || plugin.contains(['/', '\0']) {
            return Err(value.is_not("the file name of an IPAM plugin, such as host-local").into());
        }
        let timeout_seconds = self.ipam_timeout().unwrap_or(DEFAULT_IPAM_TIMEOUT_SECONDS);
        Ok(Some(IpamConfig { plugin, timeout_seconds }))
    }

    /// Whether ADD could have made links with this config, valid or not.
    pub fn may_wire(&self) -> bool {
        let has = |key| self.root.get(key).is_some();
        self.role() != Role::Bandwidth
            && (has("links") || has("uplink") || !matches!(self.ipam(), Ok(None)))
    }

    fn wiring(&self, has_ipam: bool) -> Result<Wiring> {
        let (root, role) = (&self.root, self.role());
        if role == Role::Bandwidth {
            return Ok(Wiring::Chained);
        }
        let interface = || json::Result::Ok(Interface { mtu: read_mtu(root)?, mac: self.mac()? });
        if let Some(uplink) = root.get("uplink") {
            if root.get("links").is_some() {
                return Err(uplink.error("cannot be combined with links").into());
            }
            let vlan = root.read("vlan", VlanId::read)?.flatten();
            return Ok(Wiring::Uplink(uplink.parse()?, vlan, interface()?));
        }
        // bond-cni ignores the key, so a config for it may well have one.
        if let Some(vlan) = root.get("vlan").filter(|_| role == Role::Weir) {
            return Err(vlan
                .error(format_args!("{} needs an uplink", Quoted(&vlan.scalar())))
                .into());
        }
        if role == Role::Bond || root.get("links").is_some() {
            return Ok(Wiring::Bonded(Box::new(BondConfig::parse(root)?), interface()?));
        }
        if !has_ipam || self.prev_result().is_some() {
            return Ok(Wiring::Chained);
        }
        if root.read("ipMasq", Value::flag)? == Some(true) {
            return Err(Code::UNSUPPORTED
                .because("ipMasq: true is not supported; chain weir behind ptp to masquerade"));
        }
        Ok(Wiring::Routed(interface()?))
    }

    /// The `mac` capability.
    fn mac(&self) -> json::Result<Option<Mac>> {
        let value = self.root.object("runtimeConfig")?.get("mac");
        let unicast = |value: Value<'_>| match value.parse()? {
            Mac(octets) if octets[0] & 1 == 0 && octets != [0; 6] => Ok(Mac(octets)),
            _ => Err(value.is_not("a unicast MAC address")),
        };
        value.filter(|value| !value.scalar().is_empty()).map(unicast).transpose()
    }
}
