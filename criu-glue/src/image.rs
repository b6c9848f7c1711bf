//! Reads and edits CRIU's images.
//!
//! An image is two magic numbers and then entries, each a little-endian u32 length and a protobuf message.
//! The messages here declare only the fields that we use; `patch` carries the others over untouched.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use prost::Message;
use prost::encoding::{DecodeContext, decode_key, skip_field};
use rustix::fs::FileType;

use crate::{Error, Image, Result};

const MAGIC_LENGTH: usize = 8;

/// The images of a lone process that has no descriptors. Other kinds would have CRIU change the host.
const KINDS: &[&str] = &[
    "core",
    "fdinfo",
    "files",
    "fs",
    "ids",
    "inventory",
    "memfd",
    "mm",
    "pagemap",
    "pagemap-shmem",
    "pages",
    "pstree",
    "seccomp",
    "timens",
    "tty-info",
];

#[derive(Message)]
struct Process {
    #[prost(uint32, optional, tag = 1)]
    pid: Option<u32>,
}

#[derive(Message)]
struct FileEntry {
    #[prost(bytes, optional, tag = 3)]
    regular: Option<Vec<u8>>,
}

#[derive(Message)]
struct RegularFile {
    #[prost(bytes, optional, tag = 6)]
    name: Option<Vec<u8>>,
    #[prost(bool, optional, tag = 9)]
    external: Option<bool>,
    #[prost(uint32, optional, tag = 10)]
    mode: Option<u32>,
}

#[derive(Message)]
struct AddressSpace {
    #[prost(bytes, repeated, tag = 14)]
    mappings: Vec<Vec<u8>>,
}

#[derive(Message)]
struct Mapping {
    #[prost(uint32, optional, tag = 10)]
    open_flags: Option<u32>,
}

#[derive(Message)]
struct Core {
    #[prost(bytes, optional, tag = 5)]
    thread: Option<Vec<u8>>,
}

#[derive(Message)]
struct Thread {
    #[prost(bytes, optional, tag = 10)]
    credentials: Option<Vec<u8>>,
}

#[derive(Message)]
struct Credentials {
    #[prost(uint32, repeated, packed = false, tag = 9)]
    inheritable: Vec<u32>,
    #[prost(uint32, repeated, packed = false, tag = 10)]
    permitted: Vec<u32>,
    #[prost(uint32, repeated, packed = false, tag = 11)]
    effective: Vec<u32>,
    #[prost(uint32, repeated, packed = false, tag = 12)]
    bounding: Vec<u32>,
    #[prost(uint32, optional, tag = 18)]
    no_new_privs: Option<u32>,
    #[prost(uint32, repeated, packed = false, tag = 19)]
    ambient: Vec<u32>,
}

impl From<prost::DecodeError> for Error {
    fn from(error: prost::DecodeError) -> Error {
        Error::BadCheckpoint(error.to_string())
    }
}

impl Image {
    /// What the image describes: `core` for `core-17.img`. Any other name is refused.
    pub(crate) fn kind(&self) -> Result<&str> {
        let stem = self.name.strip_suffix(".img");
        let kind = stem.map(|stem| stem.trim_end_matches(|c: char| c.is_ascii_digit()).trim_end_matches('-'));
        kind.filter(|kind| KINDS.contains(kind))
            .ok_or_else(|| Error::BadCheckpoint(format!("unexpected image {:?}", self.name)))
    }

    /// The pid of the one process in `pstree.img`.
    pub(crate) fn only_pid(&self) -> Result<u32> {
        match self.entries()?[..] {
            [process] => Ok(Process::decode(process)?.pid()),
            ref all => Err(Error::BadCheckpoint(format!("it holds {} processes, not one", all.len()))),
        }
    }

