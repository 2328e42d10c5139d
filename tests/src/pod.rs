//! A pod's sandbox, as a container runtime knows it.

use std::{collections::BTreeMap, ops::Deref};

use anyhow::Result;
use serde_json::{Map, Value, json};
use weir_api::rate::Rate;

use crate::ns::Ns;

const INGRESS: &str = "kubernetes.io/ingress-bandwidth";
const EGRESS: &str = "kubernetes.io/egress-bandwidth";

/// Dereferences to its network namespace. For a second interface, clone the
/// pod and change `interface`.
#[derive(Debug, Clone)]
pub struct Pod {
    pub ns: Ns,
    pub name: String,
    /// The Kubernetes namespace.
    pub namespace: String,
    pub uid: String,
    pub container_id: String,
    pub interface: String,
    pub annotations: BTreeMap<String, String>,
    /// Capability arguments beyond, or in place of, those from the annotations.
    pub capabilities: Map<String, Value>,
    /// What the last ADD returned.
    pub result: Option<Value>,
}

impl Pod {
    /// `default/NAME`, with an empty network namespace.
    pub fn new(name: &str) -> Result<Self> {
        let ns = Ns::new("pod")?;
        Ok(Self {
            name: name.to_owned(),
            namespace: "default".to_owned(),
            uid: format!("uid-{}", ns.name()),
            container_id: format!("{:0<64}", format!("{}x", ns.name())),
            interface: "eth0".to_owned(),
            annotations: BTreeMap::new(),
            capabilities: Map::new(),
            result: None,
            ns,
        })
    }

    /// With a name that no other pod has.
    pub fn numbered() -> Result<Self> {
        let pod = Self::new("")?;
        Ok(Self { name: pod.ns.name().to_owned(), ..pod })
    }

    pub fn in_namespace(mut self, namespace: &str) -> Self {
        namespace.clone_into(&mut self.namespace);
        self
    }

    pub fn annotation(mut self, key: &str, value: &str) -> Self {
        self.annotations.insert(key.to_owned(), value.to_owned());
        self
    }

    pub fn ingress(self, rate: &str) -> Self {
        self.annotation(INGRESS, rate)
    }

    pub fn egress(self, rate: &str) -> Self {
        self.annotation(EGRESS, rate)
    }

    pub fn capability(mut self, name: &str, value: Value) -> Self {
        self.capabilities.insert(name.to_owned(), value);
        self
    }

    /// `NAMESPACE/POD`, as `weirctl` takes it.
    pub fn full_name(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    /// The name of the other end of the pod's veth pair, as the result lists it.
    pub fn host_end(&self) -> Option<&str> {
        let interfaces = self.result.as_ref()?["interfaces"].as_array()?;
        interfaces.iter().rfind(|interface| interface.get("sandbox").is_none())?["name"].as_str()
    }

    pub fn cni_args(&self) -> String {
        format!(
            "IgnoreUnknown=1;K8S_POD_NAMESPACE={};K8S_POD_NAME={};\
             K8S_POD_INFRA_CONTAINER_ID={};K8S_POD_UID={}",
            self.namespace, self.name, self.container_id, self.uid
        )
    }

    /// What containerd would offer to plugins that declare each capability.
    pub fn capability_args(&self) -> Map<String, Value> {
        let mut args = Map::new();
        args.insert("io.kubernetes.cri.pod-annotations".to_owned(), json!(self.annotations));
        let [ingress, egress] = [INGRESS, EGRESS].map(|key| {
            let rate = self.annotations.get(key).and_then(|text| text.parse::<Rate>().ok());
            rate.map_or((0, 0), |rate| (rate.bits_per_second(), u32::MAX))
        });
        if ingress.0 > 0 || egress.0 > 0 {
            let bandwidth = json!({
                "IngressRate": ingress.0, "IngressBurst": ingress.1,
                "EgressRate": egress.0, "EgressBurst": egress.1,
            });
            args.insert("bandwidth".to_owned(), bandwidth);
        }
        args.extend(self.capabilities.clone());
        args
    }
}

impl Deref for Pod {
    type Target = Ns;

    fn deref(&self) -> &Ns {
        &self.ns
    }
}
