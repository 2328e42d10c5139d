//! bond-cni's keys, and Weir's additions to them.

use weir_api::{
    bond::{BondMode, BondOptions, MacPolicy, XmitHashPolicy},
    bond_keys::read_links,
    json::{Object, Result, Value},
    names::IfName,
};
use weir_wiring::bond::{DriverOptions, HashPolicy, LacpRate, Mode};

const DEFAULT_MIIMON: u32 = 100;

const MODES: [(&str, Mode); 7] = [
    ("active-backup", Mode::ActiveBackup),
    ("balance-rr", Mode::BalanceRr),
    ("balance-xor", Mode::BalanceXor),
    ("broadcast", Mode::Broadcast),
    ("802.3ad", Mode::Ieee8023Ad),
    ("balance-tlb", Mode::BalanceTlb),
    ("balance-alb", Mode::BalanceAlb),
];

const HASH_POLICIES: [(&str, HashPolicy); 6] = [
    ("layer2", HashPolicy::Layer2),
    ("layer2+3", HashPolicy::Layer23),
    ("layer3+4", HashPolicy::Layer34),
    ("encap2+3", HashPolicy::Encap23),
    ("encap3+4", HashPolicy::Encap34),
    ("vlan+srcmac", HashPolicy::VlanSrcMac),
];

const MAC_POLICIES: [(&str, MacPolicy); 6] = [
    ("0", MacPolicy::None),
    ("1", MacPolicy::Active),
    ("2", MacPolicy::Follow),
    ("none", MacPolicy::None),
    ("active", MacPolicy::Active),
    ("follow", MacPolicy::Follow),
];

const DATAPATHS: [(&str, Datapath); 3] =
    [("auto", Datapath::Auto), ("ebpf", Datapath::Ebpf), ("kernel", Datapath::Kernel)];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Datapath {
    /// eBPF, unless the members turn out not to be Ethernet. `balance-xor` stays with the
    /// kernel's driver where there is one, as in release 0.1.0.
    Auto,
    Ebpf,
    Kernel,
}

/// A bond over links that the pod has to itself.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct BondConfig {
    pub links: Vec<IfName>,
    pub links_in_container: bool,
    pub mac_policy: MacPolicy,
    pub all_members_active: bool,
    pub datapath: Datapath,
    pub options: BondOptions,
    pub driver: DriverOptions,
}

impl BondConfig {
    pub(super) fn parse(root: &Object<'_>) -> Result<Self> {
        let links = read_links(root, str::parse::<IfName>)?;
        if links.len() < 2 {
            return Err(root.required("links")?.is_not("a list of two or more links"));
        }
        let (mut options, driver) = (BondOptions::read(root)?, driver_options(root)?);
        if (options.primary.as_ref())
            .is_some_and(|it| !links.iter().any(|link| link.as_str() == it))
        {
            return Err(root.required("primary")?.is_not("one of the links"));
        }
        let datapath = root.read("datapath", |value| value.choice(&DATAPATHS))?;
        let datapath = match (datapath.unwrap_or(Datapath::Auto), in_ebpf(root, driver)) {
            (Datapath::Ebpf, Err(error)) => return Err(error),
            (_, Err(_)) => Datapath::Kernel,
            (datapath, Ok(chosen)) => {
                (options.mode, options.xmit_hash_policy) = chosen;
                datapath
            }
        };
        let mac_policy = root.read("failOverMac", |value| value.choice(&MAC_POLICIES))?;
        Ok(Self {
            links,
            links_in_container: root.read("linksInContainer", Value::flag)?.unwrap_or_default(),
            mac_policy: mac_policy.unwrap_or_default(),
            all_members_active: root.read("allSlavesActive", Value::flag)?.unwrap_or_default(),
            datapath,
            options,
            driver,
        })
    }
}

/// The mode and the hash policy, or else why eBPF cannot run them.
fn in_ebpf(root: &Object<'_>, driver: DriverOptions) -> Result<(BondMode, Option<XmitHashPolicy>)> {
    let policy = match (driver.mode, driver.hash_policy) {
        (Mode::ActiveBackup, _) => return Ok((BondMode::ActiveBackup, None)),
        (Mode::BalanceXor, None | Some(HashPolicy::Layer2)) => XmitHashPolicy::Layer2,
        (Mode::BalanceXor, Some(HashPolicy::Layer23)) => XmitHashPolicy::Layer23,
        (Mode::BalanceXor, Some(HashPolicy::Layer34)) => XmitHashPolicy::Layer34,
        (Mode::BalanceXor, _) => {
            let value = root.required("xmitHashPolicy")?;
            return Err(value.is_not("layer2, layer2+3 or layer3+4, as datapath ebpf needs"));
        }
        _ => {
            return Err(root
                .required("mode")?
                .is_not("active-backup or balance-xor, as datapath ebpf needs"));
        }
    };
    Ok((BondMode::BalanceXor, Some(policy)))
}

fn driver_options(root: &Object<'_>) -> Result<DriverOptions> {
    let mode = root.read("mode", |value| value.choice(&MODES))?.unwrap_or(Mode::ActiveBackup);
    let tlb_dynamic_lb = root.read("tlbDynamicLb", |value| match mode {
        Mode::BalanceTlb | Mode::BalanceAlb => value.flag(),
        _ => Err(value.error(format_args!("needs mode balance-tlb or balance-alb, not {mode}"))),
    })?;
    let rates = [("slow", LacpRate::Slow), ("fast", LacpRate::Fast)];
    // bond-cni ignores this key, so it may be there in any mode.
    let lacp_rate = root.get("lacpRate").filter(|_| mode == Mode::Ieee8023Ad);
    let miimon = root.read("miimon", |value| value.number(0..=i32::MAX as u32))?;
    let hash_policy = root.get("xmitHashPolicy").filter(|value| !value.scalar().is_empty());
    Ok(DriverOptions {
        mode,
        miimon: miimon.unwrap_or(DEFAULT_MIIMON),
        hash_policy: hash_policy.map(|value| value.choice(&HASH_POLICIES)).transpose()?,
        tlb_dynamic_lb,
        lacp_rate: lacp_rate.map(|value| value.choice(&rates)).transpose()?,
    })
}
