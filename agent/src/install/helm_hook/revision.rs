//! Keeping a release upgradable after its uninstall was refused.
//!
//! Helm marks the last revision as `uninstalling` before it runs a pre-delete hook, and leaves it
//! so if the hook fails. An upgrade then finds no revision with the label `status=deployed`.

use k8s_openapi::api::core::v1::Secret;
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
};
use serde_json::json;

/// Says what came of it, for the log that Helm prints.
pub async fn keep_deployed(client: &Client, secrets: &[String]) {
    const REMEDY: &str = "before an upgrade, run `helm rollback` to the current revision";
    match relabel(&Api::default_namespaced(client.clone()), secrets).await {
        Ok(true) => println!("Nothing was removed, and the release can be upgraded."),
        Ok(false) => println!("Nothing was removed; {REMEDY}."),
        Err(error) => println!("Nothing was removed; {REMEDY} ({error})."),
    }
}

async fn relabel(api: &Api<Secret>, secrets: &[String]) -> kube::Result<bool> {
    for name in secrets {
        let Some(secret) = api.get_metadata_opt(name).await? else { continue };
        let (labels, version) = (secret.metadata.labels, secret.metadata.resource_version);
        if labels.unwrap_or_default().get("status").is_some_and(|it| it == "uninstalling") {
            let metadata = json!({"resourceVersion": version, "labels": {"status": "deployed"}});
            let patch = Patch::Merge(json!({"metadata": metadata}));
            api.patch_metadata(name, &PatchParams::default(), &patch).await?;
            return Ok(true);
        }
    }
    Ok(false)
}
