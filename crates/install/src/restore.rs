//! Taking Weir out of the runtime's folder of network configs.

use std::path::{Path, PathBuf};

use crate::{
    InstallError, PLUGIN, chain, cilium,
    conf_dir::{self, retrying},
    config_file::{ConfigFile, is_list},
    conflist::{self, Role},
    drop_in::{self, DropIn},
    file, inspect,
    json::inlined,
    survey::Survey,
    wrapper::Renamed,
};

/// What became of one file.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Outcome {
    Restored(PathBuf),
    /// The whole file was Weir's.
    Removed(PathBuf),
    /// Weir's copy of a lone config stays, without Weir's entry, since Multus reads it.
    KeptForMultus(PathBuf),
    /// The same, since another plugin has been added to it.
    KeptForPlugin(PathBuf),
}

type Step = Result<Option<Outcome>, InstallError>;

/// Takes Weir's entry out of every config: the inactive ones, the drop-ins and those
/// that Cilium has set aside too. It goes on past a failure.
pub fn all(dir: &Path) -> Result<Vec<Result<Outcome, InstallError>>, InstallError> {
    if !dir.exists() {
        return Ok(Vec::new());
    }
    let _lock = file::lock(dir)?;
    let mut steps: Vec<Step> = Vec::new();
    let survey = Survey::of(dir)?;
    for (path, _) in &survey.configs {
        let undo = |renamed: Renamed| renamed.undo(survey.is_read_by_multus(path));
        steps.push(retrying(|| {
            Ok(Renamed::read(path).map(undo).transpose()?.map(Outcome::Restored))
        }));
    }
    match retrying(|| conf_dir::follow_lone_configs(dir)) {
        Ok(changed) => {
            let removed = changed.into_iter().filter(|path| !path.exists());
            steps.extend(removed.map(|path| Ok(Some(Outcome::Removed(path)))));
        }
        Err(error) => steps.push(Err(error)),
    }
    // Before the configs, since Cilium makes its own anew from these at each change.
    for aside in cilium::set_aside(dir)?.iter().filter(|aside| is_list(&aside.former)) {
        steps.push(retrying(|| restore_set_aside(&aside.path)));
    }
    let survey = Survey::of(dir)?;
    for path in &survey.wrappers {
        steps.push(retrying(|| remove_wrapper(path, survey.is_read_by_multus(path))));
    }
    for (path, _) in survey.configs.iter().filter(|(path, _)| is_list(path)) {
        steps.push(retrying(|| restore_list(path)));
    }
    // After the conflists, so that no stock drop-in comes back behind Weir.
    for path in drop_in::all(dir)? {
        steps.push(retrying(|| restore_drop_in(&path)));
    }
    file::prompt_reload(dir);
    Ok(steps.into_iter().filter_map(Result::transpose).collect())
}

/// The files that name Weir's plugin, and so need its binary.
pub fn users(dir: &Path) -> Result<Vec<PathBuf>, InstallError> {
    let mut files = conf_dir::configs(dir)?;
    files.extend(drop_in::all(dir)?);
    files.extend(cilium::set_aside(dir)?.into_iter().map(|aside| aside.path));
    files.retain(|path| inspect::names_weir(path));
    Ok(files)
}

/// A broken file that never had the entry is not Weir's concern.
fn read_if_concerned(path: &Path) -> Option<ConfigFile> {
    ConfigFile::read(path).ok().filter(|list| list.text.contains(&format!("{PLUGIN:?}")))
}

fn restore_list(path: &Path) -> Step {
    let Some(list) = read_if_concerned(path) else { return Ok(None) };
    let Some(text) = conflist::without_weir(&list.text).map_err(InstallError::config(path))? else {
        return Ok(None);
    };
    list.replace(&text)?;
    Ok(Some(Outcome::Restored(path.to_owned())))
}

/// Release 0.1.0 may have made this conflist of a lone config, which then comes back.
fn restore_set_aside(path: &Path) -> Step {
    let Some(list) = read_if_concerned(path) else { return Ok(None) };
    let wrapped = conflist::wrapped(&list.text).map_err(InstallError::config(path))?;
    let Some((name, text)) = wrapped.filter(|_| !has_other_plugins(&list.text)) else {
        return restore_list(path);
    };
    let name = Path::new(&name).file_name().unwrap_or_default();
    let lone = cilium::aside(&path.with_file_name(name));
    if !lone.exists() {
        list.write_derived(&lone, &text)?;
    }
    file::remove(path)?;
    Ok(Some(Outcome::Restored(lone)))
}

fn remove_wrapper(path: &Path, is_read_by_multus: bool) -> Step {
    let kept = if is_read_by_multus {
        Outcome::KeptForMultus
    } else if ConfigFile::read(path).is_ok_and(|wrapper| has_other_plugins(&wrapper.text)) {
        Outcome::KeptForPlugin
    } else {
        file::remove(path)?;
        return Ok(Some(Outcome::Removed(path.to_owned())));
    };
    restore_list(path)?;
    Ok(Some(kept(path.to_owned())))
}

/// Whether a wrapper has more than the lone config and Weir's entry.
fn has_other_plugins(wrapper: &str) -> bool {
    let without = conflist::without_weir(wrapper).ok().flatten();
    inlined(without.as_deref().unwrap_or(wrapper)).is_ok_and(|chain| chain.len() > 1)
}

fn restore_drop_in(path: &Path) -> Step {
    let drop_in = DropIn::read(path)?;
    if drop_in.role == Role::Added {
        file::remove(path)?;
        return Ok(Some(Outcome::Removed(path.to_owned())));
    }
    Ok(chain::restore_stock(&drop_in)?.map(Outcome::Restored))
}
