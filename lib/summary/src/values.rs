//! Readers of the values that both functions and bindings have.

use yaml::{Error, Node};

use crate::{Expr, KEY_ALGORITHMS, Region};

pub fn text(node: &Node) -> Result<String, Error> {
    node.text().map(str::to_owned)
}

pub fn algorithm(node: &Node) -> Result<String, Error> {
    node.choice("key algorithm", &KEY_ALGORITHMS.map(|name| (name, name))).map(str::to_owned)
}

pub fn object(node: &Node) -> Result<String, Error> {
    match node.text()? {
        glob if glob.contains('/') => {
            Err(node.error(format!("object {glob:?} has a directory"), "give only the file's name"))
        }
        glob => Ok(glob.to_owned()),
    }
}

pub fn expression(node: &Node) -> Result<Expr, Error> {
    let source = node.text()?;
    source.parse().map_err(|remedy: String| node.error(format!("bad expression {source:?}"), remedy))
}

pub fn region(node: &Node) -> Result<Region, Error> {
    let fields = node.fields("a region", &["at", "size"])?;
    Ok(Region {
        at: expression(fields.require("at", "its address")?)?,
        size: expression(fields.require("size", "its length in bytes")?)?,
    })
}

pub fn region_on_entry(node: &Node) -> Result<Region, Error> {
    let region = region(node)?;
    if region.at.uses_result() || region.size.uses_result() {
        return Err(node.error("this acts on entry, when there is no `return`", "use the arguments"));
    }
    Ok(region)
}

pub fn failure(node: &Node) -> Result<i64, Error> {
    node.text()?
        .parse()
        .map_err(|_| node.error("`return` is not a whole number", "write one such as 0 or -1"))
}

pub fn integer(node: &Node) -> Result<u64, Error> {
    match expression(node)? {
        Expr::Integer(value) => Ok(value),
        _ => Err(node.error("this is not a number", "write one in decimal, or in hex after 0x")),
    }
}
