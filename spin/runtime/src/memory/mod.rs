//! The program's address space, as the runtime sees it.
//!
//! A page with a labelled byte is *guarded*. While any thread runs natively, every guarded page is
//! *locked* with PROT_NONE. Pages are opened one at a time as tracked code, the kernel or the
//! runtime needs them, and opening one first stops the native threads.

mod code;
pub mod heap;
mod layout;
pub mod limits;
pub mod lines;
pub mod mappings;
pub mod pages;
pub mod title;
pub mod watch;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ops::Range;

use bytemuck::Pod;
use rangemap::RangeSet;
use taint::layout::{PAGE, PROGRAM_END};
use taint::{Engine, Label, Labels, Origin, Run};

pub use self::code::Patches;
use self::heap::Heap;
use self::limits::Limits;
use self::mappings::{Kind, Mapping, Mappings};
use self::pages::Pages;
use self::title::Title;
use crate::codec::{Wire, fields};
use crate::platform::sys::{Errno, Sys, extent, overlap, page_of, syscall};
use crate::platform::{keys, switch, tcb};

/// Each with its address.
pub type Strings = Vec<(u64, Vec<u8>)>;

pub const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;

const FRESH: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;

/// How many times the process goes native between releases of unused label pages.
const RETIRE_EVERY: u32 = 4096;
/// So many are kept when labels go all at once, since the next key to be read will use most of them again.
const MOST_IDLE: usize = 24;

/// Bytes that belong at an address.
#[derive(Clone)]
pub struct Span {
    pub start: u64,
    pub data: Vec<u8>,
}

fields! { Span { start, data } }

pub struct Memory {
    pub engine: Engine,
    pub mappings: Mappings,
    pub patches: Patches,
    pub limits: Limits,
    pub heaps: Vec<Heap>,
    /// With the gap below it.
    pub first_stack: Range<u64>,
    /// The part of it below the arguments.
    pub first_frames: Range<u64>,
    /// For as long as `/proc` shows the program's own strings.
    title: Option<Title>,
    /// What it shows after that.
    pub frozen_title: Vec<u8>,
    /// What has changed and when, from the first move on.
    pub pages: Option<Pages>,
    /// The program has called `mlockall` with `MCL_FUTURE`.
    pub pins_new_mappings: bool,
    /// Core dumps and huge pages have been turned off. In a twin, the owner's side has done that.
    pub is_private: bool,
    /// Shared mappings have been replaced by inaccessible placeholders.
    lacks_shared: bool,
    /// So have these mappings of files. See `require_files`.
    missing: RangeSet<u64>,
    locked: RefCell<BTreeSet<u64>>,
    /// Has the number of every locked page.
    pub maybe_locked: fastpath::Pages,
    /// No page has been opened or labelled since the last `lock`.
    all_locked: std::cell::Cell<bool>,
    lockings: u32,
}

impl Memory {
    pub fn new(limits: Limits) -> std::io::Result<Memory> {
        keys::start();
        Ok(Memory {
            engine: Engine::new()?,
            mappings: Mappings::default(),
            patches: Patches::default(),
            limits,
            heaps: Vec::new(),
            first_stack: 0..0,
            first_frames: 0..0,
            title: None,
            frozen_title: Vec::new(),
            pages: None,
            pins_new_mappings: false,
            is_private: false,
            lacks_shared: false,
            missing: RangeSet::new(),
            locked: RefCell::default(),
            maybe_locked: fastpath::Pages::default(),
            all_locked: true.into(),
            lockings: 0,
        })
    }

    pub fn labels(&self) -> &Labels {
        &self.engine.labels
    }

    pub fn is_public(&self, places: &Range<u64>) -> bool {
        self.labels().union(places.clone()).is_public()
    }

    /// The labelled runs in each of some ranges.
    pub fn runs_in(&self, ranges: impl IntoIterator<Item = Range<u64>>) -> Vec<Run> {
        ranges.into_iter().flat_map(|places| self.labels().runs(places)).collect()
    }

    /// Native threads stop, since a page may now become guarded.
    pub fn labels_mut(&mut self) -> &mut Labels {
        self.exclude_native_threads();
        &mut self.engine.labels
    }

