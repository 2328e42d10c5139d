//! JSON read as CNI plugins read it: keys match in any letter case, the last
//! duplicate wins, `null` means absent, and numbers may be quoted. Every error
//! names the key and the value.

use std::{fmt, ops::RangeInclusive, str::FromStr};

use serde::{Deserialize, Deserializer, de};
use serde_json::value::RawValue;

use crate::{
    any_case,
    text::{Printable, Quoted},
};

/// What is wrong with a config, starting with the path to the key.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub String);

pub type Result<T> = std::result::Result<T, Error>;

/// How deep arrays and objects may nest. Real configs reach 6.
pub const MAX_DEPTH: usize = 64;

/// A value that is parsed only when asked for, with the path that led to it.
#[derive(Debug, Clone)]
pub struct Value<'a> {
    path: String,
    raw: &'a RawValue,
}

#[derive(Debug, Clone, Default)]
pub struct Object<'a> {
    path: String,
    entries: Vec<(String, &'a RawValue)>,
}

struct Entries;

impl<'a> de::Visitor<'a> for Entries {
    type Value = Vec<(String, &'a RawValue)>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON object")
    }

    fn visit_map<A: de::MapAccess<'a>>(
        self,
        mut map: A,
    ) -> std::result::Result<Self::Value, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect()
    }
}

/// An object's members, in order and with duplicates, their values unparsed.
pub fn entries(text: &str) -> serde_json::Result<Vec<(String, &RawValue)>> {
    let mut parser = serde_json::Deserializer::from_str(text);
    // Going through `deserialize_any` would repeat a long string in the error.
    if !text.trim_start().starts_with('{') {
        return Err(de::Error::custom(format_args!("{} is not a JSON object", Quoted(text))));
    }
    let entries = parser.deserialize_map(Entries)?;
    parser.end().map(|()| entries)
}

fn too_deep(text: &str) -> bool {
    let (mut depth, mut quoted, mut escaped) = (0usize, false, false);
    text.bytes().any(|byte| {
        match byte {
            _ if escaped => escaped = false,
            b'\\' => escaped = quoted,
            b'"' => quoted = !quoted,
            b'[' | b'{' if !quoted => depth += 1,
            b']' | b'}' if !quoted => depth = depth.saturating_sub(1),
            _ => {}
        }
        depth > MAX_DEPTH
    })
}

impl<'a> Object<'a> {
    pub fn parse(text: &'a str) -> Result<Self> {
        if too_deep(text) {
            return Err(Error(format!("nested more than {MAX_DEPTH} deep")));
        }
        Self::parse_any_depth(text).map_err(|error| Error(error.to_string()))
    }

    /// For a document of someone else's, on which Weir can set no limit. Parsing
    /// does not recurse; a caller that does has to bound that itself.
    pub fn parse_any_depth(text: &'a str) -> serde_json::Result<Self> {
        Ok(Self { path: String::new(), entries: entries(text)? })
    }

    fn path_to(&self, key: &str) -> String {
        match self.path.as_str() {
            "" => key.to_owned(),
            path => format!("{path}.{key}"),
        }
    }

    fn value(&self, key: &str, raw: &'a RawValue) -> Option<Value<'a>> {
        (raw.get() != "null").then(|| Value { path: self.path_to(key), raw })
    }

    pub fn get(&self, key: &str) -> Option<Value<'a>> {
        self.value(key, self.get_raw(key)?)
    }

    /// The value's text, even if that is `null`.
    pub fn get_raw(&self, key: &str) -> Option<&'a RawValue> {
        any_case::find(self.iter_raw(), key)
    }

    /// `None` also when the value is of another type.
    pub fn get_as<T: Deserialize<'a>>(&self, key: &str) -> Option<T> {
        serde_json::from_str(self.get_raw(key)?.get()).ok()
    }

    /// Reads a key that may be absent.
    pub fn read<T>(
        &self,
        key: &str,
        read: impl FnOnce(&Value<'a>) -> Result<T>,
    ) -> Result<Option<T>> {
        self.get(key).as_ref().map(read).transpose()
    }

    pub fn required(&self, key: &str) -> Result<Value<'a>> {
        self.get(key).ok_or_else(|| Error(format!("{} is missing", self.path_to(key))))
    }

    /// An absent object is an empty one.
    pub fn object(&self, key: &str) -> Result<Self> {
        let empty = || Self { path: self.path_to(key), entries: Vec::new() };
        Ok(self.read(key, Value::object)?.unwrap_or_else(empty))
    }

    /// An absent list is an empty one.
    pub fn list<T>(
        &self,
        key: &str,
        most: usize,
        read: impl FnMut(&Value<'a>) -> Result<T>,
    ) -> Result<Vec<T>> {
        self.read(key, |list| list.items(most))?.iter().flatten().map(read).collect()
    }

    /// Refuses any key that is in none of the lists, or is there twice.
    pub fn only(&self, known: &[&[&str]]) -> Result<()> {
        let (known, path) = (known.concat(), Printable(&self.path));
        let mut seen = Vec::new();
        for (key, _) in &self.entries {
            let Some(name) = known.iter().find(|name| any_case::matches(name, key)) else {
                let (key, known) = (Quoted(key), known.join(", "));
                return Err(Error(format!("{path}: unknown key {key}; the keys are {known}")));
            };
            if seen.contains(&name) {
                return Err(Error(format!("{path}: the key \"{name}\" is there twice")));
            }
            seen.push(name);
        }
        Ok(())
    }

    /// Each key as it is spelled, duplicates included.
    pub fn iter(&self) -> impl Iterator<Item = (&str, Value<'a>)> {
        self.entries.iter().filter_map(|(key, raw)| Some((key.as_str(), self.value(key, raw)?)))
    }

    /// The same with each value's text, `null` included.
    pub fn iter_raw(&self) -> impl Iterator<Item = (&str, &'a RawValue)> {
        self.entries.iter().map(|(key, raw)| (key.as_str(), *raw))
    }
}

