//! The values that only annotations have.

use std::str::FromStr;

use ipnet::IpNet;
use weir_api::{record::MAX_UNSHAPED_SUBNETS, text::Quoted};

/// `true` or `false`, in any letter case.
pub struct Switch(pub bool);

impl FromStr for Switch {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let value = text.trim().to_ascii_lowercase().parse();
        value.map(Self).map_err(|_| format!("{} is neither true nor false", Quoted(text)))
    }
}

/// CIDRs, with commas or white space between them.
#[derive(Debug, Default)]
pub struct Subnets {
    pub good: Vec<IpNet>,
    /// The first.
    pub problem: Option<String>,
}

impl Subnets {
    pub fn read(text: &str) -> Self {
        let mut subnets = Self::default();
        let parts = text.split(|c: char| c == ',' || c.is_whitespace());
        for (index, part) in parts.filter(|part| !part.is_empty()).enumerate() {
            if index == MAX_UNSHAPED_SUBNETS {
                let problem = format!("it lists more than {MAX_UNSHAPED_SUBNETS} subnets");
                return Self { good: Vec::new(), problem: Some(problem) };
            }
            match part.parse() {
                Ok(subnet) => subnets.good.push(subnet),
                Err(_) if subnets.problem.is_some() => {}
                Err(_) => {
                    let problem = format!("{} is not a CIDR such as 10.0.0.0/8", Quoted(part));
                    subnets.problem = Some(problem);
                }
            }
        }
        // `10.1.0.0/1 6` must not exempt half of all addresses.
        if subnets.problem.is_some() {
            subnets.good.retain(|subnet| *subnet == subnet.trunc());
        }
        subnets
    }
}
