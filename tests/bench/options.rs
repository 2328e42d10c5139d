//! What the benchmarks' options have in common.

use anyhow::Result;
use weir_api::rate::{Direction, Rate};
use weir_tests::{needs::Need, shaper::Shaper};

pub fn direction(name: &str) -> Result<Direction, &'static str> {
    Direction::BOTH.into_iter().find(|way| way.as_str() == name).ok_or("not ingress or egress")
}

/// Rates with spaces between them.
pub fn rates(text: &str) -> Result<Vec<Rate>> {
    Ok(text.split(' ').map(str::parse).collect::<Result<_, _>>()?)
}

pub fn or<'a, T>(chosen: &'a [T], usual: &'a [T]) -> &'a [T] {
    if chosen.is_empty() { usual } else { chosen }
}

/// Those of `shapers` that the kernel has. One that was asked for by name must be there.
pub fn available(shapers: &[Shaper], named: &[Shaper]) -> Result<Vec<Shaper>> {
    let mut found = Vec::new();
    for &shaper in shapers {
        match shaper.need().map_or(Ok(()), Need::probe) {
            Err(error) if named.contains(&shaper) => return Err(error),
            Err(_) => {}
            Ok(()) => found.push(shaper),
        }
    }
    Ok(found)
}
