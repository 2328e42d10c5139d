//! One CNI call, from its input to its output.

mod check;
mod del;
mod gc;

use std::io::Read;

use serde_json::json;
use weir_api::{
    bond::BondMode,
    lease::{IpamPlugin, Lease},
};

use crate::{
    agent::Agent,
    attach,
    config::{self, Config, Document, OnAgentDown, Wiring, bond::Datapath},
    env::{Environment, Key, Verb},
    error::{Code, Result},
    ipam,
    version::Version,
};

/// A call with a valid config.
#[derive(Debug)]
pub struct Call<'a> {
    pub environment: &'a Environment,
    pub document: &'a Document<'a>,
    pub config: Config,
}

impl Call<'_> {
    fn ipam(&self) -> Result<Option<IpamPlugin>> {
        let find = |config| ipam::find(self.environment, config, self.document.text);
        self.config.ipam.as_ref().map(find).transpose()
    }

    pub fn lease(&self, key: &Key) -> Result<Option<Lease>> {
        Ok(self.ipam()?.map(|plugin| ipam::lease(key, plugin)))
    }

    /// Whether the config alone says that ADD fails without the agent.
    pub fn requires_agent(&self) -> bool {
        let in_ebpf = match &self.config.wiring {
            Wiring::Chained | Wiring::Routed(_) => false,
            Wiring::Bonded(bond, _) => match bond.datapath {
                Datapath::Ebpf => true,
                // The kernel's driver takes `balance-xor`, where there is one.
                Datapath::Auto => bond.options.mode == BondMode::ActiveBackup,
                Datapath::Kernel => false,
            },
            Wiring::Uplink(..) => true,
        };
        in_ebpf || self.config.on_agent_down == OnAgentDown::Deny
    }

    fn since(&self, first: Version, verb: &str) -> Result<&Self> {
        let (version, first_name) = (self.config.version, first.as_str());
        if version >= first {
            return Ok(self);
        }
        Err(Code::VERSION.because(format_args!(
            "cniVersion: \"{}\" has no {verb}; use {first_name} or later",
            version.as_str()
        )))
    }
}

/// Returns what to print: perhaps a result, or else an error.
pub fn run(
    environment: &Environment,
    input: impl Read,
) -> std::result::Result<Option<String>, String> {
    let verb = environment.verb().map_err(|error| error.to_json(Version::LATEST.as_str()))?;
    let text = config::read(input);
    let document = text.as_deref().map_err(Clone::clone).and_then(Document::parse);
    let version = (document.as_ref().ok())
        .and_then(|document| document.version().ok())
        .unwrap_or(Version::LATEST);
    let with_call = |work: fn(&Call<'_>) -> Result<Option<String>>| {
        let document = document.as_ref().map_err(Clone::clone)?;
        work(&Call { environment, document, config: document.config()? })
    };
    let outcome = match verb {
        Verb::Version => Ok(Some(versions(document.as_ref().ok()))),
        Verb::Del => del::del(environment, document.clone()).map(|()| None),
        Verb::Add => with_call(|call| attach::add(call).map(Some)),
        Verb::Check => with_call(|it| check::check(it.since(Version::V0_4_0, "CHECK")?).and(NONE)),
        Verb::Gc => with_call(|it| gc::gc(it.since(Version::V1_1_0, "GC")?).and(NONE)),
        Verb::Status => with_call(|it| status(it.since(Version::V1_1_0, "STATUS")?).and(NONE)),
    };
    outcome.map_err(|error| error.to_json(version.as_str()))
}

const NONE: Result<Option<String>> = Ok(None);

fn versions(document: Option<&Document<'_>>) -> String {
    let asked = document.and_then(|it| it.root.get("cniVersion")?.parse::<Version>().ok());
    let version = asked.unwrap_or(Version::LATEST).as_str();
    json!({"cniVersion": version, "supportedVersions": Version::names()}).to_string()
}

/// A runtime stops starting pods while STATUS fails, so it fails only when ADD
/// would.
fn status(call: &Call<'_>) -> Result<()> {
    if call.requires_agent() {
        Agent::new(&call.config.run_dir).probe()?;
    }
    if let Some(plugin) = call.ipam()? {
        weir_wiring::ipam::run(&plugin, "STATUS", &[])?;
    }
    Ok(())
}
