//! What a config says about bandwidth.

use ipnet::IpNet;
use weir_api::{
    annotations::{self, Annotations},
    controls::ControlTerms,
    json::{Object, Result, Value},
    rate::{Bandwidth, Burst, Direction, Limit, PerDirection, Rate},
    record::{MAX_UNSHAPED_SUBNETS, RecordLimits},
    sharing::{Guarantee, ShareTerms},
};

const RATE: PerDirection<&str> = PerDirection { ingress: "ingressRate", egress: "egressRate" };
const BURST: PerDirection<&str> = PerDirection { ingress: "ingressBurst", egress: "egressBurst" };
const GUARANTEE: PerDirection<&str> =
    PerDirection { ingress: "ingressGuarantee", egress: "egressGuarantee" };
const PACKET_RATE: PerDirection<&str> =
    PerDirection { ingress: "ingressPacketRate", egress: "egressPacketRate" };
const CONNECTION_RATE: PerDirection<&str> =
    PerDirection { ingress: "ingressConnectionRate", egress: "egressConnectionRate" };
const POD_ANNOTATIONS: &str = "io.kubernetes.cri.pod-annotations";

/// The stock plugin's four keys, in bits.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
struct Block {
    rate: PerDirection<u64>,
    burst: PerDirection<u64>,
}

impl Block {
    /// `None` if the object has none of the keys.
    fn parse(object: &Object<'_>) -> Result<Option<Self>> {
        let mut block = None::<Self>;
        for direction in Direction::BOTH {
            if let Some(value) = object.get(RATE[direction]) {
                let quantity = |value: &Value<'_>| quantity(value, Rate::bits_per_second);
                block.get_or_insert_default().rate[direction] = bits(&value, quantity)?;
            }
            if let Some(value) = object.get(BURST[direction]) {
                let (block, burst) =
                    (block.get_or_insert_default(), bits(&value, |it| quantity(it, Burst::bits))?);
                if block.rate[direction] == 0 && Burst::from_cni(burst).is_some() {
                    return Err(value.error(format_args!("{burst} needs an {}", RATE[direction])));
                }
                block.burst[direction] = burst;
            }
        }
        Ok(block)
    }

    /// The stock plugin takes any rate, so one out of range gets the nearest.
    fn bandwidths(&self) -> PerDirection<Option<Bandwidth>> {
        PerDirection::from_fn(|direction| {
            (self.rate[direction] != 0).then(|| Bandwidth {
                rate: Rate::clamped(self.rate[direction]),
                burst: Burst::from_cni(self.burst[direction]),
            })
        })
    }

    fn limits(&self) -> PerDirection<Option<Limit>> {
        let bandwidths = self.bandwidths();
        PerDirection::from_fn(|it| Some(bandwidths[it].map_or(Limit::Unlimited, Limit::Limited)))
    }

    /// A runtime always sends a placeholder burst, so any other is a user's.
    fn is_a_users(&self) -> bool {
        Direction::BOTH.iter().any(|it| self.rate[*it] != 0 && self.burst[*it] < Burst::PLACEHOLDER)
    }
}

fn bits(value: &Value<'_>, quantity: impl Fn(&Value<'_>) -> Result<u64>) -> Result<u64> {
    value.whole().map_or_else(|| quantity(value), Ok)
}

