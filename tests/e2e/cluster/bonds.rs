//! Bonded interfaces from `weir/interfaces`, over two links to one switch.

use weir_tests::prelude::*;

const TARGET: &str = "198.18.8.1";

pub fn node_config() -> Value {
    let range = json!({"subnet": "198.18.8.0/24", "gateway": TARGET});
    json!({
        "uplinks": {"provider": {"links": ["up0", "up1"]}},
        "networks": {"storage": {
            "namespaces": ["default"],
            "containerPrefix": "stor",
            "uplink": "provider",
            "ipam": {"type": "host-local", "ranges": [[range]]},
        }},
    })
}

pub fn wire_switch(node: &Ns) -> Result<Ns> {
    let switch = Ns::new("switch")?;
    switch.ip_batch(&format!("link add br0 up type bridge\naddress add {TARGET}/24 dev br0"))?;
    for link in ["up0", "up1"] {
        let name = switch.name();
        node.ip(&format!("link add {link} up type veth peer name {link} netns {name}"))?;
        switch.ip(&format!("link set {link} master br0 up"))?;
    }
    Ok(switch)
}