    /// Gives places a label, once `/proc` has stopped showing them. `origin` is for a foreign one.
    pub fn set_label(&mut self, places: Range<u64>, label: Label, origin: Origin) {
        self.freeze_title(&places);
        self.labels_mut().set(Run { origin, ..Run::over(places, label) });
    }

    /// Needs no such care: a page that loses its last label just stays locked until it is touched.
    pub fn clear_labels(&mut self, places: Range<u64>) {
        self.engine.labels.clear(places);
    }

    pub fn exclude_native_threads(&self) {
        if self.all_locked.replace(false) {
            tcb::stop_native_threads();
        }
    }

    /// Whether any part of the range is on a guarded page.
    pub fn is_guarded(&self, range: &Range<u64>) -> bool {
        let mut admitted = self.labels().admitted().range(page_of(range.start)..range.end.max(range.start));
        self.heap_at(range).is_some() || admitted.any(|&page| !self.labels().page_is_clean(page))
    }

    /// Locks every guarded page, so that a thread may go native.
    pub fn lock(&mut self) -> Sys<()> {
        if self.all_locked.get() {
            return Ok(());
        }
        let (labels, locked) = (&self.engine.labels, self.locked.get_mut());
        self.heaps.iter().try_for_each(Heap::lock)?;
        let is_open =
            |page: &u64| !self.heaps.iter().any(|heap| heap.range.contains(page)) && !locked.contains(page);
        let open = labels.admitted().iter().copied().filter(is_open);
        let guarded = Vec::from_iter(open.filter(|&page| !labels.page_is_clean(page)));
        for run in guarded.chunk_by(|page, next| page + PAGE == *next) {
            set_protection(&extent(run[0], run.len() as u64 * PAGE), libc::PROT_NONE)?;
            locked.extend(run);
        }
        self.maybe_locked = locked.iter().map(|page| page / PAGE).collect();
        self.lockings += 1;
        if self.lockings.is_multiple_of(RETIRE_EVERY) {
            self.retire_clean_pages();
        }
        self.all_locked.set(true);
        Ok(())
    }

    /// After many labels have gone at once: spares native code a fault on each of their pages.
    pub fn open_clean_pages(&mut self) {
        let locked = Vec::from_iter(self.locked.get_mut().iter().copied());
        for page in locked.into_iter().filter(|&page| self.labels().page_is_clean(page)) {
            self.open(&extent(page, PAGE));
        }
        if self.labels().admitted().len() > MOST_IDLE {
            self.retire_clean_pages();
        }
    }

    /// Whether no page can have a label until it is admitted again. Call it after `lock`.
    pub fn retire_all(&mut self) -> bool {
        if self.locked.get_mut().is_empty() {
            self.retire_clean_pages();
        }
        self.labels().admitted().is_empty()
    }

    /// Each search for labels reads every admitted page, and many had a label only once.
    fn retire_clean_pages(&mut self) {
        let (labels, locked) = (&mut self.engine.labels, self.locked.get_mut());
        let is_idle = |page: &u64| !locked.contains(page) && labels.page_is_clean(*page);
        let idle = Vec::from_iter(labels.admitted().iter().copied().filter(is_idle));
        idle.into_iter().for_each(|page| labels.retire(page));
    }

    /// Opens the locked pages in a range, and says whether there were any.
    pub fn open(&self, range: &Range<u64>) -> bool {
        self.require_files(range);
        let mut had_heap = false;
        for heap in self.heaps.iter().filter(|heap| heap.is_locked.get() && !heap.is_away()) {
            if overlap(&heap.range, range).is_some() {
                self.exclude_native_threads();
                heap.open();
                had_heap = true;
            }
        }
        let mut locked = self.locked.borrow_mut();
        if locked.is_empty() || !self.labels().admits(range.clone()) {
            return had_heap;
        }
        let pages: Vec<u64> =
            locked.range(page_of(range.start)..range.end.max(range.start)).copied().collect();
        for run in pages.chunk_by(|page, next| page + PAGE == *next) {
            self.exclude_native_threads();
            for (part, mapping) in self.mappings.within(&extent(run[0], run.len() as u64 * PAGE)) {
                set_protection(&part, mapping.protection).expect("restoring a protection splits no mapping");
            }
        }
        pages.iter().for_each(|page| _ = locked.remove(page));
        had_heap || !pages.is_empty()
    }

