//! The files that the program runs code from, and their symbols.

mod go;
mod uses;

use std::cell::{LazyCell, RefCell};
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::File;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use object::LittleEndian as Le;
use object::elf::{self, FileHeader64, ProgramHeader64};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader, Sym};
use rustc_hash::FxHashSet;
use summary::binding::Table;
use summary::{Locator, Summary};

use crate::platform::descriptors;
use crate::platform::sys::{extent, overlap};
use crate::unwind::{self, Frame, loads};

/// One executable mapping of a file.
pub struct Object {
    pub path: PathBuf,
    pub range: Range<u64>,
    offset: u64,
    /// The addresses that have been described, since each takes a pass over the symbols.
    described: RefCell<BTreeMap<u64, String>>,
    frames: RefCell<BTreeMap<u64, Option<Frame>>>,
}

pub struct Symbol<'a> {
    pub name: &'a str,
    pub range: Range<u64>,
    /// The code at its address picks the real function.
    pub is_ifunc: bool,
    /// It is in a program that has no interpreter, and so carries its libraries inside it.
    pub is_static: bool,
}

#[derive(Default)]
pub struct Objects(BTreeMap<u64, Object>);

impl Objects {
    pub fn add(&mut self, file: BorrowedFd, range: Range<u64>, offset: u64) -> &Object {
        self.0.retain(|_, object| overlap(&object.range, &range).is_none());
        let path = OsStr::from_bytes(&descriptors::path_of(file).unwrap_or_default()).into();
        self.0.entry(range.start).or_insert(Object::new(path, range, offset))
    }

    pub fn at(&self, address: u64) -> Option<&Object> {
        let (_, object) = self.0.range(..=address).next_back()?;
        (address < object.range.end).then_some(object)
    }

    /// Gives the frame at any address. It keeps each file mapped until it is dropped, so use it for one stack.
    pub fn frames(&self) -> impl FnMut(u64) -> Option<Frame> {
        let mut files = BTreeMap::new();
        move |address| {
            let Some(object) = self.at(address) else { return Some(Frame::CHAINED) };
            *object.frames.borrow_mut().entry(address).or_insert_with(|| {
                let open = || map(File::open(&object.path).ok()?.as_fd());
                let bytes = files.entry(object.range.start).or_insert_with(open).as_ref()?;
                Frame::at(bytes, address - object.range.start + object.offset)
            })
        }
    }

    /// Names the innermost function of a stack, and its first caller in another object.
    pub fn describe(&self, stack: &[u64]) -> String {
        let Some((&rip, object)) = stack.first().and_then(|rip| Some((rip, self.at(*rip)?))) else {
            return format!("code at {:#x}", stack.first().unwrap_or(&0));
        };
        let mut callers = stack.iter().filter_map(|&address| Some((address, self.at(address)?)));
        match callers.find(|(_, other)| other.path != object.path) {
            Some((address, caller)) => {
                format!("{}, called from {}", object.describe(rip), caller.describe(address))
            }
            None => object.describe(rip),
        }
    }
}

fn map(file: BorrowedFd) -> Option<memmap2::Mmap> {
    // SAFETY: the bytes are only parsed, with bounds checks, and the program maps the file too.
    unsafe { memmap2::Mmap::map(&file) }.ok()
}

/// Sixteen bits from a C string's first word. It has no branch on the bytes, so that their cache misses can overlap.
fn hash_of_start(name: &[u8]) -> usize {
    const ONES: u64 = u64::MAX / 0xff;
    let short = || name.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte));
    let word = name.first_chunk().map_or_else(short, |&bytes| u64::from_le_bytes(bytes));
    // The lowest bit of this is the top bit of the first zero byte.
    let zeros = word.wrapping_sub(ONES) & !word & ONES << 7;
    ((word & (zeros ^ zeros.wrapping_sub(1))).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 48) as usize
}

impl Object {
    pub fn new(path: PathBuf, range: Range<u64>, offset: u64) -> Self {
        Self { path, range, offset, described: RefCell::default(), frames: RefCell::default() }
    }

    pub fn name(&self) -> String {
        self.path.file_name().map_or(Path::new("?"), Path::new).display().to_string()
    }

