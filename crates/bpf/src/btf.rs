//! Finding a structure's member in the kernel's type information. Programs in
//! Rust get no relocations for that, and aya keeps the members to itself.

use anyhow::{Context, Result, ensure};

const MAGIC_AND_VERSION: u32 = 0x0001_eb9f;
const STRUCT: u32 = 4;
const UNION: u32 = 5;
/// The words of a type's header, and of one member of a structure.
const RECORD: usize = 3;
/// How deep to look into nameless structures and unions.
const MAX_NESTING: u32 = 8;

pub struct Types<'a> {
    /// By type ID, less one: the type's bytes.
    types: Vec<&'a [u8]>,
    strings: &'a [u8],
}

fn word(bytes: &[u8], index: usize) -> Option<u32> {
    bytes.get(index * 4..)?.first_chunk().copied().map(u32::from_ne_bytes)
}

fn kind(record: &[u8]) -> Option<u32> {
    Some(word(record, 1)? >> 24 & 0x7f)
}

/// The bytes of the type that `rest` starts with.
fn length(rest: &[u8]) -> Option<usize> {
    let items = (word(rest, 1)? & 0xff_ffff) as usize;
    let extra = match kind(rest)? {
        // Integer, variable, declaration tag.
        1 | 14 | 17 => 1,
        // Array.
        3 => 3,
        // Enumeration, prototype.
        6 | 13 => 2 * items,
        // With data sections and 64-bit enumerations.
        STRUCT | UNION | 15 | 19 => RECORD * items,
        2 | 7..=12 | 16 | 18 => 0,
        _ => return None,
    };
    Some((RECORD + extra) * 4)
}

impl<'a> Types<'a> {
    /// Stops at a kind that it does not know, since that has no known length.
    pub fn parse(data: &'a [u8]) -> Result<Self> {
        let header = |index| word(data, index).context("the BTF is cut short");
        ensure!(header(0)? & 0xff_ffff == MAGIC_AND_VERSION, "the BTF has an unknown format");
        let section = |index| {
            let start = header(1)? as usize + header(index)? as usize;
            data.get(start..start + header(index + 1)? as usize).context("the BTF is cut short")
        };
        let (mut rest, mut types) = (section(2)?, Vec::new());
        while let Some((record, after)) = length(rest).and_then(|len| rest.split_at_checked(len)) {
            types.push(record);
            rest = after;
        }
        Ok(Self { types, strings: section(4)? })
    }

    fn is_named(&self, record: &[u8], name: &str) -> bool {
        let text = word(record, 0).and_then(|offset| self.strings.get(offset as usize..));
        text.and_then(|text| text.strip_prefix(name.as_bytes())?.first()) == Some(&0)
    }

    /// In bytes.
    pub fn offset(&self, structure: &str, member: &str) -> Result<u16> {
        (self.types.iter())
            .filter(|record| kind(record) == Some(STRUCT) && self.is_named(record, structure))
            .find_map(|record| self.bit_offset(record, member, MAX_NESTING))
            .and_then(|bits| u16::try_from(bits / 8).ok())
            .with_context(|| format!("the kernel's struct {structure} has no member {member}"))
    }

    fn bit_offset(&self, record: &[u8], name: &str, depth: u32) -> Option<u32> {
        kind(record).filter(|kind| matches!(*kind, STRUCT | UNION))?;
        record.chunks_exact(RECORD * 4).skip(1).find_map(|member| {
            // The top byte may hold a bit field's width.
            let offset = word(member, 2)? & 0xff_ffff;
            if !self.is_named(member, "") {
                return self.is_named(member, name).then_some(offset);
            }
            let inner = self.types.get((word(member, 1)? as usize).checked_sub(1)?)?;
            Some(offset + self.bit_offset(inner, name, depth.checked_sub(1)?)?)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `struct s { int a; union { int b; }; }`, with the union at byte 8.
    fn sample() -> Vec<u8> {
        let int = [0, 1 << 24, 4, 32];
        let union = [0, UNION << 24 | 1, 4, 5, 1, 0];
        let structure = [1, STRUCT << 24 | 2, 12, 3, 1, 32, 0, 2, 64];
        let types = [&int[..], &union, &structure].concat();
        let (len, strings) = (types.len() as u32 * 4, b"\0s\0a\0b\0");
        let words = [vec![MAGIC_AND_VERSION, 24, 0, len, len, strings.len() as u32], types];
        [bytemuck::cast_slice(&words.concat()), &strings[..]].concat()
    }

    #[test]
    fn members_are_found_inside_nameless_unions() {
        let data = sample();
        let types = Types::parse(&data).unwrap();
        assert_eq!((types.offset("s", "a").unwrap(), types.offset("s", "b").unwrap()), (4, 8));
        assert!(types.offset("s", "c").is_err());
    }

    #[test]
    fn a_file_that_is_cut_short_is_refused() {
        let data = sample();
        for len in 0..data.len() {
            assert!(Types::parse(&data[..len]).is_err(), "{len} bytes");
        }
    }

    /// Every value of every byte. A member can be found only under a name that is there.
    #[test]
    fn a_damaged_name_finds_no_member() {
        let names = sample().len() - 7;
        for index in 0..sample().len() {
            for byte in 0..=u8::MAX {
                let mut data = sample();
                data[index] = byte;
                let found = Types::parse(&data).and_then(|types| types.offset("s", "b")).ok();
                let is_there = |name: &[u8]| data[names..].windows(2).any(|pair| pair == name);
                if !is_there(b"s\0") || !is_there(b"b\0") {
                    assert_eq!(found, None, "byte {index} is {byte}");
                }
            }
        }
    }
}
