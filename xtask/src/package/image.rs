//! The container image, as an OCI archive that `docker load` also reads.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;
use serde_json::{Value, json};

use super::{VERSION, binaries::Binaries, tree::Tree};
use crate::shell::Run;

const MEDIA_TYPE: &str = "application/vnd.oci.image";
/// Not `/bin` or `/usr/libexec/cni`: on some nodes those are mounted over.
const BIN: &str = "usr/local/bin";

pub fn parse_name(text: &str) -> Result<String, String> {
    let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "./-_:".contains(c);
    let last = text.rsplit('/').next().unwrap_or_default();
    if !text.chars().all(allowed) || last.is_empty() || last.contains(':') {
        return Err("give a lower-case name with no tag, such as registry.example/team/weir".into());
    }
    Ok(text.to_owned())
}

pub fn write(binaries: &Binaries, name: &str, out: &Path) -> Result<PathBuf> {
    let layout = Layout(Tree::new()?);
    let (layer, diff_id) = layout.add_layer(binaries)?;
    let platform = json!({"os": "linux", "architecture": binaries.arch.to_string()});
    let config = json!({
        "os": platform["os"],
        "architecture": platform["architecture"],
        "config": {
            "Entrypoint": ["weir-agent"],
            "Cmd": ["run"],
            "Env": [format!("PATH=/{BIN}")],
            "Labels": {
                "org.opencontainers.image.title": "Weir",
                "org.opencontainers.image.version": VERSION,
                "org.opencontainers.image.licenses": env!("CARGO_PKG_LICENSE"),
            },
        },
        "rootfs": {"type": "layers", "diff_ids": [diff_id]},
    });
    let config = layout.add_json("config.v1+json", &config)?;
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": format!("{MEDIA_TYPE}.manifest.v1+json"),
        "config": config,
        "layers": [layer],
    });
    let tagged = format!("{name}:{VERSION}");
    let mut manifest = layout.add_json("manifest.v1+json", &manifest)?;
    manifest["platform"] = platform;
    manifest["annotations"] =
        json!({"io.containerd.image.name": tagged, "org.opencontainers.image.ref.name": VERSION});

    let docker = json!([{"Config": blob_name(&config), "RepoTags": [tagged], "Layers": [blob_name(&layer)]}]);
    let Layout(tree) = layout;
    tree.write("oci-layout", json!({"imageLayoutVersion": "1.0.0"}).to_string())?;
    tree.write("index.json", json!({"schemaVersion": 2, "manifests": [manifest]}).to_string())?;
    tree.write("manifest.json", docker.to_string())?;
    let path = out.join(format!("weir-{VERSION}-image-{}.tar", binaries.arch));
    tree.tar(&path, 0)?;
    Ok(path)
}

struct Layout(Tree);

impl Layout {
    /// The layer's descriptor, and the digest of its uncompressed form.
    fn add_layer(&self, binaries: &Binaries) -> Result<(Value, String)> {
        let root = Tree::new()?;
        binaries.copy_into(&root, BIN)?;
        root.copy_licences("usr/share/doc/weir")?;
        // Runtimes name a pod's namespace under either path.
        fs::create_dir(root.path("run"))?;
        root.link("var/run", "../run")?;

        let layer = self.0.path("layer");
        root.tar(&layer, 0)?;
        let diff_id = digest(&layer)?;
        let level = format!("-{}", binaries.gzip);
        Command::new("gzip").args(["--no-name", &level]).arg(&layer).run()?;
        Ok((self.add("layer.v1.tar+gzip", &layer.with_extension("gz"))?, diff_id))
    }

    fn add_json(&self, kind: &str, value: &Value) -> Result<Value> {
        self.0.write("draft", value.to_string())?;
        self.add(kind, &self.0.path("draft"))
    }

    /// Moves `file` among the blobs, and returns its descriptor.
    fn add(&self, kind: &str, file: &Path) -> Result<Value> {
        let descriptor = json!({
            "mediaType": format!("{MEDIA_TYPE}.{kind}"),
            "digest": digest(file)?,
            "size": file.metadata()?.len(),
        });
        fs::rename(file, self.0.place(&blob_name(&descriptor))?)?;
        Ok(descriptor)
    }
}

fn blob_name(descriptor: &Value) -> String {
    format!("blobs/{}", descriptor["digest"].as_str().unwrap_or_default().replace(':', "/"))
}

/// By `sha256sum`: this program is built without optimisation.
fn digest(file: &Path) -> Result<String> {
    let line = Command::new("sha256sum").arg("--zero").arg(file).text()?;
    Ok(format!("sha256:{}", &line[..64]))
}
