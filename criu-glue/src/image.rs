//! The framing of CRIU's images.
//!
//! An image is two magic numbers and then entries, each a little-endian u32 length and a protobuf message.
//! The inventory has only the second number, and the pages have neither.

use anyhow::{Context, Error, Result, anyhow};
use prost::Message;

use crate::Image;

include!(concat!(env!("OUT_DIR"), "/criu.rs"));

const COMMON_MAGIC: u32 = 0x5456_4319;

/// The images of a lone process in its parent's namespaces. Other kinds would have CRIU change the host.
const MAGIC: &[(&str, &[u32])] = &[
    ("core", &[COMMON_MAGIC, 0x5505_3847]),
    ("fdinfo", &[COMMON_MAGIC, 0x5621_3732]),
    ("files", &[COMMON_MAGIC, 0x5630_3138]),
    ("fs", &[COMMON_MAGIC, 0x5140_3912]),
    ("ids", &[COMMON_MAGIC, 0x5443_2030]),
    ("inventory", &[0x5831_3116]),
    ("memfd", &[COMMON_MAGIC, 0x4845_3499]),
    ("mm", &[COMMON_MAGIC, 0x5749_2820]),
    ("pagemap", &[COMMON_MAGIC, 0x5608_4025]),
    ("pages", &[]),
    ("pstree", &[COMMON_MAGIC, 0x5027_3030]),
    ("seccomp", &[COMMON_MAGIC, 0x6441_3049]),
];

/// What an image describes: `core` for `core-17.img`.
pub fn kind(name: &str) -> Option<&str> {
    Some(name.strip_suffix(".img")?.trim_end_matches(|c: char| c.is_ascii_digit()).trim_end_matches('-'))
}

/// How an image of this name starts. Any kind that is not listed is refused.
pub fn magic(name: &str) -> Result<Vec<u8>> {
    let known = MAGIC.iter().find(|(known, _)| kind(name) == Some(known));
    let (_, magic) = known.with_context(|| format!("bad checkpoint: unexpected image {name:?}"))?;
    Ok(magic.iter().flat_map(|number| number.to_le_bytes()).collect())
}

impl Image {
    pub(crate) fn of<M: Message>(name: impl Into<String>, entries: &[M]) -> Image {
        let name = name.into();
        Image { bytes: magic(&name).expect("we write only known kinds"), name }.and(entries)
    }

    pub(crate) fn and<M: Message>(mut self, entries: &[M]) -> Image {
        for entry in entries {
            self.bytes.extend((entry.encoded_len() as u32).to_le_bytes());
            self.bytes.extend(entry.encode_to_vec());
        }
        self
    }

    pub(crate) fn all<M: Message + Default>(&self) -> Result<Vec<M>> {
        self.entries()?.into_iter().map(|entry| self.decode(entry)).collect()
    }

    pub(crate) fn only<M: Message + Default>(&self) -> Result<M> {
        match self.entries()?[..] {
            [entry] => self.decode(entry),
            ref all => Err(self.fault(&format!("has {} entries, not one", all.len()))),
        }
    }

    /// Of a pagemap: the name of the image with the pages, and where they go.
    pub(crate) fn runs(&self) -> Result<(String, Vec<Run>)> {
        let entries = self.entries()?;
        let (head, runs) = entries.split_first().ok_or_else(|| self.fault("is empty"))?;
        let runs = runs.iter().map(|run| self.decode(run)).collect::<Result<_>>()?;
        Ok((format!("pages-{}.img", self.decode::<PagesId>(head)?.id), runs))
    }

    fn decode<M: Message + Default>(&self, entry: &[u8]) -> Result<M> {
        M::decode(entry).map_err(|error| self.fault(&format!("is malformed: {error}")))
    }

    fn entries(&self) -> Result<Vec<&[u8]>> {
        let truncated = || self.fault("is cut short");
        let rest = self.bytes.strip_prefix(&magic(&self.name)?[..]);
        let mut rest = rest.ok_or_else(|| self.fault("has the wrong magic number"))?;
        let mut entries = Vec::new();
        while !rest.is_empty() {
            let (length, body) = rest.split_first_chunk().ok_or_else(truncated)?;
            let (entry, next) =
                body.split_at_checked(u32::from_le_bytes(*length) as usize).ok_or_else(truncated)?;
            entries.push(entry);
            rest = next;
        }
        Ok(entries)
    }

    fn fault(&self, what: &str) -> Error {
        anyhow!("bad checkpoint: {} {what}", self.name)
    }
}
