//! What a domain allows the twins that visit it.

use std::time::Duration;

use yaml::{Node, Result};

use crate::fields::TWINS;

const UNITS: [(&str, u32); 3] = [("KiB", 10), ("MiB", 20), ("GiB", 30)];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Twins {
    /// How many each of home's hosts may have here.
    pub most: usize,
    /// How long one is kept without a visit.
    pub idle: Duration,
    /// The longest visit.
    pub stay: Duration,
    /// In bytes, for each.
    pub memory: u64,
}

impl Default for Twins {
    fn default() -> Self {
        Self { most: 256, idle: Duration::from_secs(600), stay: Duration::from_secs(60), memory: 2 << 30 }
    }
}

impl Twins {
    pub(crate) fn parse(node: &Node) -> Result<Self> {
        let (fields, default) = (TWINS.read(node)?, Self::default());
        Ok(Self {
            most: fields.optional("most", most)?.unwrap_or(default.most),
            idle: fields.optional("idle", Node::duration)?.unwrap_or(default.idle),
            stay: fields.optional("stay", stay)?.unwrap_or(default.stay),
            memory: fields.optional("memory", memory)?.unwrap_or(default.memory),
        })
    }
}

fn most(node: &Node) -> Result<usize> {
    let most = node.text()?.parse::<u16>().ok().filter(|&most| most > 0);
    most.map(usize::from).ok_or_else(|| node.error("`most` is out of range", "give from 1 to 65535"))
}

fn stay(node: &Node) -> Result<Duration> {
    match node.duration()? {
        Duration::ZERO => Err(node.error("`stay` leaves no time for a visit", "give a time such as 60s")),
        stay => Ok(stay),
    }
}

fn memory(node: &Node) -> Result<u64> {
    node.value("write a size such as 512MiB or 2GiB", |text| {
        let (digits, shift) =
            UNITS.iter().find_map(|(unit, shift)| Some((text.strip_suffix(unit)?, shift)))?;
        digits.trim_end().parse::<u64>().ok()?.checked_mul(1 << shift).filter(|&size| size > 0)
    })
}
