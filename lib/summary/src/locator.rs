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
    /// At the one function that refers to all these C strings and calls all these symbols. With `branch_after`, at its
    /// branch on the result of that symbol.
    Uses { strings: Vec<String>, calls: Vec<String>, branch_after: Option<String> },
    /// At each branch on whether a word of memory equals another that is the last such on the way to this C string.
    BranchTo(String),
}

impl Locator {
    /// The address that its bytes or its build give. `code` is the object's executable bytes from `address` on.
    pub fn find(&self, build: &[u8], address: u64, code: &[u8]) -> Option<u64> {
        match self {
            Self::Offset { build_id, offset } => (build_id == build).then_some(*offset),
            Self::Code(pattern) => {
                let fits = |bytes: &[u8]| pattern.iter().zip(bytes).all(|(p, b)| p.is_none_or(|p| p == *b));
                let windows = (address..).zip(code.windows(pattern.len()));
                let mut found = windows.filter(|(_, bytes)| fits(bytes)).map(|(at, _)| at);
                found.next().filter(|_| found.next().is_none())
            }
            Self::Uses { .. } | Self::BranchTo(_) => None,
        }
    }

    pub(crate) fn parse(fields: &Fields) -> Result<Option<Self>, Error> {
        let ways =
            [&["code"][..], &["build_id", "offset"], &["strings", "calls", "branch_after"], &["branch_to"]];
        let mut given = ways.iter().filter_map(|way| way.iter().find_map(|&it| Some((it, fields.get(it)?))));
        let Some((field, node)) = given.next() else { return Ok(None) };
        if let Some((other, node)) = given.next() {
            return Err(node.error("this function is located twice", format!("keep `{field}` or `{other}`")));
        }
        Ok(Some(match field {
            "code" => code(node)?,
            "build_id" | "offset" => Self::Offset {
                build_id: build_id(fields.require("build_id", "what `readelf -n` prints for the object")?)?,
                offset: offset(fields.require("offset", "the function's address in that build")?)?,
            },
            "branch_to" => Self::BranchTo(name(node)?),
            _ => {
                let (strings, calls) = (fields.each("strings", name)?, fields.each("calls", name)?);
                if strings.is_empty() && calls.is_empty() {
                    return Err(
                        node.error("nothing says which function this is", "give `strings` or `calls`")
                    );
                }
                Self::Uses { strings, calls, branch_after: fields.optional("branch_after", name)? }
            }
        }))
    }
}

fn name(node: &Node) -> Result<String, Error> {
    match node.text()? {
        "" => Err(node.error("an empty string locates nothing", "copy one from `strings` or `nm -D`")),
        text => Ok(text.to_owned()),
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