fn quantity<T>(value: &Value<'_>, bits: fn(T) -> u64) -> Result<u64>
where
    T: std::str::FromStr<Err: std::fmt::Display>,
{
    value.parse_scalar().map(bits)
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Limits {
    fixed: Option<Block>,
    runtime: Option<Block>,
    capability: bool,
    unshaped_subnets: Vec<IpNet>,
    shaped_subnets: Vec<IpNet>,
    share: ShareTerms,
    controls: ControlTerms,
    /// Those that Weir reads. `None` if the runtime does not send annotations.
    pub annotations: Option<Annotations>,
}

impl Limits {
    pub(super) fn parse(root: &Object<'_>) -> Result<Self> {
        let runtime = root.object("runtimeConfig")?;
        // The stock plugin does not read `capabilities`, so any shape will do.
        let declared = (root.object("capabilities").ok())
            .and_then(|capabilities| capabilities.get("bandwidth")?.flag().ok());
        Ok(Self {
            fixed: Block::parse(root)?,
            runtime: Block::parse(&runtime.object("bandwidth")?)?,
            capability: declared == Some(true) || runtime.get("bandwidth").is_some(),
            unshaped_subnets: subnets(root, "unshapedSubnets")?,
            shaped_subnets: subnets(root, "shapedSubnets")?,
            share: share_terms(root)?,
            controls: control_terms(root)?,
            annotations: runtime.read(POD_ANNOTATIONS, our_annotations)?,
        })
    }

    /// Multus sends a selection's bandwidth, which is for one secondary
    /// interface, in the same place as the pod's.
    pub fn for_record(&self, primary: bool) -> RecordLimits {
        let (selected, runtime) = match self.runtime {
            Some(block) if !primary && block.is_a_users() => (Some(block), None),
            other => (None, other),
        };
        RecordLimits {
            config: self.fixed.or(selected).map(|block| block.limits()).unwrap_or_default(),
            runtime: runtime.map(|block| block.bandwidths()).unwrap_or_default(),
            annotations: self.annotations.clone().unwrap_or_default(),
            capability: self.capability,
            unshaped_subnets: self.unshaped_subnets.clone(),
            shaped_subnets: self.shaped_subnets.clone(),
            share: self.share,
            controls: self.controls,
        }
    }
}

fn subnets(root: &Object<'_>, key: &str) -> Result<Vec<IpNet>> {
    let subnet = |value: &Value<'_>| value.parse_as::<IpNet>("a subnet such as 10.0.0.0/8");
    Ok(root.list(key, MAX_UNSHAPED_SUBNETS, subnet)?.iter().map(IpNet::trunc).collect())
}

fn share_terms(root: &Object<'_>) -> Result<ShareTerms> {
    let mut terms = ShareTerms { class: root.read("class", Value::parse)?, ..Default::default() };
    for direction in Direction::BOTH {
        let bits = |value: &Value<'_>| quantity(value, Guarantee::bits_per_second);
        terms.guarantee[direction] = root.read(GUARANTEE[direction], bits)?.map(Guarantee::from);
    }
    Ok(terms)
}

/// A rate of 0 is the same as none, since templates write that for a key that is not set.
fn control_terms(root: &Object<'_>) -> Result<ControlTerms> {
    let mut terms =
        ControlTerms { dscp: root.read("dscp", Value::parse_scalar)?, ..Default::default() };
    let rate = |key| {
        root.get(key).filter(|it| it.whole() != Some(0)).map(|it| it.parse_scalar()).transpose()
    };
    for direction in Direction::BOTH {
        terms.packet_rate[direction] = rate(PACKET_RATE[direction])?;
        terms.connection_rate[direction] = rate(CONNECTION_RATE[direction])?;
    }
    Ok(terms)
}

fn our_annotations(value: &Value<'_>) -> Result<Annotations> {
    let all = value.object()?;
    let ours = all.iter().filter(|(key, _)| annotations::is_ours(key));
    Ok(ours.map(|(key, value)| (key.to_owned(), value.scalar())).collect())
}

/// Whether the call itself asks for a limit. The agent may know of others.
pub fn shows_limit(limits: &RecordLimits) -> bool {
    let ControlTerms { packet_rate, connection_rate, .. } = limits.controls;
    let keys = [annotations::PACKET_RATE, annotations::CONNECTION_RATE];
    let is_annotated =
        |direction| keys.iter().any(|it| limits.annotations.contains_key(it[direction]));
    let has_rate = |it| packet_rate[it].or(connection_rate[it]).is_some() || is_annotated(it);
    if Direction::BOTH.into_iter().any(has_rate) {
        return true;
    }
    Direction::BOTH.into_iter().any(|direction| match limits.config[direction] {
        Some(limit) => limit != Limit::Unlimited,
        None => {
            limits.runtime[direction].is_some()
                || [annotations::BANDWIDTH, annotations::STANDARD_BANDWIDTH]
                    .iter()
                    .any(|keys| limits.annotations.contains_key(keys[direction]))
        }
    })
}
