//! `cargo xtask package`: the image, the .deb, the tarball and the chart.
//!
//! The same binaries and commit give the same archives, byte for byte.

mod binaries;
mod deb;
mod image;
mod tree;

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Result, ensure};
pub use binaries::link_statically;
use binaries::{Arch, Binaries};
use tree::Tree;

use crate::{
    rig::Profile,
    shell::{Run, root, step, target_dir},
};

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The chart's default. No registry can answer for it.
const LOCAL_IMAGE: &str = "localhost/weir";

#[derive(clap::Args)]
pub struct Args {
    /// The architectures to build for [default: this machine's]
    #[arg(long, value_delimiter = ',')]
    arch: Vec<Arch>,
    /// The image's name without a tag, which also becomes the chart's default
    #[arg(long, default_value = LOCAL_IMAGE, value_parser = image::parse_name)]
    image: String,
    /// `dev` is quicker, for trying a change
    #[arg(long, default_value = "release")]
    profile: Profile,
    /// The .deb's Maintainer field
    #[arg(long, default_value = "Weir")]
    maintainer: String,
}

impl Args {
    /// For this machine, under the chart's default name.
    pub fn local(profile: Profile) -> Self {
        Self { arch: Vec::new(), image: LOCAL_IMAGE.into(), profile, maintainer: "Weir".into() }
    }
}

pub fn run(args: &Args) -> Result<()> {
    let arches = if args.arch.is_empty() { vec![Arch::host()?] } else { args.arch.clone() };
    let builds = arches.into_iter().map(|arch| Binaries::build(arch, args.profile));
    let builds: Vec<Binaries> = builds.collect::<Result<_>>()?;

    step("Packaging");
    let out = target_dir().join("dist");
    if out.exists() {
        fs::remove_dir_all(&out)?;
    }
    fs::create_dir_all(&out)?;
    let mut files = vec![chart(&args.image, &out)?];
    for binaries in &builds {
        files.push(image::write(binaries, &args.image, &out)?);
        files.push(deb::write(binaries, &args.maintainer, &out)?);
        files.push(tarball(binaries, &out)?);
    }
    let names = files.iter().filter_map(|file| file.file_name());
    let sums = Command::new("sha256sum").args(names).current_dir(&out).text()?;
    fs::write(out.join("SHA256SUMS"), sums + "\n")?;
    files.iter().for_each(|file| println!("{}", file.display()));
    Ok(())
}

fn tarball(binaries: &Binaries, out: &Path) -> Result<PathBuf> {
    let name = format!("weir-{VERSION}-linux-{}", binaries.arch);
    let tree = Tree::new()?;
    binaries.copy_into(&tree, &name)?;
    binaries.copy_kubectl_plugin_into(&tree, &name)?;
    tree.copy(&root().join("deploy/systemd"), &format!("{name}/systemd"))?;
    tree.copy(&root().join("docs"), &format!("{name}/docs"))?;
    tree.copy_licences(&name)?;
    let path = out.join(format!("{name}.tar.gz"));
    tree.tar(&path, binaries.gzip)?;
    Ok(path)
}

/// What `helm package` makes, without its timestamps.
fn chart(image: &str, out: &Path) -> Result<PathBuf> {
    let tree = Tree::new()?;
    tree.copy(&root().join("deploy/helm/weir"), "weir")?;
    let about = fs::read_to_string(tree.path("weir/Chart.yaml"))?;
    ensure!(
        about.contains(&format!("\nversion: {VERSION}\nappVersion: {VERSION}\n")),
        "deploy/helm/weir/Chart.yaml must have version and appVersion {VERSION}, as Cargo.toml has"
    );
    let values = fs::read_to_string(tree.path("weir/values.yaml"))?;
    tree.write("weir/values.yaml", values.replacen(LOCAL_IMAGE, image, 1))?;
    let path = out.join(format!("weir-{VERSION}.tgz"));
    tree.tar(&path, 9)?;
    Ok(path)
}
