//! `weir-agent install`: puts the plugin and its conflist entry on this node.

mod clear;
pub mod cni_config_watcher;
pub mod helm_hook;
pub mod uninstall;

use std::{
    env,
    path::{self, Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use weir_api::{
    node_config::{Mode, NodeConfig},
    store,
};
use weir_bpf::Features;
use weir_install::{
    DEFAULT_BIN_DIR, DEFAULT_CONF_DIR, InstallError, PLUGIN, Setup,
    binary::{self, Alias, Placed},
    conf_dir::{self, Ensured},
    conflist::Stock,
    restore,
};

use crate::dirs::Dirs;

const RELEASE: &str = env!("CARGO_PKG_VERSION");

#[derive(Debug, clap::Args)]
pub struct InstallArgs {
    #[command(flatten)]
    cni: CniDirs,
    /// Also answer to this name: bandwidth or bond. Another package's file is set aside.
    #[arg(long = "alias", value_name = "NAME")]
    aliases: Vec<Alias>,
    /// Leave a stock bandwidth entry to the running agent, which knows the Node's mode
    #[arg(long)]
    defer_takeover: bool,
    /// The node config. In observe mode, a stock bandwidth entry stays.
    #[arg(long, env = "WEIR_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    dirs: Dirs,
}

/// The container runtime's folders.
#[derive(Debug, clap::Args)]
struct CniDirs {
    /// A folder where the runtime looks for plugins; repeat it for several [default: /opt/cni/bin]
    #[arg(long = "cni-bin-dir", value_name = "DIR")]
    bin_dirs: Vec<PathBuf>,
    /// The runtime's folder of network configs [default: /etc/cni/net.d]
    #[arg(long = "cni-conf-dir", value_name = "DIR")]
    conf_dir: Option<PathBuf>,
    /// Leave the network configs alone
    #[arg(long)]
    no_conflist: bool,
}

impl CniDirs {
    /// Each folder from its flag, or else from `recorded`, or else the default.
    fn resolve(&self, recorded: Option<Setup>) -> Result<Setup> {
        let mut setup = recorded.unwrap_or_else(|| Setup {
            release: RELEASE.to_owned(),
            bin_dirs: vec![DEFAULT_BIN_DIR.into()],
            aliases: Vec::new(),
            conf_dir: Some(DEFAULT_CONF_DIR.into()),
        });
        if !self.bin_dirs.is_empty() {
            setup.bin_dirs = self.bin_dirs.iter().map(path::absolute).collect::<Result<_, _>>()?;
        }
        let conf_dir = self.conf_dir.as_ref().map(path::absolute).transpose()?;
        setup.conf_dir = conf_dir.or(setup.conf_dir).filter(|_| !self.no_conflist);
        Ok(setup)
    }
}

pub fn install(args: &InstallArgs) -> Result<()> {
    let mut setup = Setup { aliases: args.aliases.clone(), ..args.cni.resolve(None)? };
    let stock = if args.defer_takeover { Stock::Undecided } else { configured_stock(args)? };
    if setup.conf_dir.is_some() {
        Features::probe().context("Weir cannot run on this node, and nothing was installed")?;
    }
    let source = plugin_source()?;
    setup.bin_dirs.retain(|dir| place_plugin(&source, dir, &args.aliases));
    ensure!(!setup.bin_dirs.is_empty(), "the plugin could not be installed in any folder");
    // Before the conflist changes, so that `uninstall` can always find it.
    if let Err(error) = setup.save(&args.dirs.state_dir) {
        eprintln!("warning: a running agent will not keep this installation in place: {error}");
    }

    let Some(dir) = &setup.conf_dir else { return Ok(()) };
    match conf_dir::ensure(dir, stock) {
        Ok(Ensured::Written(path)) => println!("{}: added Weir's entry", path.display()),
        Ok(Ensured::Present(path)) => println!("{}: has Weir's entry", path.display()),
        Ok(Ensured::NoConfig) => println!(
            "{}: no network config yet; a running agent adds its entry when there is one",
            dir.display()
        ),
        Err(error @ InstallError::Embedded { .. }) => {
            eprintln!("warning: {error}");
            return Ok(());
        }
        // The agent can still adopt pods, and tries the file again.
        Err(error) if args.defer_takeover => eprintln!("warning: {error}"),
        Err(error) => return Err(error.into()),
    }
    if let Ok(Some(active)) = weir_install::inspect(dir)
        && active.is_generated
        && !restore::users(dir)?.contains(&active.path)
    {
        println!("{}: calls Weir once Multus has been restarted", active.path.display());
    }
    Ok(())
}

/// Says what happened, and returns whether `dir` now has the plugin.
fn place_plugin(source: &Path, dir: &Path, aliases: &[Alias]) -> bool {
    let path = dir.join(PLUGIN);
    let placed = binary::install(source, dir, aliases);
    match &placed {
        Ok(Placed::Written) => println!("{}: installed", path.display()),
        Ok(Placed::Present) => println!("{}: up to date", path.display()),
        Err(error) => eprintln!("warning: {error}"),
    }
    placed.is_ok()
}

/// The plugin that was built with this agent.
fn plugin_source() -> Result<PathBuf> {
    Ok(env::current_exe().context("cannot find the agent's own file")?.with_file_name(PLUGIN))
}

fn configured_stock(args: &InstallArgs) -> Result<Stock> {
    let read = |path: &PathBuf| {
        let parse = || {
            let bytes = store::read_bounded(path)?;
            NodeConfig::parse(weir_api::text::decode(&bytes)?).map_err(anyhow::Error::msg)
        };
        parse().with_context(|| format!("cannot use the node config {}", path.display()))
    };
    let config = args.config.as_ref().map(read).transpose()?.unwrap_or_default();
    Ok(stock_in(config.mode, &config))
}

/// Weir replaces the stock plugin only where it does that plugin's work.
fn stock_in(mode: Mode, config: &NodeConfig) -> Stock {
    if mode == Mode::Enforce && config.standard_annotations { Stock::Replace } else { Stock::Keep }
}
