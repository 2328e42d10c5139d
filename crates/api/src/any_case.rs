//! Keys in any letter case: the rule, and its use in derived structs.
//!
//! Every JSON document is read through [`crate::json::Object`]. The node config is
//! YAML, in which only the field's type says whether `no` or `007` is text, so it
//! stays with serde and has its keys respelt on the way.

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{DeserializeSeed, IntoDeserializer, MapAccess, Visitor},
    forward_to_deserialize_any,
};

/// Whether two spellings are the same key.
pub fn matches(key: &str, other: &str) -> bool {
    key.eq_ignore_ascii_case(other)
}

/// A key's value, as CNI runtimes and plugins find it: the last duplicate wins.
pub fn find<K: AsRef<str>, V>(members: impl IntoIterator<Item = (K, V)>, key: &str) -> Option<V> {
    let found = members.into_iter().filter(|(name, _)| matches(name.as_ref(), key)).last();
    found.map(|(_, value)| value)
}

/// A struct whose own keys match in any case. Its fields are read as usual.
#[derive(Debug)]
pub struct AnyCase<T>(pub T);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for AnyCase<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        T::deserialize(Respelt { inner: deserializer, fields: &[] }).map(Self)
    }
}

/// For `#[serde(deserialize_with)]`. A section that is left empty has its
/// defaults.
pub fn read<'de, T, D>(deserializer: D) -> Result<T, D::Error>
where
    T: Default + Deserialize<'de>,
    D: Deserializer<'de>,
{
    read_optional(deserializer).map(Option::unwrap_or_default)
}

/// The same for a section whose absence means something.
pub fn read_optional<'de, T, D>(deserializer: D) -> Result<Option<T>, D::Error>
where
    T: Deserialize<'de>,
    D: Deserializer<'de>,
{
    Ok(Option::deserialize(deserializer)?.map(|AnyCase(value)| value))
}

/// Wraps in turn the deserializer, the visitor and the map.
struct Respelt<T> {
    inner: T,
    fields: &'static [&'static str],
}

impl<'de, D: Deserializer<'de>> Deserializer<'de> for Respelt<D> {
    type Error = D::Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
        self.inner.deserialize_any(visitor)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, D::Error> {
        self.inner.deserialize_struct(name, fields, Respelt { inner: visitor, fields })
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit
        unit_struct newtype_struct seq tuple tuple_struct map enum identifier ignored_any
    }
}

impl<'de, V: Visitor<'de>> Visitor<'de> for Respelt<V> {
    type Value = V::Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a mapping with any of the keys {}", self.fields.join(", "))
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<V::Value, A::Error> {
        self.inner.visit_map(Respelt { inner: map, fields: self.fields })
    }
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for Respelt<A> {
    type Error = A::Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(
        &mut self,
        seed: K,
    ) -> Result<Option<K::Value>, A::Error> {
        let Some(key) = self.inner.next_key::<String>()? else { return Ok(None) };
        let field = self.fields.iter().find(|field| matches(field, &key));
        seed.deserialize(field.copied().unwrap_or(&key).into_deserializer()).map(Some)
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, A::Error> {
        self.inner.next_value_seed(seed)
    }
}
