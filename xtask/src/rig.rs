//! Building the rig's programs and running them, on this kernel or another.

use std::{fmt, fs, path::Path, process::Command, str::FromStr};

use anyhow::Result;
use clap::ValueEnum;

use crate::{
    package, setup,
    shell::{Run, as_root, cargo, step, target_dir},
    vm::{Clock, Kernel, Nics, Vm},
};

/// Tells the rig where it runs.
pub const STAGE: &str = "WEIR_TEST_STAGE";

pub const PROGRAMS: [&str; 3] = ["weir", "weir-agent", "weirctl"];
/// The plugin of `kubectl`, which no node needs.
pub const KUBECTL_PLUGIN: &str = "kubectl-weir";
/// An end-to-end test runs it.
const DEMO: &str = "weir-demo";

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Profile {
    Dev,
    Release,
    /// The same with link-time optimisation, which makes smaller programs
    Lto,
}

impl Profile {
    /// Builds Weir and the rig's program `name`, and returns that program's path.
    pub fn build(self, name: &str) -> Result<String> {
        setup::rig()?;
        step(format_args!("Building Weir ({})", self.dir()));
        let mut build = self.cargo();
        if self == Self::Release {
            // As it is shipped, so that one build serves the tests and the packages.
            package::link_statically(&mut build);
        }
        build.args(["--bin", name, "--bin", DEMO]).run()?;
        Ok(target_dir().join(self.dir()).join(name).to_string_lossy().into_owned())
    }

    /// The command that builds Weir's programs.
    pub fn cargo(self) -> Command {
        // Always the whole workspace: another choice of packages would change
        // the dependencies' features, and rebuild them. Naming the programs
        // spares this one.
        let mut build = cargo("build --workspace");
        if self != Self::Dev {
            build.args(["--profile", self.dir()]);
        }
        build.args(PROGRAMS.iter().chain([&KUBECTL_PLUGIN]).map(|name| format!("--bin={name}")));
        build
    }

    /// Its folder in the target folder.
    pub const fn dir(self) -> &'static str {
        match self {
            Self::Dev => "debug",
            Self::Release => "release",
            Self::Lto => "lto",
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Machine {
    Host,
    Vm(Kernel),
}

impl Machine {
    /// Runs `command` as root, and tells whether it succeeded. It may write to
    /// the folder `out`.
    pub fn run(self, command: &[String], vars: &[(&str, String)], out: &Path) -> Result<bool> {
        self.run_with((Nics::None, Clock::Real), command, vars, out)
    }

    /// The same, giving a virtual machine NICs and a clock.
    pub fn run_with(
        self,
        (nics, clock): (Nics, Clock),
        command: &[String],
        vars: &[(&str, String)],
        out: &Path,
    ) -> Result<bool> {
        fs::create_dir_all(out)?;
        Ok(match self {
            Self::Host => as_root(&command[0], vars).args(&command[1..]).status()?.success(),
            Self::Vm(kernel) => {
                Vm::prepare(kernel)?.with(nics, clock).run(command, vars, out)? == 0
            }
        })
    }
}

impl FromStr for Machine {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "host" => Ok(Self::Host),
            _ => (Kernel::from_str(name, false).map(Self::Vm))
                .map_err(|_| format!("{name:?} is not host, 6.12 or 6.1")),
        }
    }
}

impl fmt::Display for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => f.write_str("host"),
            Self::Vm(kernel) => kernel.fmt(f),
        }
    }
}
