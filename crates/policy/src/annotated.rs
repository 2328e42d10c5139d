//! Reading one annotation's value.

use std::{fmt, str::FromStr};

use ipnet::IpNet;
use weir_api::{annotations::Annotations, text::Quoted};

use crate::{keys::Object, values::Subnets};

/// The annotations of one pod, namespace or node.
#[derive(Debug, Clone, Copy)]
pub struct Annotated<'a> {
    pub object: Object,
    pub annotations: Option<&'a Annotations>,
    /// What each key that has a bad value had before.
    pub last_good: Option<&'a Annotations>,
}

impl Annotated<'_> {
    /// A bad value is noted, and the last good one counts if there is any.
    pub fn read<T: FromStr<Err: fmt::Display>>(
        self,
        key: &str,
        invalid: &mut Vec<String>,
    ) -> Option<T> {
        match self.annotations?.get(key)?.parse() {
            Ok(value) => Some(value),
            Err(error) => self.fall_back(key, error, invalid)?.parse().ok(),
        }
    }

    /// The good entries of a list count beside a bad one, and so does the last good list.
    pub fn subnets(self, key: &str, invalid: &mut Vec<String>) -> Vec<IpNet> {
        let Some(text) = self.annotations.and_then(|it| it.get(key)) else { return Vec::new() };
        let Subnets { mut good, problem } = Subnets::read(text);
        if let Some(kept) = problem.and_then(|problem| self.fall_back(key, problem, invalid)) {
            good.extend(Subnets::read(&kept).good);
        }
        good
    }

    pub fn stray_keys(self) -> Vec<String> {
        self.annotations.map(|it| self.object.stray_keys(it)).unwrap_or_default()
    }

    fn fall_back(
        self,
        key: &str,
        problem: impl fmt::Display,
        invalid: &mut Vec<String>,
    ) -> Option<String> {
        let kept = self.last_good.and_then(|it| it.get(key));
        let outcome = kept.map(|it| format!("; {} stays in force", Quoted(it))).unwrap_or_default();
        invalid.push(format!("the {}'s {key}: {problem}{outcome}", self.object));
        kept.cloned()
    }
}
