//! Downloaded and built tools, kept for each user and shared by all checkouts.

use std::{
    env,
    fs::{self, File},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

pub fn dir() -> Result<PathBuf> {
    let base = env::var_os("XDG_CACHE_HOME").filter(|dir| !dir.is_empty()).map(PathBuf::from);
    let base = base.or_else(|| Some(env::home_dir()?.join(".cache")));
    Ok(base.context("neither XDG_CACHE_HOME nor HOME is set")?.join("weir"))
}

/// The cache's folder `name`. Unless it was completely made from the same
/// `recipe`, `make` first has to create it.
pub fn entry(name: &str, recipe: &str, make: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let path = dir()?.join(name);
    let stamp = path.join(".complete");
    fs::create_dir_all(path.parent().unwrap_or(&path))?;
    let lock = File::create(path.with_added_extension("lock"))?;
    lock.lock()?;
    if fs::read_to_string(&stamp).ok().as_deref() != Some(recipe) {
        if path.exists() {
            fs::remove_dir_all(&path)?;
        }
        make(&path)?;
        fs::write(stamp, recipe)?;
    }
    Ok(path)
}
