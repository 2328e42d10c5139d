//! The `CNI_*` variables.

use std::{collections::HashMap, fmt, path::PathBuf, str::FromStr};

use weir_api::{
    names::{AttachmentId, ContainerId, IfName, PodName},
    text::Quoted,
};

use crate::error::{Code, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::EnumString)]
#[strum(serialize_all = "UPPERCASE", parse_err_ty = String, parse_err_fn = not_a_verb)]
pub enum Verb {
    Add,
    Del,
    Check,
    Gc,
    Status,
    Version,
}

fn not_a_verb(text: &str) -> String {
    format!("{} is not ADD, DEL, CHECK, GC, STATUS or VERSION", Quoted(text))
}

/// The attachment that a call is about.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Key {
    pub container_id: ContainerId,
    pub interface: IfName,
}

impl Key {
    pub fn id(&self) -> AttachmentId {
        AttachmentId::new(&self.container_id, &self.interface)
    }

    pub fn is_primary(&self) -> bool {
        self.interface.is_primary()
    }
}

#[derive(Debug, Clone, Default)]
pub struct Environment(pub HashMap<String, String>);

impl Environment {
    pub fn of_process() -> Self {
        let variables = std::env::vars_os().filter_map(|(name, value)| {
            let name = name.into_string().ok().filter(|name| name.starts_with("CNI_"))?;
            Some((name, value.to_string_lossy().into_owned()))
        });
        Self(variables.collect())
    }

    /// Empty if it is not set.
    pub fn text(&self, name: &str) -> &str {
        self.0.get(name).map_or("", String::as_str)
    }

    fn required<T: FromStr<Err: fmt::Display>>(&self, name: &str) -> Result<T> {
        match self.text(name) {
            "" => Err(Code::ENVIRONMENT.because(format_args!("{name} is not set"))),
            text => text.parse().map_err(|error| Code::ENVIRONMENT.because(error).about(name)),
        }
    }

    pub fn verb(&self) -> Result<Verb> {
        self.required("CNI_COMMAND")
    }

    pub fn key(&self) -> Result<Key> {
        Ok(Key {
            container_id: self.required("CNI_CONTAINERID")?,
            interface: self.required("CNI_IFNAME")?,
        })
    }

    /// Absolute, since the agent opens it too.
    pub fn netns(&self) -> Result<PathBuf> {
        std::path::absolute(self.required::<PathBuf>("CNI_NETNS")?)
            .map_err(|error| Code::ENVIRONMENT.because(error).about("CNI_NETNS"))
    }

    /// One of `CNI_ARGS`' pairs. The others are meant for other plugins.
    fn argument(&self, name: &str) -> Result<Option<String>> {
        let mut pairs = self.text("CNI_ARGS").rsplit(';').filter_map(|pair| pair.split_once('='));
        match pairs.find(|(key, _)| *key == name) {
            Some((_, value)) if value.len() > PodName::MAX_LEN => {
                Err(Code::ENVIRONMENT.because(format_args!(
                    "CNI_ARGS: {name}: {} is longer than {} bytes",
                    Quoted(value),
                    PodName::MAX_LEN
                )))
            }
            Some((_, "")) | None => Ok(None),
            Some((_, value)) => Ok(Some(value.to_owned())),
        }
    }

    pub fn pod(&self) -> Result<Option<PodName>> {
        let namespace = self.argument("K8S_POD_NAMESPACE")?.unwrap_or_default();
        Ok(self.argument("K8S_POD_NAME")?.map(|name| PodName { namespace, name }))
    }

    pub fn pod_uid(&self) -> Result<Option<String>> {
        self.argument("K8S_POD_UID")
    }
}
