//! One request to the mock, in Kubernetes' terms.

use std::{
    collections::BTreeMap,
    io::{BufRead, BufReader, Read},
    net::TcpStream,
    time::Instant,
};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::Resource;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verb {
    Get,
    List,
    Watch,
    Create,
    Patch,
}

#[derive(Debug, Clone)]
pub struct ApiRequest {
    pub at: Instant,
    pub verb: Verb,
    pub resource: Resource,
    /// The field selector, with the namespace and the name from the path.
    pub fields: BTreeMap<String, String>,
    /// Whether it asks for `PartialObjectMetadata`.
    pub is_metadata_only: bool,
    /// Null if there is none.
    pub body: Value,
    query: BTreeMap<String, String>,
}

impl ApiRequest {
    pub(super) fn read(stream: &mut TcpStream) -> Result<Self> {
        let (mut reader, mut head) = (BufReader::new(stream), Vec::new());
        while !head.ends_with(b"\r\n\r\n") {
            ensure!(reader.read_until(b'\n', &mut head)? > 0, "the request ends early");
        }
        let mut headers = [httparse::EMPTY_HEADER; 32];
        let mut http = httparse::Request::new(&mut headers);
        http.parse(&head)?;
        let header = |name: &str| {
            let found = http.headers.iter().find(|header| header.name.eq_ignore_ascii_case(name));
            str::from_utf8(found?.value).ok()
        };
        let mut body = vec![0; header("content-length").unwrap_or("0").parse()?];
        reader.read_exact(&mut body)?;

        let target = http.path.context("no path")?;
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let query: BTreeMap<_, _> = form_urlencoded::parse(query.as_bytes()).into_owned().collect();
        let (namespace, resource, name) = match path.split('/').collect::<Vec<_>>()[..] {
            ["", "api", "v1", resource] | ["", "apis", "weir.cni", "v1alpha1", resource] => {
                (None, resource, None)
            }
            ["", "api", "v1", resource, name] | ["", "api", "v1", resource, name, "status"] => {
                (None, resource, Some(name))
            }
            ["", "api", "v1", "namespaces", namespace, resource, ref name @ ..] => {
                (Some(namespace), resource, name.first().copied())
            }
            _ => bail!("the mock has no {path}"),
        };
        let selector = query.get("fieldSelector").map_or("", String::as_str);
        let mut fields: Vec<_> =
            selector.split(',').filter_map(|term| term.split_once('=')).collect();
        fields.extend(namespace.map(|namespace| ("metadata.namespace", namespace)));
        fields.extend(name.map(|name| ("metadata.name", name)));
        let verb = match http.method {
            Some("POST") => Verb::Create,
            Some("PATCH") => Verb::Patch,
            _ if name.is_some() => Verb::Get,
            _ if query.contains_key("watch") => Verb::Watch,
            _ => Verb::List,
        };
        Ok(Self {
            at: Instant::now(),
            verb,
            resource: serde_json::from_value(json!(resource))?,
            fields: fields.into_iter().map(|(key, value)| (key.into(), value.into())).collect(),
            is_metadata_only: header("accept").is_some_and(|accept| accept.contains("as=Partial")),
            body: serde_json::from_slice(&body).unwrap_or_default(),
            query,
        })
    }

    /// A parameter of the query.
    pub fn param(&self, key: &str) -> Option<&str> {
        self.query.get(key).map(String::as_str)
    }

    /// Its `resourceVersion`. A list without one is a consistent read.
    pub fn version(&self) -> Option<u64> {
        self.param("resourceVersion")?.parse().ok()
    }

    /// The object as this request gets it, if it does.
    pub(super) fn select(&self, object: &Value) -> Option<Value> {
        for (field, wanted) in &self.fields {
            if object.pointer(&format!("/{}", field.replace('.', "/")))? != wanted {
                return None;
            }
        }
        if self.is_metadata_only {
            return Some(json!({"metadata": object["metadata"]}));
        }
        Some(object.clone())
    }
}
