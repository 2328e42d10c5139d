//! The plugin's file in the runtime's bin folders.

use std::{
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use serde::{Deserialize, Serialize};
use strum::{EnumString, IntoStaticStr};
use weir_api::text::Quoted;

use crate::{InstallError, PLUGIN, file};

/// Another package's file waits under this suffix while an alias has its name.
const SET_ASIDE: &str = "before-weir";

/// A further name under which the plugin answers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, EnumString, IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[strum(parse_err_ty = String, parse_err_fn = not_an_alias)]
pub enum Alias {
    Bandwidth,
    Bond,
}

impl Alias {
    pub const ALL: [Self; 2] = [Self::Bandwidth, Self::Bond];

    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

fn not_an_alias(text: &str) -> String {
    format!("{} is not an alias; use bandwidth or bond", Quoted(text))
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Placed {
    /// The same program was there already.
    Present,
    Written,
}

/// Copies `source` into `dir` under the plugin's name, with exactly the given
/// aliases. A copy that does not run replaces nothing.
pub fn install(source: &Path, dir: &Path, aliases: &[Alias]) -> Result<Placed, InstallError> {
    let bytes = fs::read(source).map_err(InstallError::io("read", source))?;
    fs::create_dir_all(dir).map_err(InstallError::writing(dir))?;
    let _lock = file::lock(dir)?;
    let path = dir.join(PLUGIN);
    refuse_directory(&path)?;
    let placed = if fs::read(&path).is_ok_and(|old| old == bytes) && verify_runs(&path).is_ok() {
        Placed::Present
    } else {
        let temp = file::temp_executable(dir, &bytes)?;
        run_version(temp.path())
            .map_err(|cause| InstallError::Broken { path: path.clone(), cause })?;
        temp.persist(&path).map_err(InstallError::writing(dir))?;
        Placed::Written
    };
    for alias in Alias::ALL {
        if aliases.contains(&alias) { link(dir, alias) } else { unlink(dir, alias) }?;
    }
    Ok(placed)
}

/// Gives the aliases' names back. A file that they displaced returns.
pub fn remove_aliases(dir: &Path) -> Result<(), InstallError> {
    Alias::ALL.into_iter().try_for_each(|alias| unlink(dir, alias))
}

/// Removes the copy that [`install`] made, and says whether there was one. A
/// link belongs to a package, and `source` itself to whoever put it there.
pub fn remove(source: &Path, dir: &Path) -> Result<bool, InstallError> {
    let path = dir.join(PLUGIN);
    let identity = |metadata: fs::Metadata| (metadata.dev(), metadata.ino());
    let found = path.symlink_metadata().ok().filter(fs::Metadata::is_file).map(identity);
    if found.is_none() || found == source.metadata().ok().map(identity) {
        return Ok(false);
    }
    file::remove(&path).map(|()| true)
}

/// Runs the plugin as a runtime would, with the one command that changes
/// nothing.
pub fn verify_runs(path: &Path) -> Result<(), InstallError> {
    refuse_directory(path)?;
    run_version(path).map_err(|cause| InstallError::Broken { path: path.to_owned(), cause })
}

fn run_version(path: &Path) -> Result<(), String> {
    let mut command = Command::new(path);
    command.env_clear().env("CNI_COMMAND", "VERSION").stdin(Stdio::null());
    let mut output = command.output();
    // A child that another thread forked while the file was being written
    // holds it open until that child's exec.
    for _ in 0..100 {
        if !output.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::ExecutableFileBusy) {
            break;
        }
        thread::sleep(Duration::from_millis(20));
        output = command.output();
    }
    let output = output.map_err(|error| match error.kind() {
        io::ErrorKind::PermissionDenied => format!("{error}; is its folder mounted noexec?"),
        _ => error.to_string(),
    })?;
    let reply: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
    if output.status.success() && reply["supportedVersions"].is_array() {
        return Ok(());
    }
    let said = [output.stderr, output.stdout].concat();
    let said = String::from_utf8_lossy(&said);
    Err(format!("VERSION ended with {} and said {}", output.status, Quoted(said.trim())))
}

fn refuse_directory(path: &Path) -> Result<(), InstallError> {
    if path.is_dir() { Err(InstallError::Directory { path: path.to_owned() }) } else { Ok(()) }
}

/// The alias's path, and where a file that it displaces waits.
fn paths(dir: &Path, alias: Alias) -> (PathBuf, PathBuf) {
    let path = dir.join(alias.as_str());
    let aside = path.with_extension(SET_ASIDE);
    (path, aside)
}

fn is_alias(path: &Path) -> bool {
    path.read_link().is_ok_and(|target| target == Path::new(PLUGIN))
}

fn link(dir: &Path, alias: Alias) -> Result<(), InstallError> {
    let (path, aside) = paths(dir, alias);
    if is_alias(&path) {
        return Ok(());
    }
    refuse_directory(&path)?;
    if path.symlink_metadata().is_ok() {
        // A file found here has replaced the alias, and so is newer than one set
        // aside before. It gets a second name first, so that the runtime never
        // finds the plugin missing.
        file::remove(&aside)?;
        fs::hard_link(&path, &aside).map_err(InstallError::writing(dir))?;
    }
    file::temp_symlink(dir, Path::new(PLUGIN))?.persist(&path).map_err(InstallError::writing(dir))
}

fn unlink(dir: &Path, alias: Alias) -> Result<(), InstallError> {
    let (path, aside) = paths(dir, alias);
    let taken_back = path.symlink_metadata().is_ok() && !is_alias(&path);
    match (taken_back, aside.symlink_metadata().is_ok()) {
        // Its package has since written a newer file.
        (true, _) => file::remove(&aside),
        (false, true) => fs::rename(&aside, &path).map_err(InstallError::writing(dir)),
        (false, false) => file::remove(&path),
    }
}
