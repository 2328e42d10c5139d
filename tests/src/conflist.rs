//! Network configuration lists, and the plugin entries that they are made of.

use serde_json::{Value, json};

use crate::lan::Cable;

/// Where `host-local` keeps its leases, in a folder for each network.
pub const LEASES: &str = "/var/lib/cni/networks";

#[derive(Debug, Clone)]
pub struct Conflist {
    pub name: String,
    pub version: String,
    pub plugins: Vec<Value>,
}

impl Conflist {
    /// The network `test`, in the newest version that Debian's plugins take.
    pub fn new(plugins: impl IntoIterator<Item = Value>) -> Self {
        let plugins = plugins.into_iter().collect();
        Self { name: "test".to_owned(), version: "1.0.0".to_owned(), plugins }
    }

    /// Weir behind `ptp`, with IPv4.
    pub fn chained() -> Self {
        Self::new([ptp(ipam()), weir()])
    }

    /// Weir on its own, with IPv4.
    pub fn routed() -> Self {
        Self::new([with(weir(), json!({"ipam": ipam()}))])
    }

    /// Gives the first plugin IPv4 and IPv6 addresses.
    pub fn dual_stack(mut self) -> Self {
        self.plugins[0]["ipam"] = dual_stack_ipam();
        self
    }

    pub fn named(mut self, name: &str) -> Self {
        name.clone_into(&mut self.name);
        self
    }

    pub fn version(mut self, version: &str) -> Self {
        version.clone_into(&mut self.version);
        self
    }

    /// Adds keys to the last plugin.
    pub fn with(mut self, keys: Value) -> Self {
        let last = self.plugins.pop().map(|plugin| with(plugin, keys));
        self.plugins.extend(last);
        self
    }

    /// As a `.conflist` file holds it.
    pub fn to_json(&self) -> Value {
        json!({"cniVersion": self.version, "name": self.name, "plugins": self.plugins})
    }

    /// An active-backup bond over the cables' links, with IPv4 and IPv6.
    pub fn bonded(cables: &[Cable]) -> Self {
        let links: Vec<_> = cables.iter().map(|cable| json!({"name": cable.name})).collect();
        Self::on_lan(json!({"mode": "active-backup", "miimon": "100", "links": links}))
    }

    /// The same on a shared uplink. VLAN 0 is untagged.
    pub fn on_uplink(name: &str, vlan: u16) -> Self {
        Self::on_lan(json!({"uplink": name, "vlan": vlan}))
    }

    fn on_lan(keys: Value) -> Self {
        Self::new([with(weir(), keys)]).dual_stack()
    }
}

/// `object` with the top-level keys of `keys` added.
pub fn with(mut object: Value, keys: Value) -> Value {
    if let (Value::Object(object), Value::Object(keys)) = (&mut object, keys) {
        object.extend(keys);
    }
    object
}

pub fn ipam() -> Value {
    json!({
        "type": "host-local",
        "ranges": [[{"subnet": "198.18.0.0/21"}]],
        "routes": [{"dst": "0.0.0.0/0"}],
    })
}

pub fn dual_stack_ipam() -> Value {
    json!({
        "type": "host-local",
        "ranges": [[{"subnet": "198.18.0.0/21"}], [{"subnet": "fd00:18::/64"}]],
        "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}],
    })
}

pub fn ptp(ipam: Value) -> Value {
    json!({"type": "ptp", "ipam": ipam})
}

pub fn bridge(ipam: Value) -> Value {
    json!({"type": "bridge", "bridge": "cni0", "isGateway": true, "ipam": ipam})
}

pub fn macvlan(master: &str, ipam: Value) -> Value {
    json!({"type": "macvlan", "master": master, "mode": "bridge", "ipam": ipam})
}

pub fn weir() -> Value {
    json!({
        "type": "weir",
        "capabilities": {"bandwidth": true, "io.kubernetes.cri.pod-annotations": true},
    })
}

/// The stock plugin, unless the node has Weir under that name.
pub fn bandwidth() -> Value {
    json!({"type": "bandwidth", "capabilities": {"bandwidth": true}})
}
