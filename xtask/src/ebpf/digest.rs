//! A digest of what the kernel programs are built from. The build script
//! of `weir-bpf` shares this file.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use sha2::{Digest, Sha256};

/// Holds the digest of the sources that the committed object was built from.
pub const FILE: &str = "dataplane-ebpf/weir.bpf.digest";

pub const SOURCES: [&str; 5] = [
    "crates/dataplane/Cargo.toml",
    "crates/dataplane/src",
    "dataplane-ebpf/Cargo.lock",
    "dataplane-ebpf/Cargo.toml",
    "dataplane-ebpf/src",
];

/// The digest of the checkout at `root`, as a line of text.
pub fn compute(root: &Path) -> io::Result<String> {
    let mut files = Vec::new();
    for source in SOURCES {
        collect(root, source.into(), &mut files)?;
    }
    files.sort();
    let mut hash = Sha256::new();
    for file in files {
        // Git may have changed the line ends.
        let text = fs::read_to_string(root.join(&file))?.replace("\r\n", "\n");
        hash.update(format!("{} {}\n{text}", file.display(), text.len()));
    }
    Ok(format!("sha256:{:x}\n", hash.finalize()))
}

pub fn is_current(root: &Path) -> io::Result<bool> {
    Ok(fs::read_to_string(root.join(FILE))?.trim() == compute(root)?.trim())
}

fn collect(root: &Path, path: PathBuf, files: &mut Vec<PathBuf>) -> io::Result<()> {
    if !root.join(&path).is_dir() {
        files.push(path);
        return Ok(());
    }
    for entry in fs::read_dir(root.join(&path))? {
        let child = path.join(entry?.file_name());
        // Editors leave other files about.
        if root.join(&child).is_dir() || child.extension().is_some_and(|kind| kind == "rs") {
            collect(root, child, files)?;
        }
    }
    Ok(())
}
