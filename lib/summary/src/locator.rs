//! Where a function is, when its object has no symbol for it.

use serde::{Deserialize, Serialize};
use yaml::{Error, Fields, Node};

/// Fewer known bytes than this could be the start of some other function after an upgrade.
const SHORTEST_CODE: usize = 24;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Locator {
    /// At this address, as `objdump` prints it, in one build of the object.
    Offset { build_id: Vec<u8>, offset: u64 },
    /// At the one place where these bytes start. `None` is any byte.
    Code(Vec<Option<u8>>),
}

impl Locator {
    /// The function's address in an object. `code` is the object's executable bytes from `address` on.
    pub fn find(&self, build: &[u8], address: u64, code: &[u8]) -> Option<u64> {
        match self {
            Self::Offset { build_id, offset } => (build_id == build).then_some(*offset),
            Self::Code(pattern) => {
                let fits = |bytes: &[u8]| pattern.iter().zip(bytes).all(|(p, b)| p.is_none_or(|p| p == *b));
                let windows = (address..).zip(code.windows(pattern.len()));
                let mut found = windows.filter(|(_, bytes)| fits(bytes)).map(|(at, _)| at);
                found.next().filter(|_| found.next().is_none())
            }
        }
    }

    pub(crate) fn parse(fields: &Fields) -> Result<Option<Self>, Error> {
        match (fields.get("code"), fields.get("build_id").or(fields.get("offset"))) {
            (None, None) => Ok(None),
            (Some(node), None) => code(node).map(Some),
            (Some(_), Some(node)) => {
                Err(node.error("this function is located twice", "keep `code`, or `build_id` and `offset`"))
            }
            (None, Some(_)) => Ok(Some(Self::Offset {
                build_id: build_id(fields.require("build_id", "what `readelf -n` prints for the object")?)?,
                offset: offset(fields.require("offset", "the function's address in that build")?)?,
            })),
        }
    }
}

fn build_id(node: &Node) -> Result<Vec<u8>, Error> {
    let bytes = pairs(node.text()?).and_then(|pairs| pairs.into_iter().collect());
    bytes.ok_or_else(|| node.error("`build_id` is not bytes in hex", "copy it from `readelf -n`"))
}

fn offset(node: &Node) -> Result<u64, Error> {
    let offset = node.text()?.strip_prefix("0x").and_then(|hex| u64::from_str_radix(hex, 16).ok());
    offset.ok_or_else(|| node.error("`offset` is not in hex", "write the address from `objdump -d` after 0x"))
}

fn code(node: &Node) -> Result<Locator, Error> {
    match pairs(node.text()?) {
        None => Err(node.error("`code` is not bytes in hex", "write two digits a byte, or ?? for any byte")),
        Some(pattern) if pattern.iter().flatten().count() < SHORTEST_CODE => {
            Err(node.error("`code` is too short to trust", format!("give at least {SHORTEST_CODE} bytes")))
        }
        Some(pattern) => Ok(Locator::Code(pattern)),
    }
}

/// Reads pairs of hex digits or of question marks, with any space between them.
fn pairs(text: &str) -> Option<Vec<Option<u8>>> {
    let digit = |byte: u8| char::from(byte).to_digit(16);
    let pairs = text.split_whitespace().flat_map(|word| word.as_bytes().chunks(2));
    pairs
        .map(|pair| match *pair {
            [b'?', b'?'] => Some(None),
            [high, low] => Some(Some((digit(high)? << 4 | digit(low)?) as u8)),
            _ => None,
        })
        .collect()
}
