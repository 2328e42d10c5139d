//! A real Prometheus, on the sandbox's loopback.

use std::{fs, process::Command};

use anyhow::{Context, Result};
use serde_json::Value;

use crate::{http, process::Daemon, sandbox::scratch};

const ADDRESS: &str = "127.0.0.1:9090";

/// Returns at once; requests fail until it is ready.
pub fn start(config: &Value) -> Result<Daemon> {
    let file = scratch("prometheus.json");
    fs::write(&file, config.to_string())?;
    let mut command = Command::new("prometheus");
    command.env_clear().env("PATH", crate::process::search_path());
    command.arg("--config.file").arg(file).args(["--web.listen-address", ADDRESS]);
    Daemon::spawn("prometheus", command.arg("--storage.tsdb.path").arg(scratch("tsdb")))
}

/// The series of an instant query.
pub fn query(expression: &str) -> Result<Vec<Value>> {
    let encoded: String = expression.bytes().map(|byte| format!("%{byte:02x}")).collect();
    let data = api(&format!("/api/v1/query?query={encoded}"))?;
    data["result"].as_array().cloned().context("no result")
}

/// The `data` of the reply.
pub fn api(path: &str) -> Result<Value> {
    let mut reply: Value = serde_json::from_str(&http::get(ADDRESS, path)?.success()?)?;
    Ok(reply["data"].take())
}
