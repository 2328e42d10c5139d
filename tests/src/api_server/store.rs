//! The mock's objects, as a log of changes.

use std::collections::BTreeMap;

use serde_json::{Value, json};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Resource {
    Nodes,
    Namespaces,
    Pods,
    Events,
    TrafficPolicies,
}

pub struct Change {
    resource: Resource,
    /// A watch event's `type`.
    pub kind: &'static str,
    pub object: Value,
}

/// The Nth change has the resource version N.
#[derive(Default)]
pub struct Store(Vec<Change>);

impl Store {
    pub fn version(&self) -> u64 {
        self.0.len() as u64
    }

    pub fn put(&mut self, resource: Resource, object: Value) -> u64 {
        let exists = self.objects_at(resource, self.version()).any(|old| key(old) == key(&object));
        self.push(resource, if exists { "MODIFIED" } else { "ADDED" }, object)
    }

    pub fn delete(&mut self, resource: Resource, object: Value) {
        self.push(resource, "DELETED", object);
    }

    pub fn changes(
        &self,
        resource: Resource,
        after: u64,
        up_to: u64,
    ) -> impl Iterator<Item = &Change> {
        let changes = self.0.iter().take(up_to as usize).skip(after as usize);
        changes.filter(move |change| change.resource == resource)
    }

    pub fn objects_at(&self, resource: Resource, version: u64) -> impl Iterator<Item = &Value> {
        let mut objects = BTreeMap::new();
        for change in self.changes(resource, 0, version) {
            if change.kind == "DELETED" {
                objects.remove(&key(&change.object));
            } else {
                objects.insert(key(&change.object), &change.object);
            }
        }
        objects.into_values()
    }

    fn push(&mut self, resource: Resource, kind: &'static str, mut object: Value) -> u64 {
        object["metadata"]["resourceVersion"] = json!((self.version() + 1).to_string());
        self.0.push(Change { resource, kind, object });
        self.version()
    }
}

fn key(object: &Value) -> [Option<&str>; 2] {
    ["namespace", "name"].map(|field| object["metadata"][field].as_str())
}
