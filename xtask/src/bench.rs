//! `cargo xtask bench` and `demo`. Both are programs of the rig; this builds
//! them and runs them in the right place.

use std::{
    process::{Command, ExitCode},
    str::FromStr,
};

use anyhow::{Context, Result, anyhow, ensure};

use crate::{
    rig::{Machine, Profile, STAGE},
    setup,
    shell::{Run, as_root, step, target_dir},
    test::cluster,
    vm::{Clock, Nics},
};

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub struct Args {
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    words: Vec<String>,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let needs_cluster = args.words.iter().any(|word| word == "kubernetes");
    let is_for_host = needs_cluster || args.words.iter().any(|word| word == "scale");
    let mut kernels = if is_for_host { "host" } else { "host,6.12" };
    let (mut profile, mut rest) = (Profile::Release, Vec::new());
    let mut clock = Clock::Real;
    let mut words = args.words.iter();
    while let Some(word) = words.next() {
        match word.split_once('=').unwrap_or((word, "")) {
            ("--kernel", "") => kernels = words.next().context("--kernel needs a value")?,
            ("--kernel", value) => kernels = value,
            ("--icount", "") => clock = Clock::Instructions,
            ("--dev", "") => profile = Profile::Dev,
            _ => rest.push(word.clone()),
        }
    }
    let machines = kernels.split(',').map(Machine::from_str).collect::<Result<Vec<_>, _>>();
    let machines = machines.map_err(|error| anyhow!("--kernel: {error}"))?;
    if rest.is_empty() || rest.iter().any(|word| ["-h", "--help", "help"].contains(&&**word)) {
        let status = Command::new(Profile::Dev.build("weir-bench")?).args(rest).status()?;
        return Ok(u8::from(!status.success()).into());
    }

    ensure!(
        !needs_cluster || machines == [Machine::Host],
        "--kernel: the cluster runs only on host"
    );
    ensure!(
        clock == Clock::Real || !machines.contains(&Machine::Host),
        "--icount: it is for a virtual machine; give --kernel 6.12 or 6.1"
    );
    if rest.iter().any(|word| word == "apps") {
        setup::quic()?;
    }
    if needs_cluster {
        // The tests can do without it, and this benchmark cannot.
        cluster::kubernetes()?;
    }
    let path = needs_cluster.then(cluster::tools).transpose()?;
    rest.insert(0, profile.build("weir-bench")?);
    let (out, mut all_met) = (target_dir().join("bench"), true);
    for machine in machines {
        step(format_args!("Measuring on the kernel: {machine}"));
        let mut vars =
            vec![(STAGE, machine.to_string()), ("WEIR_BENCH_OUT", out.display().to_string())];
        vars.extend(path.clone().map(|path| ("PATH", path)));
        vars.extend((clock == Clock::Instructions).then(|| ("WEIR_BENCH_ICOUNT", "1".to_owned())));
        all_met &= machine.run_with((nics(&args.words), clock), &rest, &vars, &out)?;
    }
    Ok(u8::from(!all_met).into())
}

/// Only the part `standby` of `failover` needs any.
fn nics(words: &[String]) -> Nics {
    let has = |text| words.iter().any(|word| word.contains(text));
    if has("failover") && (has("standby") || !has("--parts")) { Nics::Hubs } else { Nics::None }
}

pub fn demo() -> Result<()> {
    // The work is done in the kernel, so the quicker build shows the same.
    as_root(Profile::Dev.build("weir-demo")?, &[]).run()
}
