//! The format of a publisher's signed update to a guarded file.

use channel::{PublicKey, Signature};

use crate::hash_of;

/// The root process holds an update in memory.
pub const MAX_UPDATE: u64 = 64 << 20;
/// The signature's purpose, which an update starts with.
pub const UPDATE: &str = "spry update 1";

/// A line with `UPDATE`, the version and the signature, and then the content.
pub struct Update<'a> {
    pub version: u64,
    pub content: &'a [u8],
    signature: Signature,
}

impl<'a> Update<'a> {
    pub fn decode(bytes: &'a [u8]) -> Option<Self> {
        let (line, content) = bytes.split_at(bytes.iter().take(256).position(|&byte| byte == b'\n')? + 1);
        let (version, signature) = str::from_utf8(line).ok()?.strip_prefix(UPDATE)?.trim().split_once(' ')?;
        Some(Self { version: version.parse().ok()?, content, signature: signature.parse().ok()? })
    }

    pub fn is_signed(&self, key: PublicKey, path: &[u8]) -> bool {
        key.verifies(UPDATE, &claim(self.version, self.content, path), &self.signature)
    }
}

pub fn claim(version: u64, content: &[u8], path: &[u8]) -> Vec<u8> {
    [&version.to_le_bytes()[..], &hash_of(&[content]), &policy::normalise(path)].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signature_covers_the_version_the_content_and_the_path() {
        let key = channel::SecretKey::generate();
        let signature = key.sign(UPDATE, &claim(7, b"text", b"/srv/file"));
        let is_signed = |version: u64, content: &str, path: &[u8]| {
            let bytes = format!("{UPDATE} {version} {signature}\n{content}");
            Update::decode(bytes.as_bytes()).unwrap().is_signed(key.public(), path)
        };
        assert!(is_signed(7, "text", b"/srv/file") && is_signed(7, "text", b"/srv//file"));
        assert!(!is_signed(8, "text", b"/srv/file") && !is_signed(7, "other", b"/srv/file"));
        assert!(!is_signed(7, "text", b"/srv/other"));
    }
}