    /// `file+0xoffset`, with no need to read the file.
    pub fn locate(&self, address: u64) -> String {
        format!("{}+{:#x}", self.name(), address - self.range.start + self.offset)
    }

    fn describe(&self, address: u64) -> String {
        self.described.borrow_mut().entry(address).or_insert_with(|| self.look_up(address)).clone()
    }

    fn look_up(&self, address: u64) -> String {
        let mut function: Option<String> = None;
        if let Ok(file) = File::open(&self.path) {
            self.each_function(file.as_fd(), |symbol| {
                // Of several names for one function, the shortest is the familiar one.
                if symbol.range.contains(&address)
                    && function.as_ref().is_none_or(|old| symbol.name.len() < old.len())
                {
                    function = Some(symbol.name.to_owned());
                }
            });
        }
        function.map_or_else(|| self.locate(address), |name| format!("{name} ({})", self.locate(address)))
    }

    /// Visits the functions that this mapping holds. A file that is not ELF has none.
    pub fn each_function(&self, file: BorrowedFd, mut visit: impl FnMut(Symbol)) {
        if let Some(bytes) = map(file) {
            let _ = self.parse(&bytes, |_| true, &mut visit);
        }
    }

    /// The functions of this mapping that summaries name. Most others are told by a hash of their first word, which
    /// spares reading the hundreds of thousands of long names in a large C++ program.
    pub fn summarised<'a>(&self, file: BorrowedFd, summaries: &'a [Summary]) -> Vec<Symbol<'a>> {
        let all = || summaries.iter().flat_map(Summary::symbols).map(String::as_str);
        let (mut is_wanted, mut found) = ([0u64; (1 << u16::BITS) / 64], Vec::new());
        all().map(|name| hash_of_start(name.as_bytes())).for_each(|it| is_wanted[it / 64] |= 1 << (it % 64));
        let names = LazyCell::new(|| FxHashSet::from_iter(all()));
        let may_want = |name: &[u8]| {
            let hash = hash_of_start(name);
            is_wanted[hash / 64] >> (hash % 64) & 1 != 0
        };
        let mut keep = |Symbol { name, range, is_ifunc, is_static }: Symbol| {
            found.extend(names.get(name).map(|&name| Symbol { name, range, is_ifunc, is_static }));
        };
        if let Some(bytes) = map(file) {
            let _ = self.parse(&bytes, may_want, &mut keep);
        }
        found
    }

    /// The entries of the functions in a table of methods, if this mapping holds them all.
    pub fn find_table<'a>(&self, file: BorrowedFd, table: &'a Table) -> Option<Vec<(&'a str, u64)>> {
        let bytes = &*map(file)?;
        let segments = FileHeader64::<Le>::parse(bytes).ok()?.program_headers(Le, bytes).ok()?;
        let at = |address: u64| unwind::data_from(bytes, segments, address);
        let word = |address: u64, offset: u64| {
            Some(u64::from_le_bytes(*at(address.checked_add(offset)?)?.first_chunk()?))
        };
        let is_record = |&record: &u64| {
            (0..).zip(&table.strings).all(|(index, string)| {
                let rest =
                    word(record, 8 * index).and_then(at).and_then(|it| it.strip_prefix(string.as_bytes()));
                matches!(rest, Some([0, ..]))
            })
        };
        let data = loads(segments).filter(|it| it.p_flags(Le) & elf::PF_W != 0);
        let mut words = data
            .flat_map(|it| extent(it.p_vaddr(Le) & !7, it.p_filesz(Le).min(bytes.len() as u64)).step_by(8));
        let methods = word(words.find(is_record)?, table.pointer)?;
        let entry = |(name, offset): &'a (String, u64)| {
            Some((&**name, self.mapped(segments, word(methods, *offset)?)?))
        };
        table.functions.iter().map(entry).collect()
    }

    /// The entry of a function that has no symbol, or the instructions meant, if this mapping holds them.
    pub fn find(&self, file: BorrowedFd, locator: &Locator) -> Option<Vec<u64>> {
        let bytes = &*map(file)?;
        let segments = FileHeader64::<Le>::parse(bytes).ok()?.program_headers(Le, bytes).ok()?;
        let notes = segments.iter().filter_map(|segment| segment.notes(Le, bytes).ok()?).flatten();
        let build = notes
            .map_while(Result::ok)
            .find(|note| note.name() == elf::ELF_NOTE_GNU && note.n_type(Le) == elf::NT_GNU_BUILD_ID)
            .map_or(&[][..], |note| note.desc());
        segments.iter().filter(|segment| segment.p_flags(Le) & elf::PF_X != 0).find_map(|segment| {
            let (start, code) = (segment.p_vaddr(Le), segment.data(Le, bytes).ok()?);
            let text = uses::Text { file: bytes, segments, start, code };
            let found = match locator {
                Locator::Uses { strings, calls, branch_after } => {
                    vec![text.find(strings, calls, branch_after.as_deref())?]
                }
                Locator::BranchTo(string) => text.branches_to(string),
                _ => vec![locator.find(build, start, code)?],
            };
            let entries: Vec<_> = found.iter().map(|&at| self.mapped(segments, at)).collect::<Option<_>>()?;
            (!entries.is_empty()).then_some(entries)
        })
    }

    /// Where this mapping has one of the file's own addresses.
    fn mapped(&self, segments: &[ProgramHeader64<Le>], address: u64) -> Option<u64> {
        let segment = loads(segments).find(|it| address.wrapping_sub(it.p_vaddr(Le)) < it.p_filesz(Le))?;
        let offset = (address - segment.p_vaddr(Le)).checked_add(segment.p_offset(Le))?;
        self.range.start.checked_add(offset.checked_sub(self.offset)?).filter(|at| self.range.contains(at))
    }

    /// `may_want` is given the bytes from the start of a name on.
    fn parse(
        &self,
        bytes: &[u8],
        may_want: impl Fn(&[u8]) -> bool,
        visit: &mut dyn FnMut(Symbol),
    ) -> object::Result<()> {
        let header = FileHeader64::<Le>::parse(bytes)?;
        let (segments, sections) = (header.program_headers(Le, bytes)?, header.sections(Le, bytes)?);
        let dynamic = sections.dynamic(Le, bytes)?.map_or(&[][..], |(entries, _)| entries);
        let linking = [elf::DT_NEEDED, elf::DT_SONAME].map(u64::from);
        let is_static = !dynamic.iter().any(|entry| linking.contains(&entry.d_tag.get(Le)));
        // Code may be in several mappings, and this rules out the others' symbols at little cost.
        let held = extent(self.offset, self.range.end - self.range.start);
        let spans = loads(segments).filter_map(|it| {
            let part = overlap(&held, &extent(it.p_offset(Le), it.p_filesz(Le)))?;
            Some(extent(it.p_vaddr(Le).wrapping_add(part.start - it.p_offset(Le)), part.end - part.start))
        });
        let span =
            spans.reduce(|all, next| all.start.min(next.start)..all.end.max(next.end)).unwrap_or_default();
        for kind in [elf::SHT_DYNSYM, elf::SHT_SYMTAB] {
            let table = sections.symbols(Le, bytes, kind)?;
            if kind == elf::SHT_SYMTAB && table.is_empty() {
                go::each_function(bytes, &sections, |name, code| {
                    if let Some(start) = self.mapped(segments, code.start) {
                        let range = extent(start, code.end.saturating_sub(code.start));
                        visit(Symbol { name, range, is_ifunc: false, is_static });
                    }
                });
            }
            let names = sections.section(table.string_section()).and_then(|it| it.data(Le, bytes));
            let names = names.unwrap_or_default();
            for symbol in table.iter().filter(|it| span.contains(&it.st_value(Le)) && !it.is_undefined(Le)) {
                let is_ifunc = symbol.st_type() == elf::STT_GNU_IFUNC;
                if (is_ifunc || symbol.st_type() == elf::STT_FUNC)
                    && names.get(symbol.st_name(Le) as usize..).is_some_and(&may_want)
                    && let Some(start) = self.mapped(segments, symbol.st_value(Le))
                    && let Ok(name) = str::from_utf8(table.symbol_name(Le, symbol)?)
                {
                    visit(Symbol { name, range: extent(start, symbol.st_size(Le)), is_ifunc, is_static });
                }
            }
        }
        Ok(())
    }
}
