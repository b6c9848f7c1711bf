//! Unpacks a file layer by layer, and searches what is inside. What cannot be read in order, such as a zip file,
//! is held in memory if it is inside another.

use std::cell::Cell;
use std::io::{self, BufReader, Cursor, Read};

use fingerprint::Index;
use keyfile::{LOOKAHEAD, base64_run, decode_base64, find_key};
use lzma_rust2::{LzipReader, LzmaReader, XzReader};
use memchr::{memchr_iter, memmem};
use ruzstd::decoding::{FrameDecoder, StreamingDecoder};
use sevenz_rust2::{ArchiveReader, Password};
use zip::read::read_zipfile_from_stream;
use zip::result::ZipError;

use crate::embedded::{Embedded, embedded, has_embedded};
use crate::frames::{Frames, Input};
use crate::{Finding, Format, HEAD, MOST_BYTES, MOST_LAYERS, MOST_MEMORY, cpio};

type Result<T = ()> = std::result::Result<T, Finding>;

/// How much is searched at a time.
const CHUNK: usize = 256 << 10;
/// How much more of a member is held in memory, once packed data is seen to start in it.
const MOST_EMBEDDED: u64 = 64 << 20;

/// The secrets to look for besides private keys.
#[derive(Clone, Copy)]
pub struct Sought<'a> {
    pub index: &'a Index,
    /// What starts before this offset is not compared with them.
    pub from: usize,
}

/// Succeeds if no secret is packed in `file`. Bytes that it holds as they are, as a tar file does, are the caller's to search.
pub fn search(file: &[u8], name: &[u8], sought: Option<Sought>) -> Result {
    let unpacked = Cell::new(0);
    let outermost =
        |index| Layer { unpacked: &unpacked, index, depth: 1, is_packed: false, is_embedded: false };
    let result = match sought {
        Some(Sought { index, from: 0 }) => outermost(Some(index)).file(file, name),
        Some(Sought { index, from }) => (outermost(None).file(file, name))
            .and_then(|()| outermost(Some(index)).embedded(file.get(from..).unwrap_or_default())),
        None => outermost(None).file(file, name),
    };
    // A decoder may have reported the limit as damage, or not at all.
    if unpacked.get() > MOST_BYTES { Err(Finding::TooLarge) } else { result }
}

#[derive(Clone, Copy)]
struct Layer<'a> {
    /// How many bytes all the decoders have given.
    unpacked: &'a Cell<u64>,
    index: Option<&'a Index>,
    depth: usize,
    /// Some layer around this one is compressed.
    is_packed: bool,
    /// Some layer was found among other bytes. It may be in pieces, so it is searched as far as it unpacks.
    is_embedded: bool,
}

