//! Which hash a call asks for. Between domains, a hash goes by its number in OpenSSL, its *NID*.

use serde::{Deserialize, Serialize};
use yaml::{Error, Node};

use crate::values::{expression, integer};
use crate::{Expr, Machine};

pub const SHA256: i32 = 672;

/// Each one's name, NID and size in bytes.
const HASHES: [(&str, i32, usize); 12] = [
    ("md5", 4, 16),
    ("sha1", 64, 20),
    ("sha224", 675, 28),
    ("sha256", SHA256, 32),
    ("sha384", 673, 48),
    ("sha512", 674, 64),
    ("sha512-224", 1094, 28),
    ("sha512-256", 1095, 32),
    ("sha3-224", 1096, 28),
    ("sha3-256", 1097, 32),
    ("sha3-384", 1098, 48),
    ("sha3-512", 1099, 64),
];

/// `None` for a hash that no HMAC may use.
pub fn digest_size(nid: i32) -> Option<usize> {
    HASHES.iter().find(|hash| hash.1 == nid).map(|hash| hash.2)
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hash {
    by: Expr,
    /// The NID for each value of the expression. If this is empty, the value is the NID.
    table: Vec<(u64, i32)>,
}

impl Hash {
    pub fn eval(&self, machine: &mut impl Machine) -> Option<i32> {
        let value = self.by.eval(machine)?;
        let listed = self.table.iter().find(|row| row.0 == value).map(|row| row.1);
        if self.table.is_empty() { Some(value as i32) } else { listed }
    }

    pub(super) fn parse(node: &Node) -> Result<Self, Error> {
        if node.is_text() {
            let by = match HASHES.iter().find(|hash| node.text().is_ok_and(|name| name == hash.0)) {
                Some(&(_, nid, _)) => Expr::Integer(nid as u64),
                None => expression(node)?,
            };
            return Ok(Self { by, table: Vec::new() });
        }
        let fields = node.fields("a hash", &[&["by"][..], &HASHES.map(|hash| hash.0)].concat())?;
        let rows =
            HASHES.iter().filter_map(|&(name, nid, _)| Some(integer(fields.get(name)?).map(|it| (it, nid))));
        let by = expression(fields.require("by", "what tells the hashes apart")?)?;
        Ok(Self { by, table: rows.collect::<Result<_, _>>()? })
    }
}
