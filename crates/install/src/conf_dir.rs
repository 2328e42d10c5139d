//! The runtime's folder of network configs.

use std::{
    ffi::OsStr,
    fs, io,
    path::{Path, PathBuf},
};

use weir_api::{store::read_bounded, text::decode_verbatim};

use crate::{
    InstallError, PLUGIN,
    conflist::{self, Original, Stock},
    file, inspect,
};

/// How often an edit starts over because the file changed under it.
const ATTEMPTS: usize = 3;

/// What [`ensure`] found or did, with the active file.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Ensured {
    /// The primary CNI has written nothing yet.
    NoConfig,
    Present(PathBuf),
    Written(PathBuf),
}

/// Makes sure that the active config has Weir's entry.
pub fn ensure(dir: &Path, stock: Stock) -> Result<Ensured, InstallError> {
    if configs(dir)?.is_empty() {
        return Ok(Ensured::NoConfig);
    }
    let _lock = file::lock(dir)?;
    retrying(|| {
        let files = configs(dir)?;
        let Some(path) = files.first() else { return Ok(Ensured::NoConfig) };
        let config = Config::read(path)?;
        let (text, destination) = if is_list(path) {
            (conflist::with_weir(&config.text, stock), path.clone())
        } else {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            (conflist::wrap(&config.text, &name), wrapper_for(path, &files[1..]))
        };
        let Some(text) = text.map_err(InstallError::config(path))? else {
            return Ok(Ensured::Present(path.clone()));
        };
        config.replace(&text, &destination)?;
        Ok(Ensured::Written(destination))
    })
}

/// Takes Weir's entry out of every config, the inactive ones too. Gives each
/// restored file or its failure.
pub fn restore(dir: &Path) -> Result<Vec<Result<PathBuf, InstallError>>, InstallError> {
    if configs(dir)?.is_empty() {
        return Ok(Vec::new());
    }
    let _lock = file::lock(dir)?;
    let lists = configs(dir)?.into_iter().filter(|path| is_list(path));
    Ok(lists.filter_map(|path| retrying(|| restore_one(&path)).transpose()).collect())
}

/// The configs that name Weir's plugin, and so need its binary.
pub fn users(dir: &Path) -> Result<Vec<PathBuf>, InstallError> {
    let mut files = configs(dir)?;
    files.retain(|path| inspect::read(path).is_ok_and(|config| config.weir().is_some()));
    Ok(files)
}

fn restore_one(path: &Path) -> Result<Option<PathBuf>, InstallError> {
    // A broken file that never had the entry is not Weir's concern.
    let quoted = format!("{PLUGIN:?}");
    let Some(config) = Config::read(path).ok().filter(|config| config.text.contains(&quoted))
    else {
        return Ok(None);
    };
    let (text, destination) =
        match conflist::without_weir(&config.text).map_err(InstallError::config(path))? {
            None => return Ok(None),
            Some(Original::List(text)) => (text, path.to_owned()),
            Some(Original::Lone { file, text }) => {
                let lone = path.with_file_name(Path::new(&file).file_name().unwrap_or_default());
                if lone.exists() {
                    // The primary has written a newer one.
                    return file::remove(path).map(|()| Some(lone));
                }
                (text, lone)
            }
        };
    config.replace(&text, &destination)?;
    Ok(Some(destination))
}

fn retrying<T>(mut edit: impl FnMut() -> Result<T, InstallError>) -> Result<T, InstallError> {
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
    let list = || fs::read_dir(dir)?.map(|entry| Ok(entry?.path())).collect();
    let mut files: Vec<PathBuf> = match list() {
        Err::<_, io::Error>(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        other => other.map_err(InstallError::io("list", dir))?,
    };
    files.retain(|path| {
        let extension = path.extension().and_then(OsStr::to_str);
        matches!(extension, Some("conf" | "conflist" | "json")) && path.is_file()
    });
    files.sort();
    Ok(files)
}

pub(crate) fn is_list(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "conflist")
}

/// A name for the conflist around `lone` that still sorts first, and that is no
/// file of someone else's.
fn wrapper_for(lone: &Path, others: &[PathBuf]) -> PathBuf {
    let is_wrapper = |path: &Path| {
        let original = Config::read(path).map(|config| conflist::without_weir(&config.text));
        matches!(original, Ok(Ok(Some(Original::Lone { .. }))))
    };
    let usual = lone.with_extension("conflist");
    match others.first() {
        Some(next) if *next < usual || (*next == usual && !is_wrapper(next)) => {
            lone.with_added_extension("conflist")
        }
        _ => usual,
    }
}

/// A config file as it was at one moment.
pub(crate) struct Config {
    path: PathBuf,
    pub text: String,
}

impl Config {
    pub fn read(path: &Path) -> Result<Self, InstallError> {
        let read =
            || decode_verbatim(&read_bounded(path)?).map(str::to_owned).map_err(io::Error::other);
        Ok(Self { path: path.to_owned(), text: read().map_err(InstallError::io("read", path))? })
    }

    /// Puts `text` at `destination` in this file's stead, unless the file has
    /// changed since it was read.
    fn replace(&self, text: &str, destination: &Path) -> Result<(), InstallError> {
        let path = &self.path;
        let model = path.metadata().map_err(InstallError::io("read", path))?;
        let through_link = destination == path && path.is_symlink();
        let target = if through_link {
            path.canonicalize().map_err(InstallError::io("follow", path))?
        } else {
            destination.to_owned()
        };
        let temp = file::temp_like(folder_of(&target), text.as_bytes(), &model)?;
        if !Self::read(path).is_ok_and(|now| now.text == self.text) {
            return Err(InstallError::Contended { path: path.clone() });
        }
        temp.persist(&target).map_err(InstallError::writing(folder_of(&target)))?;
        if through_link {
            // The runtime watches only its own folder, and reloads on a removal.
            drop(file::temp_like(folder_of(path), b"", &model));
        }
        if destination == path { Ok(()) } else { file::remove(path) }
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}
