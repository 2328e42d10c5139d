//! Keeping Weir's entry in the runtime's folder of network configs.

use std::path::{Path, PathBuf};

use crate::{
    ConfigError, InstallError, chain, cilium,
    config_file::{is_list, is_lone, paths_in, read_lossy},
    conflist::Stock,
    file, inspect,
    survey::Survey,
    wrapper::{self, Renamed},
};

/// How often an edit starts over because the file changed under it.
const ATTEMPTS: usize = 3;

/// What [`ensure`] found or did.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Ensured {
    /// The primary CNI has written nothing yet.
    NoConfig,
    /// With the config whose chain has the entry.
    Present(PathBuf),
    /// With the first of the files that changed.
    Written(PathBuf),
}

/// Makes sure that the primary network's chain has Weir's entry.
pub fn ensure(dir: &Path, stock: Stock) -> Result<Ensured, InstallError> {
    if !dir.exists() {
        return Ok(Ensured::NoConfig);
    }
    let _lock = file::lock(dir)?;
    retrying(|| {
        let followed = follow_lone_configs(dir)?;
        let survey = Survey::of(dir)?;
        let mut changed = Vec::new();
        for (lone, path) in survey.wanted_wrappers() {
            if wrapper::write(lone, &path)? || followed.contains(&path) {
                changed.push(path);
            }
        }
        let primary = match survey.primary() {
            Ok(Some(primary)) => primary,
            Ok(None) => return Ok(Ensured::NoConfig),
            Err(InstallError::Embedded { path, .. }) if inspect::names_weir(&path) => {
                return Ok(Ensured::Present(path));
            }
            Err(error) => return Err(error),
        };
        let wrapper = Some(wrapper::path_for(primary)).filter(|it| is_lone(primary) && it.exists());
        let config = wrapper.unwrap_or_else(|| primary.to_owned());
        if is_list(&config) {
            changed.extend(chain::ensure(&config, stock)?);
        }
        // An entry from before Multus came is still called, and must stay behind a stock plugin.
        for (path, _) in survey.configs.iter().filter(|(path, _)| *path != config) {
            if is_list(path) && survey.is_read_by_multus(path) && calls_weir(path) {
                changed.extend(chain::ensure(path, stock)?);
            }
        }
        Ok(changed.into_iter().next().map_or(Ensured::Present(config), Ensured::Written))
    })
}

fn calls_weir(list: &Path) -> bool {
    let drop_ins = inspect::drop_ins(list).unwrap_or_default();
    inspect::names_weir(list) || drop_ins.iter().any(|path| inspect::names_weir(path))
}

/// Keeps each conflist that Weir has made of a lone config in step with that config,
/// and adds Weir to no network. Returns those that it has rewritten or removed.
pub fn follow(dir: &Path) -> Result<Vec<PathBuf>, InstallError> {
    if !dir.exists() {
        return Ok(Vec::new());
    }
    let _lock = file::lock(dir)?;
    retrying(|| follow_lone_configs(dir))
}

pub(crate) fn follow_lone_configs(dir: &Path) -> Result<Vec<PathBuf>, InstallError> {
    let mut changed = Vec::new();
    let mut survey = Survey::of(dir)?;
    for (path, _) in &survey.configs {
        // The thin Multus's config can have no wrapper, and embeds Weir's entry only
        // when Multus next writes it. Until then, the renamed one is what calls Weir.
        if let Some(renamed) = Renamed::read(path)
            && (renamed.embedded_network().is_none() || renamed.is_superseded())
        {
            renamed.undo(survey.is_read_by_multus(path))?;
            changed.push(path.clone());
        }
    }
    if !changed.is_empty() {
        survey = Survey::of(dir)?;
    }
    let wanted = survey.wanted_wrappers();
    for path in &survey.wrappers {
        let lone = wanted.iter().find(|(_, wrapper)| wrapper == path).map(|(lone, _)| lone);
        match lone.map(|lone| wrapper::write(lone, path)) {
            Some(Ok(true)) => {}
            // Half a file is no reason to stop pods from starting.
            Some(Ok(false) | Err(InstallError::Config { cause: ConfigError::Json(_), .. })) => {
                continue;
            }
            Some(Err(error @ InstallError::Contended { .. })) => return Err(error),
            // It must not hide a config that it no longer is a copy of.
            Some(Err(_)) | None => file::remove(path)?,
        }
        changed.push(path.clone());
    }
    for aside in cilium::set_aside(dir)? {
        // Cilium's chaining would prefer it to the lone config for ever.
        if wrapper::is_wrapper(&aside.former, &read_lossy(&aside.path).unwrap_or_default()) {
            file::remove(&aside.path)?;
            changed.push(aside.path);
        }
    }
    Ok(changed)
}

pub(crate) fn retrying<T>(
    mut edit: impl FnMut() -> Result<T, InstallError>,
) -> Result<T, InstallError> {
    for _ in 1..ATTEMPTS {
        match edit() {
            Err(InstallError::Contended { .. }) => {}
            outcome => return outcome,
        }
    }
    edit()
}

/// The files that a runtime considers, in its order: the first is active.
pub fn configs(dir: &Path) -> Result<Vec<PathBuf>, InstallError> {
    let mut files = paths_in(dir)?;
    files.retain(|path| (is_list(path) || is_lone(path)) && path.is_file());
    Ok(files)
}
