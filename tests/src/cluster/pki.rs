//! The cluster's throwaway certificates and kubeconfigs.

use std::{fs, process::Command};

use anyhow::Result;
use serde_json::json;

use super::{API_ADDRESS, NODE, NODE_ADDRESS, file};
use crate::process::CommandExt;

const NEW: &str = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";

pub fn create() -> Result<()> {
    openssl(&format!("{NEW} -subj /CN=test-ca -keyout ca.key -out ca.crt"))?;
    openssl("ecparam -name prime256v1 -genkey -noout -out tokens.key")?;
    identity("admin", "/O=system:masters/CN=admin")?;
    identity("node", &format!("/O=system:nodes/CN=system:node:{NODE}"))?;
    identity("apiserver", "/CN=kube-apiserver")
}

fn identity(name: &str, subject: &str) -> Result<()> {
    openssl(&format!(
        "{NEW} -CA ca.crt -CAkey ca.key -subj {subject} -keyout {name}.key -out {name}.crt
         -addext basicConstraints=CA:FALSE -addext extendedKeyUsage=serverAuth,clientAuth
         -addext subjectAltName=IP:127.0.0.1,IP:{NODE_ADDRESS},IP:{API_ADDRESS}"
    ))?;
    let cluster =
        json!({"server": "https://127.0.0.1:443", "certificate-authority": file("ca.crt")});
    let user = json!({
        "client-certificate": file(&format!("{name}.crt")),
        "client-key": file(&format!("{name}.key")),
    });
    let kubeconfig = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": name, "user": user}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": name}}],
        "current-context": "test",
    });
    Ok(fs::write(file(&format!("{name}.kubeconfig")), kubeconfig.to_string())?)
}

fn openssl(args: &str) -> Result<()> {
    Command::new("openssl").args(args.split_whitespace()).current_dir(file("")).text().map(drop)
}