    /// Renames everything in `files.img`, and drops the modes that CRIU would insist on.
    /// A directory can only be the process's root or working directory, and is given to `rename` as `/`.
    pub(crate) fn rename_files(&self, mut rename: impl FnMut(PathBuf) -> Result<PathBuf>) -> Result<Image> {
        let mut edit = |file: &mut RegularFile| {
            let name = match file.mode.map(FileType::from_raw_mode) {
                Some(FileType::Directory) => "/".into(),
                _ => OsString::from_vec(file.name.take().unwrap_or_default()),
            };
            let name = Some(rename(name.into())?.into_os_string().into_vec());
            *file = RegularFile { name, external: None, mode: None };
            Ok(())
        };
        self.patch_entries(|entry: &mut FileEntry| {
            entry.regular.iter_mut().try_for_each(|f| patch(f, &mut edit))
        })
    }

    /// Has CRIU open each file in an `mm` image only for reading, which is all that a private mapping needs.
    pub(crate) fn open_read_only(&self) -> Result<Image> {
        let edit = |mapping: &mut Mapping| {
            mapping.open_flags = mapping.open_flags.and(Some(libc::O_RDONLY as u32));
            Ok(())
        };
        self.patch_entries(|space: &mut AddressSpace| {
            space.mappings.iter_mut().try_for_each(|m| patch(m, edit))
        })
    }

    /// Takes every capability from the process in a `core` image, for good.
    pub(crate) fn drop_capabilities(&self) -> Result<Image> {
        self.patch_entries(|core: &mut Core| {
            patch(core.thread.get_or_insert_default(), |thread: &mut Thread| {
                patch(thread.credentials.get_or_insert_default(), |c: &mut Credentials| {
                    for set in [
                        &mut c.inheritable,
                        &mut c.permitted,
                        &mut c.effective,
                        &mut c.bounding,
                        &mut c.ambient,
                    ] {
                        set.fill(0);
                    }
                    c.no_new_privs = Some(1);
                    Ok(())
                })
            })
        })
    }

    fn entries(&self) -> Result<Vec<&[u8]>> {
        let truncated = || Error::BadCheckpoint(format!("{} is cut short", self.name));
        let mut rest = self.bytes.get(MAGIC_LENGTH..).ok_or_else(truncated)?;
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

    fn patch_entries<M: Message + Default>(
        &self,
        mut edit: impl FnMut(&mut M) -> Result<()>,
    ) -> Result<Image> {
        let entries = self.entries()?;
        let mut bytes = self.bytes[..MAGIC_LENGTH].to_vec();
        for mut entry in entries.into_iter().map(<[u8]>::to_vec) {
            patch(&mut entry, &mut edit)?;
            bytes.extend((entry.len() as u32).to_le_bytes());
            bytes.extend(entry);
        }
        Ok(Image { name: self.name.clone(), bytes })
    }
}

/// Edits the fields of an encoded message that `M` declares, and keeps the rest.
fn patch<M: Message + Default>(encoded: &mut Vec<u8>, edit: impl FnOnce(&mut M) -> Result<()>) -> Result<()> {
    let mut known = M::decode(encoded.as_slice())?;
    let known_tags: Vec<u32> = fields(&known.encode_to_vec())?.iter().map(|(tag, _)| *tag).collect();
    edit(&mut known)?;
    let mut patched = known.encode_to_vec();
    for (_, field) in fields(encoded)?.iter().filter(|(tag, _)| !known_tags.contains(tag)) {
        patched.extend_from_slice(field);
    }
    *encoded = patched;
    Ok(())
}

/// Each field's tag and whole encoding.
fn fields(mut message: &[u8]) -> Result<Vec<(u32, &[u8])>> {
    let mut fields = Vec::new();
    while !message.is_empty() {
        let start = message;
        let (tag, wire_type) = decode_key(&mut message)?;
        skip_field(wire_type, tag, &mut message, DecodeContext::default())?;
        fields.push((tag, &start[..start.len() - message.len()]));
    }
    Ok(fields)
}