impl<'a> Value<'a> {
    /// A whole document, which errors call `name`.
    pub fn document(name: &str, text: &'a str) -> Result<Self> {
        if too_deep(text) {
            return Err(Error(format!("{name}: nested more than {MAX_DEPTH} deep")));
        }
        let raw = serde_json::from_str(crate::text::without_bom(text))
            .map_err(|error| Error(format!("{name}: {} is not JSON: {error}", Quoted(text))))?;
        Ok(Self { path: name.to_owned(), raw })
    }

    /// The text exactly as it came.
    pub fn raw(&self) -> &'a RawValue {
        self.raw
    }

    pub fn error(&self, problem: impl fmt::Display) -> Error {
        Error(format!("{}: {problem}", Printable(&self.path)))
    }

    /// `expected` completes "... is not".
    pub fn is_not(&self, expected: impl fmt::Display) -> Error {
        self.error(format_args!("{} is not {expected}", Quoted(&self.scalar())))
    }

    /// A string's content, or any other value's JSON.
    pub fn scalar(&self) -> String {
        serde_json::from_str(self.raw.get()).unwrap_or_else(|_| self.raw.get().to_owned())
    }

    pub fn text(&self) -> Result<String> {
        serde_json::from_str(self.raw.get()).map_err(|_| self.is_not("a string"))
    }

    /// For types whose error repeats the text and says what is accepted.
    pub fn parse<T: FromStr<Err: fmt::Display>>(&self) -> Result<T> {
        self.text()?.parse().map_err(|error| self.error(error))
    }

    /// The same for a value that may be a number.
    pub fn parse_scalar<T: FromStr<Err: fmt::Display>>(&self) -> Result<T> {
        self.scalar().parse().map_err(|error| self.error(error))
    }

    pub fn parse_as<T: FromStr>(&self, expected: &str) -> Result<T> {
        self.scalar().trim().parse().map_err(|_| self.is_not(expected))
    }

    /// The value as a whole number, quoted or not, and with or without `.0`.
    pub fn whole(&self) -> Option<u64> {
        let text = self.scalar();
        let (whole, fraction) = text.trim().split_once('.').unwrap_or((text.trim(), ""));
        whole.parse().ok().filter(|_| fraction.bytes().all(|digit| digit == b'0'))
    }

    pub fn number<T>(&self, range: RangeInclusive<T>) -> Result<T>
    where
        T: TryFrom<u64> + PartialOrd + fmt::Display,
    {
        let number = self.whole().and_then(|number| T::try_from(number).ok());
        number.filter(|number| range.contains(number)).ok_or_else(|| {
            self.is_not(format_args!("a whole number from {} to {}", range.start(), range.end()))
        })
    }

    pub fn flag(&self) -> Result<bool> {
        self.choice(&[("true", true), ("false", false), ("1", true), ("0", false)])
    }

    pub fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Result<T> {
        let text = self.whole().map_or_else(|| self.scalar(), |number| number.to_string());
        let found = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim()));
        found.map(|(_, choice)| *choice).ok_or_else(|| {
            let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
            self.is_not(format_args!("one of {}", names.join(", ")))
        })
    }

    pub fn object(&self) -> Result<Object<'a>> {
        let entries = entries(self.raw.get()).map_err(|_| self.is_not("an object"))?;
        Ok(Object { path: self.path.clone(), entries })
    }

    pub fn items(&self, most: usize) -> Result<Vec<Self>> {
        let items: Vec<&RawValue> =
            serde_json::from_str(self.raw.get()).map_err(|_| self.is_not("a list"))?;
        if items.len() > most {
            return Err(self.error(format_args!("{} entries; the most is {most}", items.len())));
        }
        let item = |(index, raw)| Self { path: format!("{}[{index}]", self.path), raw };
        Ok(items.into_iter().enumerate().map(item).collect())
    }
}
