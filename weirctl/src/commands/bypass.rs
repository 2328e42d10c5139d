//! `weirctl bypass`

use std::time::Duration;

use anyhow::{Context as _, Result};
use serde::Serialize;
use weir_api::{client, protocol::Request};
use weir_bpf::pins::BypassSwitch;

use crate::{Context, agent};

/// This is the command for an incident, so a hung agent gets little time.
const TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug, clap::Args)]
pub struct Args {
    #[arg(value_enum, ignore_case = true)]
    state: State,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum State {
    /// Lift every limit. Counters and bonds carry on.
    On,
    /// Enforce limits again
    Off,
}

#[derive(Serialize)]
struct Done {
    bypass: bool,
    via: Via,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Via {
    Agent,
    Map,
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let on = args.state == State::On;
    let via = match client::call(&context.agent.run_dir, Request::Bypass { on }, TIMEOUT) {
        Ok(()) => Via::Agent,
        Err(error) if !nix::unistd::geteuid().is_root() => return Err(agent::explain(error)),
        Err(error) => {
            (BypassSwitch::open(&context.agent.bpf_dir()).and_then(|mut switch| switch.set(on)))
                .with_context(|| format!("{error}; nor can bypass be set without it"))?;
            context.out.note(&format!("{error}; wrote the pinned map instead"));
            Via::Map
        }
    };
    let line = match args.state {
        State::On => "Bypass is on: every limit on this node is lifted until `weirctl bypass off`.",
        State::Off => "Bypass is off: limits hold again.",
    };
    context.out.show(&Done { bypass: on, via }, || vec![line.to_owned()])
}
