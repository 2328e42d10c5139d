//! Where Weir goes among a conflist's own plugins and its drop-ins.
//!
//! Every runtime reads the conflist, so Weir's entry goes there if it can. But the
//! stock plugin fails if it runs after Weir on a limited pod, and drop-ins run last.
//! So a stock drop-in either becomes an entry of Weir's, or is followed by one.

use std::path::{Path, PathBuf};

use crate::{
    ConfigError, InstallError,
    config_file::{ConfigFile, folder_of},
    conflist::{self, Role, Stock},
    drop_in::{self, DropIn},
    file,
};

/// What the chain's files should hold.
struct Plan {
    /// Whether stock drop-ins become entries of Weir's. If not, they come back.
    replaces_stock: bool,
    has_inline_entry: bool,
    has_own_drop_in: bool,
}

impl Plan {
    /// `drop_ins` are all but the one that Weir added.
    fn new(inline: &[Role], drop_ins: &[DropIn], stock: Stock) -> Self {
        let stock_stays = drop_ins.iter().any(|drop_in| match drop_in.role {
            Role::Stock => stock != Stock::Replace || drop_in.file.is_none(),
            Role::Replacement(_) => stock == Stock::Keep,
            Role::ByHand | Role::Added | Role::Other => false,
        });
        let has_inline_entry = !inline.is_empty() && !stock_stays;
        let is_called_anyway = inline.contains(&Role::ByHand)
            || drop_ins.iter().any(|drop_in| match drop_in.role {
                Role::ByHand => true,
                Role::Stock | Role::Replacement(_) => !stock_stays,
                Role::Added | Role::Other => false,
            });
        Self {
            replaces_stock: !stock_stays,
            has_inline_entry,
            has_own_drop_in: !has_inline_entry && !is_called_anyway,
        }
    }
}

/// Gives the network of the conflist at `path` Weir's entry. Returns the files that changed.
///
/// The steps are in such an order that none puts Weir ahead of a stock plugin.
pub fn ensure(path: &Path, stock: Stock) -> Result<Vec<PathBuf>, InstallError> {
    let list = ConfigFile::read(path)?;
    let inline = conflist::roles(&list.text).map_err(InstallError::config(path))?;
    let (own, others): (Vec<_>, Vec<_>) =
        drop_ins_of(&list)?.into_iter().partition(|drop_in| drop_in.role == Role::Added);
    let mut changed = Vec::new();
    if inline.is_empty() && others.is_empty() {
        remove(&own, None, &mut changed)?;
        return Err(InstallError::config(path)(ConfigError::Missing("plugins")));
    }
    let plan = Plan::new(&inline, &others, stock);
    if !inline.contains(&Role::ByHand) {
        conflist::check_version(&list.text).map_err(InstallError::config(path))?;
    }
    let last = others.last().filter(|_| plan.has_own_drop_in);
    let own_path = last.map(|last| drop_in::path_after(&last.path));

    let mut prepare = || {
        if let Some(path) = &own_path
            && !own.iter().any(|drop_in| drop_in.path == *path)
        {
            list.write_derived(
                path,
                &conflist::own_drop_in().map_err(InstallError::config(path))?,
            )?;
            changed.push(path.clone());
        }
        for drop_in in others.iter().filter(|it| plan.replaces_stock && it.role == Role::Stock) {
            changed.extend(replace_stock(drop_in)?);
        }
        Ok(())
    };
    // A folder that cannot be written keeps its stock plugin, and pods must still start.
    let prepared: Result<(), InstallError> = prepare();
    let text = match plan.has_inline_entry && prepared.is_ok() {
        true => conflist::with_weir(&list.text, stock),
        false => conflist::without_weir(&list.text),
    };
    if let Some(text) = text.map_err(InstallError::config(path))? {
        list.replace(&text)?;
        changed.insert(0, path.to_owned());
    }
    prepared?;
    for drop_in in others.iter().filter(|_| !plan.replaces_stock) {
        changed.extend(restore_stock(drop_in)?);
    }
    remove(&own, own_path.as_deref(), &mut changed)?;
    if changed.iter().any(|file| file != path) {
        file::prompt_reload(folder_of(path));
    }
    Ok(changed)
}

fn drop_ins_of(list: &ConfigFile) -> Result<Vec<DropIn>, InstallError> {
    match drop_in::folder(&list.path, &list.text).map_err(InstallError::config(&list.path))? {
        Some(folder) => drop_in::paths(&folder)?.iter().map(|path| DropIn::read(path)).collect(),
        None => Ok(Vec::new()),
    }
}

fn replace_stock(drop_in: &DropIn) -> Result<Option<PathBuf>, InstallError> {
    let Some(file) = &drop_in.file else { return Ok(None) };
    file.replace(&conflist::replacement(&file.text).map_err(InstallError::config(&file.path))?)?;
    Ok(Some(file.path.clone()))
}

/// Returns the drop-in's path if it had replaced a stock one.
pub fn restore_stock(drop_in: &DropIn) -> Result<Option<PathBuf>, InstallError> {
    let (Role::Replacement(stock), Some(file)) = (&drop_in.role, &drop_in.file) else {
        return Ok(None);
    };
    file.replace(stock)?;
    Ok(Some(file.path.clone()))
}

fn remove(
    own: &[DropIn],
    except: Option<&Path>,
    changed: &mut Vec<PathBuf>,
) -> Result<(), InstallError> {
    for drop_in in own.iter().filter(|drop_in| Some(&*drop_in.path) != except) {
        file::remove(&drop_in.path)?;
        changed.push(drop_in.path.clone());
    }
    Ok(())
}