impl Layer<'_> {
    fn file(self, bytes: &[u8], name: &[u8]) -> Result {
        match Format::of(bytes, name) {
            None => self.embedded(bytes),
            Some(format) if format.is_guess() => {
                self.in_memory(format, bytes).and_then(|()| self.embedded(bytes))
            }
            Some(format) => self.in_memory(format, bytes),
        }
    }

    fn embedded(self, bytes: &[u8]) -> Result {
        let inner = Self { depth: self.depth + 1, is_embedded: true, ..self };
        embedded(bytes).try_for_each(|(kind, rest)| {
            inner.excuse(match kind {
                _ if self.depth > MOST_LAYERS => Err(Finding::TooDeep),
                Embedded::Stream(format) => inner.in_memory(format, rest),
                Embedded::ZipMember => inner.zip_member(rest),
                Embedded::Base64 => inner.embedded(&decode_base64(&base64_run(rest, usize::MAX).0)),
            })
        })
    }

    fn excuse(self, result: Result) -> Result {
        if self.is_embedded && result == Err(Finding::Damaged) { Ok(()) } else { result }
    }

    fn in_memory(self, format: Format, mut bytes: &[u8]) -> Result {
        match format {
            Format::Zip => self.zip(bytes),
            Format::SevenZip => self.seven_zip(bytes),
            Format::GitPack => self.git_pack(bytes),
            Format::Cpio => self.cpio(bytes),
            _ => self.streamed(format, &mut bytes),
        }
    }

    fn streamed(self, format: Format, input: Input) -> Result {
        // Each embedded frame is found by its own signature.
        let are_several = !self.is_embedded;
        let mut decoder: Box<dyn Read> = match format {
            Format::Gzip => Box::new(Frames::new(
                input,
                are_several,
                |it| Ok(flate2::bufread::GzDecoder::new(it)),
                |it| Ok(it.into_inner()),
            )),
            Format::Bzip2 => Box::new(Frames::new(
                input,
                are_several,
                |it| Ok(bzip2::bufread::BzDecoder::new(it)),
                |it| Ok(it.into_inner()),
            )),
            Format::Lz4 => Box::new(Frames::new(
                input,
                are_several,
                |it| Ok(lz4_flex::frame::FrameDecoder::new(it)),
                |it| Ok(it.into_inner()),
            )),
            Format::Zstd => Box::new(Frames::new(
                input,
                are_several,
                |it| StreamingDecoder::new(it).map_err(io::Error::other),
                finish_zstd,
            )),
            Format::Xz => Box::new(XzReader::new(input, are_several)),
            Format::Lzip => Box::new(LzipReader::new(input)),
            Format::Zlib => Box::new(UntilError(Some(flate2::bufread::ZlibDecoder::new(input)))),
            Format::Brotli => Box::new(UntilError(Some(brotli_decompressor::Decompressor::new(input, 4096)))),
            Format::Lzma => match LzmaReader::new_mem_limit(input, (MOST_MEMORY >> 11) as u32, None) {
                Ok(decoder) => Box::new(UntilError(Some(decoder))),
                Err(_) => return Ok(()),
            },
            Format::Tar => return self.tar(input),
            Format::Ar => return self.ar(input),
            Format::Zip | Format::SevenZip | Format::GitPack | Format::Cpio => {
                return self.in_memory(format, &whole(input)?);
            }
            Format::Unsupported => return Err(Finding::Unsupported),
        };
        self.decoded(&mut decoder, b"")
    }

    /// Searches what a decoder gives.
    fn decoded(self, decoder: &mut dyn Read, name: &[u8]) -> Result {
        let (inner, mut counted) = (Self { is_packed: true, ..self }, Counted(decoder, self.unpacked));
        if self.is_embedded {
            inner.member(&mut UntilError(Some(counted)), name)
        } else {
            inner.member(&mut counted, name)
        }
    }

    /// Searches a file that is inside this layer.
    fn member(self, content: &mut dyn Read, name: &[u8]) -> Result {
        let head = whole(&mut content.take(HEAD as u64))?;
        let (inner, mut content) = (Self { depth: self.depth + 1, ..self }, head.chain(content));
        self.excuse(match Format::of(&head, name) {
            None => self.plain(&mut content),
            Some(_) if inner.depth > MOST_LAYERS => Err(Finding::TooDeep),
            Some(format) if format.is_guess() => {
                let bytes = whole(&mut content)?;
                self.plain(&mut &bytes[..]).and_then(|()| inner.in_memory(format, &bytes))
            }
            Some(format) => inner.streamed(format, &mut BufReader::new(content)),
        })
    }

    fn plain(self, content: &mut dyn Read) -> Result {
        let mut window = Vec::new();
        loop {
            let mut is_last = content.take(CHUNK as u64).read_to_end(&mut window)? < CHUNK;
            if has_embedded(&window) {
                is_last = (content.take(MOST_EMBEDDED).read_to_end(&mut window)? as u64) < MOST_EMBEDDED;
                self.embedded(&window)?;
            }
            if self.index.is_some_and(|index| index.find(&window).is_some()) {
                return Err(Finding::Copy);
            }
            // What starts near the window's end is judged in the next, which has the rest of it.
            match self.is_packed.then(|| find_key(&window)).flatten() {
                Some(start) if is_last || start < window.len() - LOOKAHEAD => return Err(Finding::Key),
                _ if is_last => return Ok(()),
                _ => drop(window.drain(..window.len() - 2 * LOOKAHEAD)),
            }
        }
    }

    fn tar(self, input: Input) -> Result {
        let mut archive = tar::Archive::new(input);
        // Another archive may follow the end of this one.
        archive.set_ignore_zeros(true);
        archive.entries()?.try_for_each(|entry| {
            let mut entry = entry?;
            let name = entry.path_bytes().into_owned();
            self.member(&mut entry, &name)
        })
    }

    fn ar(self, input: Input) -> Result {
        let mut archive = ar::Archive::new(input);
        while let Some(entry) = archive.next_entry() {
            self.member(&mut entry?, b"")?;
        }
        Ok(())
    }

    fn cpio(self, mut bytes: &[u8]) -> Result {
        while let Some((name, mut content)) = cpio::take(&mut bytes) {
            self.member(&mut content, name)?;
        }
        // In an initramfs a compressed archive follows.
        if cpio::layout(bytes).is_some() { Ok(()) } else { self.member(&mut bytes, b"") }
    }

    /// Each object is a zlib stream, so whatever looks like the start of one is tried.
    fn git_pack(self, bytes: &[u8]) -> Result {
        let mut starts =
            memchr_iter(0x78, bytes).filter(|&at| Format::signed(&bytes[at..]) == Some(Format::Zlib));
        starts.try_for_each(|at| self.in_memory(Format::Zlib, &bytes[at..]))
    }

    fn zip(self, bytes: &[u8]) -> Result {
        let finding = |error| match error {
            ZipError::Io(error) => error.into(),
            ZipError::InvalidArchive(_) => Finding::Damaged,
            _ => Finding::Unsupported,
        };
        let mut archive = zip::ZipArchive::new(Cursor::new(bytes)).map_err(finding)?;
        let mut searched = Vec::new();
        for index in 0..archive.len() {
            let mut entry = archive.by_index(index).map_err(finding)?;
            let name = entry.name_raw().to_vec();
            self.decoded(&mut entry, &name)?;
            let end = entry.data_start().ok_or(Finding::Damaged)? + entry.compressed_size();
            searched.push((entry.header_start() as usize, end as usize));
        }
        // The directory may leave a member out, as when two archives are joined or one was replaced, as in pip's wheel.
        searched.sort_unstable();
        searched.push((archive.central_directory_start() as usize, bytes.len()));
        let mut covered = 0;
        for (start, end) in searched {
            let gap = bytes.get(covered..start).unwrap_or_default();
            for at in memmem::find_iter(gap, b"PK\x03\x04") {
                let mut rest = &gap[at..];
                let mut entry = read_zipfile_from_stream(&mut rest).ok().flatten().ok_or(Finding::Damaged)?;
                let name = entry.name_raw().to_vec();
                self.decoded(&mut entry, &name)?;
            }
            covered = covered.max(end);
        }
        Ok(())
    }

    /// The header need not give the member's size: APPNOTE.TXT, section 4.3.7. One that is stored needs no unpacking.
    fn zip_member(self, mut bytes: &[u8]) -> Result {
        const DEFLATED: usize = 8;
        let header: &[u8; 30] = bytes.first_chunk().ok_or(Finding::Damaged)?;
        let [method, name, extra] =
            [8, 26, 28].map(|at| usize::from(u16::from_le_bytes([header[at], header[at + 1]])));
        let data = bytes.get(header.len() + name + extra..).ok_or(Finding::Damaged)?;
        let name = &bytes[header.len()..][..name];
        match method {
            0 => Ok(()),
            DEFLATED => self.decoded(&mut flate2::bufread::DeflateDecoder::new(data), name),
            _ => self.decoded(
                &mut read_zipfile_from_stream(&mut bytes).ok().flatten().ok_or(Finding::Damaged)?,
                name,
            ),
        }
    }

    fn seven_zip(self, bytes: &[u8]) -> Result {
        use sevenz_rust2::Error;
        let finding = |error| match error {
            Error::UnsupportedCompressionMethod(_) | Error::Unsupported(_) | Error::PasswordRequired => {
                Finding::Unsupported
            }
            _ => Finding::Damaged,
        };
        let mut archive = ArchiveReader::new(Cursor::new(bytes), Password::empty()).map_err(finding)?;
        archive.set_thread_count(1);
        let mut result = Ok(());
        let walked = archive.for_each_entries(|entry, content| {
            result = self.decoded(content, entry.name().as_bytes());
            result.map(|()| true).map_err(|_| Error::FileNotFound)
        });
        result.and(walked.map_err(finding))
    }
}