    fn reach(&self, address: u64, length: usize) -> Sys<()> {
        let range = extent(address, length as u64);
        // Summaries often follow a null pointer, and a real fault is slow.
        if range.end > PROGRAM_END || address < PAGE && !self.mappings.covers(&range) {
            return Err(Errno::FAULT);
        }
        self.open(&range);
        Ok(())
    }

    /// Reads program memory, whatever its labels.
    pub fn read(&self, address: u64, buffer: &mut [u8]) -> Sys<()> {
        self.reach(address, buffer.len())?;
        // SAFETY: the source is in the program's range.
        unsafe { switch::copy(buffer.as_mut_ptr(), address as _, buffer.len()) }
    }

    /// Writes program memory, and leaves its labels as they are.
    pub fn overwrite(&self, address: u64, bytes: &[u8]) -> Sys<()> {
        self.reach(address, bytes.len())?;
        // SAFETY: the destination is in the program's range.
        unsafe { switch::copy(address as _, bytes.as_ptr(), bytes.len()) }
    }

    /// Writes public bytes. Those for a resident heap that is away go there with the process.
    pub fn write(&mut self, address: u64, bytes: &[u8]) -> Sys<()> {
        if let Some(heap) = self.absent_heap_at(&extent(address, bytes.len() as u64)) {
            self.heaps[heap].writes.push(Span { start: address, data: bytes.to_vec() });
            return Ok(());
        }
        self.overwrite(address, bytes)?;
        self.clear_labels(extent(address, bytes.len() as u64));
        Ok(())
    }

    /// Copies bytes with their labels, as `memmove` would.
    pub fn copy(&mut self, from: u64, to: u64, length: u64) -> Sys<()> {
        self.overwrite(to, &self.bytes(&extent(from, length))?)?;
        self.labels_mut().copy(from, to, length);
        Ok(())
    }

    /// Makes a range public zeroes.
    pub fn erase(&mut self, range: Range<u64>) -> Sys<()> {
        static ZEROES: [u8; 4 * PAGE as usize] = [0; _];
        let piece = |start: u64| &ZEROES[..ZEROES.len().min((range.end - start) as usize)];
        range.clone().step_by(ZEROES.len()).try_for_each(|start| self.write(start, piece(start)))
    }

    pub fn load<T: Pod>(&self, address: u64) -> Sys<T> {
        let mut value = T::zeroed();
        self.read(address, bytemuck::bytes_of_mut(&mut value))?;
        Ok(value)
    }

    pub fn store<T: Pod>(&mut self, address: u64, value: T) -> Sys<()> {
        self.write(address, bytemuck::bytes_of(&value))
    }

    /// For arguments that may be null.
    pub fn load_optional<T: Pod>(&self, address: u64) -> Sys<Option<T>> {
        (address != 0).then(|| self.load(address)).transpose()
    }

    pub fn store_optional<T: Pod>(&mut self, address: u64, value: T) -> Sys<()> {
        if address == 0 { Ok(()) } else { self.store(address, value) }
    }

    pub fn bytes(&self, range: &Range<u64>) -> Sys<Vec<u8>> {
        if !self.mappings.covers(range) {
            return Err(Errno::FAULT);
        }
        let mut bytes = vec![0; (range.end - range.start) as usize];
        self.read(range.start, &mut bytes)?;
        Ok(bytes)
    }

    /// A C string, without its terminator.
    pub fn string(&self, address: u64) -> Sys<Vec<u8>> {
        // What follows the terminator is read too, so the pieces go to the heap, which erases them.
        let (mut string, mut buffer) = (Vec::new(), vec![0; 256]);
        loop {
            let start = address + string.len() as u64;
            let piece = &mut buffer[..256.min(PAGE - start % PAGE) as usize];
            self.read(start, piece)?;
            let end = piece.iter().position(|&byte| byte == 0);
            string.extend_from_slice(&piece[..end.unwrap_or(piece.len())]);
            if end.is_some() {
                return Ok(string);
            }
        }
    }

    /// Whether any of a range is in a shared mapping that has stayed at home.
    pub fn lacks_shared(&self, range: &Range<u64>) -> bool {
        self.lacks_shared && self.is_shared(range)
    }

