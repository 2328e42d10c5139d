//! virtio-net NICs, joined in pairs by hubs inside QEMU. No hub has a backend,
//! so no frame can leave the machine.

use std::process::Command;

const HUBS: u8 = 2;

/// Leaves the NICs where the rig's `lan::hub` looks for them, under `/dev` since
/// a sandbox keeps that: `net` is their namespace, and `proc` shows the kernel's
/// threads. The kernel numbers NICs in the order of the command line.
pub fn script() -> String {
    let mut script = "/run/modprobe virtio_net
        mkdir -p /dev/hubs/proc
        /bin/busybox mount -t proc proc /dev/hubs/proc
        touch /dev/hubs/net
        unshare --net=/dev/hubs/net true\n"
        .to_owned();
    for (index, (_, name)) in nics().enumerate() {
        script += &format!("ip link set eth{index} netns /dev/hubs/net name {name}\n");
    }
    script
}

pub fn add_to(qemu: &mut Command) {
    for (hub, name) in nics() {
        qemu.arg("-netdev").arg(format!("hubport,id={name},hubid={hub}"));
        qemu.arg("-device").arg(format!("virtio-net-pci,netdev={name},romfile="));
    }
}

/// Each NIC's hub and name.
fn nics() -> impl Iterator<Item = (u8, String)> {
    (0..HUBS).flat_map(|hub| [(hub, format!("hub{hub}")), (hub, format!("to-hub{hub}"))])
}
