//! Follows `docs/tutorial.md` on an empty cluster, which it leaves empty.

use std::{
    env, fs,
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
    process::Command,
    time::Instant,
};

use weir_tests::{
    prelude::*,
    process::search_path,
    sandbox::scratch,
    transcript::{self, Step},
};

use super::release::Release;
use crate::{examples, packages::packaged};

const PAGE: &str = include_str!("../../../docs/tutorial.md");
/// Commands that change nothing. A reader runs one again until the cluster has caught up.
const LOOKS: [&str; 4] = ["kubectl weir ", "promtool query ", "weirctl link", "weirctl status"];

/// The page's commands. No other kind of block may escape the tests unnoticed.
pub fn steps() -> Result<Vec<Step>> {
    let mut steps = Vec::new();
    for block in transcript::blocks(PAGE)? {
        match block.language {
            "console" => steps.extend(transcript::steps(block.text)?),
            // What a reader does to get a cluster, which the rig has done.
            "sh" if steps.is_empty() => {}
            "yaml" => examples::ensure_one_has(block.text)?,
            "text" => {}
            other => bail!("the tests would not run this block of {other:?}:\n{}", block.text),
        }
    }
    Ok(steps)
}

pub fn every_command_prints_what_the_page_shows(release: &Release) -> Result<()> {
    let checkout = make_checkout()?;
    let mut background = Vec::new();
    for step in steps()? {
        let start = Instant::now();
        if let Some(command) = step.command.strip_suffix(" &") {
            ensure!(step.shown.is_empty(), "nothing would compare the output of {command}");
            let mut shell = shell(release, &checkout, &format!("exec {command}"))?;
            background.push(Daemon::spawn("tutorial", &mut shell)?);
            continue;
        }
        let run = || step.compare(&shell(release, &checkout, &step.command)?.text()?);
        if LOOKS.iter().any(|look| step.command.contains(look)) {
            eventually(&format!("`{}` prints what the page shows", step.command), run)?;
        } else {
            run().with_context(|| step.command.clone())?;
        }
        println!("{:5.1} s $ {}", start.elapsed().as_secs_f64(), step.command);
    }
    Ok(())
}

/// A folder with what the page uses of a checkout, and in `bin` what the reader has set up.
fn make_checkout() -> Result<PathBuf> {
    let checkout = scratch("tutorial");
    fs::create_dir_all(checkout.join("target"))?;
    symlink(examples::folder(), checkout.join("examples"))?;
    symlink(packaged(".tgz")?.with_file_name(""), checkout.join("target/dist"))?;

    let bin = checkout.join("bin");
    fs::create_dir(&bin)?;
    symlink(binary("kubectl-weir"), bin.join("kubectl-weir"))?;
    // The sandbox is the node.
    fs::write(bin.join("on_node"), "#!/bin/sh\nexec \"$@\"\n")?;
    fs::set_permissions(bin.join("on_node"), fs::Permissions::from_mode(0o755))?;
    Ok(checkout)
}

fn shell(release: &Release, checkout: &Path, script: &str) -> Result<Command> {
    let mut path = vec![checkout.join("bin")];
    path.extend(env::split_paths(&search_path()));
    let mut shell = release.command("sh");
    shell.args(["-ec", script]).current_dir(checkout).env("PATH", env::join_paths(path)?);
    // Tables are then as a terminal shows them.
    shell.env("COLUMNS", "120");
    Ok(shell)
}