    /// Turns off core files, which would hold secrets, and huge pages, which would show where one was an index.
    /// A huge page that a read faults in looks written: always if the huge zero page is off, and otherwise before Linux 6.16.
    pub fn make_private(&mut self) {
        let dumps = rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable);
        self.is_private = dumps.and(rustix::thread::disable_transparent_huge_pages(true)).is_ok();
    }

    /// The strings of an environment or an argument list.
    pub fn strings(&self, list: u64) -> Sys<Strings> {
        let mut strings = Vec::new();
        while let address @ 1.. = self.load::<u64>(list.wrapping_add(8 * strings.len() as u64))? {
            strings.push((address, self.string(address)?));
        }
        Ok(strings)
    }

    /// The arguments and the environment of a program that is about to start at `sp`.
    pub fn first_strings(&self, sp: u64) -> Sys<[Strings; 2]> {
        let arguments = self.strings(sp + 8)?;
        let variables = self.strings(sp + 8 * (arguments.len() as u64 + 2))?;
        Ok([arguments, variables])
    }

    /// Reads private memory, even where the program may not.
    pub fn peek(&self, address: u64, buffer: &mut [u8]) -> Sys<()> {
        let range = extent(address, buffer.len() as u64);
        self.read(address, buffer).or_else(|_| self.unprotected(&range, || self.read(address, buffer)))
    }

    /// Writes private memory, even where the program may not, and leaves its labels as they are.
    pub fn poke(&self, address: u64, bytes: &[u8]) -> Sys<()> {
        let (range, write) = (extent(address, bytes.len() as u64), || self.overwrite(address, bytes));
        let is_plain = |(whole, mapping): (Range<u64>, Mapping)| {
            range.end <= whole.end && mapping.allows(libc::PROT_WRITE) && mapping.kind != Kind::Shared
        };
        if self.mappings.at(address).is_some_and(is_plain) {
            write()
        } else {
            self.unprotected(&range, write)
        }
    }

    fn unprotected(&self, range: &Range<u64>, access: impl FnOnce() -> Sys<()>) -> Sys<()> {
        let parts = self.mappings.within(&(page_of(range.start)..range.end.next_multiple_of(PAGE)));
        if parts.iter().any(|(_, mapping)| mapping.kind == Kind::Shared) || self.heap_at(range).is_some() {
            return Err(Errno::FAULT);
        }
        self.open(range);
        parts.iter().try_for_each(|(part, mapping)| set_protection(part, mapping.protection | READ_WRITE))?;
        let result = access();
        parts.iter().try_for_each(|(part, mapping)| set_protection(part, mapping.protection))?;
        result
    }

    pub fn is_shared(&self, range: &Range<u64>) -> bool {
        self.mappings.any(range, |mapping| mapping.kind == Kind::Shared)
    }

    /// Maps memory at exactly `range`, over whatever was there. `flags`, `fd` and `offset` are mmap's.
    pub fn map(&mut self, range: Range<u64>, protection: i32, flags: i32, fd: i32, offset: u64) -> Sys<()> {
        map_fixed(&range, protection, flags, fd, offset)?;
        let kind = match (flags & libc::MAP_TYPE, flags & libc::MAP_ANONYMOUS) {
            (libc::MAP_PRIVATE, 0) => Kind::File,
            (libc::MAP_PRIVATE, _) => Kind::Anonymous,
            _ => Kind::Shared,
        };
        self.record(range.clone(), kind, protection);
        self.pin_new(&range)
    }

    /// Does for a new mapping what `MCL_FUTURE` asks. One that cannot be kept out of swap is removed.
    pub fn pin_new(&mut self, range: &Range<u64>) -> Sys<()> {
        if self.pins_new_mappings && pin(range).is_err() {
            self.unmap(range)?;
            return Err(Errno::AGAIN);
        }
        Ok(())
    }

    pub fn map_anonymous(&mut self, range: Range<u64>, protection: i32) -> Sys<()> {
        self.map(range, protection, FRESH, -1, 0)
    }

    /// Maps zeroes wherever there is room.
    pub fn allocate(&mut self, length: u64, protection: i32) -> Sys<Range<u64>> {
        let range = self.mappings.place(length.next_multiple_of(PAGE), self.mappings.ceiling)?;
        self.map_anonymous(range.clone(), protection)?;
        Ok(range)
    }

    /// The page in `slot`, which is mapped at its first use.
    pub fn page_in(&mut self, slot: &mut Option<u64>) -> Sys {
        slot.map_or_else(|| Ok(*slot.insert(self.allocate(PAGE, READ_WRITE)?.start)), Ok)
    }

    /// Notes a mapping that the kernel has just made.
    pub fn record(&mut self, range: Range<u64>, kind: Kind, protection: i32) {
        self.forget(&range);
        let birth = self.mappings.next_birth();
        self.mappings.insert(range, Mapping::new(kind, protection, birth));
    }

    pub fn unmap(&mut self, range: &Range<u64>) -> Sys<()> {
        assert!(range.end <= PROGRAM_END);
        // SAFETY: the range is the program's.
        unsafe { syscall!(libc::SYS_munmap, range.start, range.end - range.start) }?;
        self.forget(range);
        self.mappings.remove(range);
        Ok(())
    }

    pub fn protect(&mut self, range: &Range<u64>, protection: i32) -> Sys<()> {
        self.open(range);
        set_protection(range, protection)?;
        self.engine.invalidate(range.clone());
        self.mappings.update(range, |mapping| mapping.protect(protection));
        Ok(())
    }

    /// Gives private memory the contents that it was mapped with.
    pub fn discard(&mut self, range: &Range<u64>) -> Sys<()> {
        self.open(range);
        // SAFETY: callers pass ranges from the table of the program's mappings.
        unsafe {
            syscall!(libc::SYS_madvise, range.start, range.end - range.start, libc::MADV_DONTNEED_LOCKED)
        }?;
        self.forget(range);
        let birth = self.mappings.next_birth();
        self.mappings.update(range, |mapping| mapping.birth = birth);
        // A file's pages have lost their protection, and must be watched afresh.
        if self.mappings.any(range, |mapping| mapping.kind == Kind::File) {
            self.pause_watching(range)?;
        }
        Ok(())
    }

    /// Drops all that is known about the contents of a range.
    pub fn forget(&mut self, range: &Range<u64>) {
        let admitted: Vec<u64> = self.labels().admitted().range(range.clone()).copied().collect();
        self.clear_labels(range.clone());
        for page in admitted {
            self.engine.labels.retire(page);
            self.locked.get_mut().remove(&page);
        }
        self.engine.invalidate(range.clone());
        self.patches.forget(range);
        if !range.is_empty() {
            self.missing.remove(range.clone());
        }
        if let Some(pages) = &mut self.pages {
            pages.forget(range);
        }
    }
}