fn whole(input: &mut dyn Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    input.read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// The decoder leaves the checksum to its caller.
fn finish_zstd<'a>(decoder: StreamingDecoder<Input<'a>, FrameDecoder>) -> io::Result<Input<'a>> {
    let (input, frame) = decoder.into_parts();
    match frame.get_checksum_from_data() {
        Some(stored) if Some(stored) != frame.get_calculated_checksum() => {
            Err(io::ErrorKind::InvalidData.into())
        }
        _ => Ok(input),
    }
}

/// Adds what is read to a total, and fails once that is past the limit.
struct Counted<'a>(&'a mut dyn Read, &'a Cell<u64>);

impl Read for Counted<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        self.1.update(|total| total + count as u64);
        if self.1.get() > MOST_BYTES { Err(io::ErrorKind::FileTooLarge.into()) } else { Ok(count) }
    }
}

/// Ends where its decoder fails.
struct UntilError<D>(Option<D>);

impl<D: Read> Read for UntilError<D> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        // A call that fails loses what it had decoded, so each asks for little.
        let length = buffer.len().min(512);
        let count = self.0.as_mut().and_then(|decoder| decoder.read(&mut buffer[..length]).ok());
        self.0.take_if(|_| count.is_none());
        Ok(count.unwrap_or(0))
    }
}
