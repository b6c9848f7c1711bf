//! The page, with all that it needs inside it.

use anyhow::Result;
use rustix::rand::{GetRandomFlags, getrandom};

const TEMPLATE: &str = include_str!("../page/index.html");
const SCRIPT: &str = include_str!(concat!(env!("OUT_DIR"), "/main.js"));
const STYLE: &str = include_str!(concat!(env!("OUT_DIR"), "/main.css"));

/// How many bytes at the start of a file show whether it is a page.
pub const HEAD: u64 = 1024;

/// Every release has begun its pages with these two lines, and others between them.
pub fn is_page(head: &[u8]) -> bool {
    head.starts_with(b"<!doctype html>\n")
        && String::from_utf8_lossy(head).contains("\n<title>Spin trace</title>\n")
}

pub fn is_bundled() -> bool {
    !SCRIPT.is_empty()
}

/// A page without a batch asks its server for them.
pub fn render(batch: Option<&str>) -> Result<String> {
    // In JSON only a string can hold `<`, and without one nothing can end the element.
    let (data, nonce) = (batch.unwrap_or("null").replace('<', "\\u003c"), unguessable()?);
    let fill = |(index, piece)| match piece {
        _ if index % 2 == 0 => piece,
        "nonce" => &nonce,
        "server" => batch.map_or("'self'", |_| "'none'"),
        "style" => STYLE,
        "script" => SCRIPT,
        "data" => &data,
        _ => unreachable!("the template has no other blank"),
    };
    Ok(TEMPLATE.split("@@").enumerate().map(fill).collect())
}

pub fn unguessable() -> Result<String> {
    let mut bytes = [0; 16];
    getrandom(&mut bytes, GetRandomFlags::empty())?;
    Ok(format!("{:032x}", u128::from_ne_bytes(bytes)))
}