impl syscalls::Memory for Memory {
    fn read(&self, address: u64, buffer: &mut [u8]) -> bool {
        Memory::read(self, address, buffer).is_ok()
    }
}

fn set_protection(range: &Range<u64>, protection: i32) -> Sys<()> {
    assert!(range.end <= PROGRAM_END);
    // SAFETY: the range is the program's, which the runtime touches only through `switch::copy`.
    unsafe { keys::protect(range, protection) }
}

/// Keeps each page in memory from when it is first touched. Touching them all now would count as writing them.
pub fn pin(range: &Range<u64>) -> Sys<()> {
    // SAFETY: locking changes no contents.
    unsafe { syscall!(libc::SYS_mlock2, range.start, range.end - range.start, libc::MLOCK_ONFAULT) }?;
    Ok(())
}

/// Makes a new mapping one that native code may write to.
pub fn give_key(range: &Range<u64>, protection: i32) -> Sys<()> {
    if keys::are_in_use() { set_protection(range, protection & mappings::PROTECTIONS) } else { Ok(()) }
}

fn map_fixed(range: &Range<u64>, protection: i32, flags: i32, fd: i32, offset: u64) -> Sys<()> {
    assert!(range.end <= PROGRAM_END);
    let (length, flags) = (range.end - range.start, flags | libc::MAP_FIXED);
    // SAFETY: as for `set_protection`.
    unsafe { syscall!(libc::SYS_mmap, range.start, length, protection, flags, fd, offset) }?;
    give_key(range, protection)
}
