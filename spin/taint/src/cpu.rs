//! A thread's registers while it is not running.

use crate::regs;
use std::arch::x86_64::{__cpuid_count, _xgetbv};
use std::ops::{Deref, Range};
use std::sync::atomic::{AtomicPtr, Ordering};

/// x87, SSE, AVX and the three parts of AVX-512.
const TRACKED_COMPONENTS: u64 = 0xe7;
const CAPACITY: usize = 2688;
pub(crate) const DEFAULT_CONTROL_WORD: u16 = 0x37f;
pub(crate) const DEFAULT_MXCSR: u32 = 0x1f80;
/// IF, and the bit that is always set.
const FIXED_FLAGS: u64 = 0x202;

pub(crate) const MXCSR_OFFSET: usize = 24;
pub(crate) const HEADER_OFFSET: usize = 512;
pub(crate) const EXTENDED_OFFSET: usize = 576;

/// A stretch of register bytes that is contiguous in an xsave image too.
pub(crate) struct Piece {
    pub component: u32,
    pub places: Range<u64>,
    /// From the start of the component, or of the image for components 0 and 1.
    pub offset: usize,
}

/// Where an xsave component lies in an image.
#[derive(Clone, Copy, Default)]
pub(crate) struct Component {
    pub offset: usize,
    pub size: usize,
    /// Whether the compacted format aligns it to 64 bytes.
    pub aligned: bool,
}

/// This CPU's xsave image.
pub(crate) struct Format {
    /// XCR0.
    pub enabled: u64,
    pub components: [Component; 64],
    /// Everything but MXCSR, which belongs to no one component.
    pub pieces: Vec<Piece>,
    /// Without these, the CPU runs `tzcnt` and `lzcnt` as `bsf` and `bsr`.
    pub has_tzcnt: bool,
    pub has_lzcnt: bool,
    size: usize,
    map: Vec<(Range<u64>, usize)>,
}

/// The format of the CPU that was measured last.
pub(crate) struct Measured(AtomicPtr<Format>);

pub(crate) static FORMAT: Measured = Measured(AtomicPtr::new(std::ptr::null_mut()));

impl Deref for Measured {
    type Target = Format;

    fn deref(&self) -> &Format {
        if self.0.load(Ordering::Acquire).is_null() {
            measure_cpu();
        }
        // SAFETY: `measure_cpu` has stored a format, and none is ever freed.
        unsafe { &*self.0.load(Ordering::Acquire) }
    }
}

/// For a process that has been restored on another CPU. No translation or [`Cpu`] from before may be used.
pub fn measure_cpu() {
    FORMAT.0.store(Box::leak(Box::new(measure())), Ordering::Release);
}

fn measure() -> Format {
    assert!(is_x86_feature_detected!("xsave"), "tracking needs a CPU with XSAVE");
    // SAFETY: XSAVE is enabled, as checked above, so XCR0 can be read.
    let enabled = unsafe { _xgetbv(0) };
    let mut components = [Component::default(); 64];
    let mut size = EXTENDED_OFFSET;
    for n in (2..63).filter(|n| enabled >> n & 1 != 0) {
        let leaf = __cpuid_count(0xd, n as u32);
        components[n] =
            Component { offset: leaf.ebx as usize, size: leaf.eax as usize, aligned: leaf.ecx & 2 != 0 };
        if TRACKED_COMPONENTS >> n & 1 != 0 {
            size = size.max((leaf.ebx + leaf.eax) as usize);
        }
    }
    assert!(size <= CAPACITY, "this CPU's xsave image has an unknown layout");

    let piece = |component, start, length, offset| Piece { component, places: start..start + length, offset };
    let mut pieces = vec![piece(0, regs::X87.start, 5, 0)];
    pieces.extend((0..8).map(|n| piece(0, regs::X87.start + 5 + 10 * n as u64, 10, 32 + 16 * n)));
    pieces.extend((0..16).map(|n| piece(1, regs::vector(n).start, 16, 160 + 16 * n)));
    pieces.extend((0..16).map(|n| piece(2, regs::vector(n).start + 16, 16, 16 * n)));
    pieces.push(piece(5, regs::MASKS.start, 64, 0));
    pieces.extend((0..16).map(|n| piece(6, regs::vector(n).start + 32, 32, 32 * n)));
    pieces.push(piece(7, regs::vector(16).start, 16 * 64, 0));
    pieces.retain(|piece| enabled >> piece.component & 1 != 0);

    let locate =
        |piece: &Piece| (piece.places.clone(), components[piece.component as usize].offset + piece.offset);
    let map = pieces.iter().map(locate).chain([(regs::MXCSR, MXCSR_OFFSET)]).collect();
    // The standard library remembers what it found on the first CPU.
    let (has_tzcnt, has_lzcnt) =
        (__cpuid_count(7, 0).ebx >> 3 & 1 != 0, __cpuid_count(0x8000_0001, 0).ecx >> 5 & 1 != 0);
    Format { enabled, components, pieces, has_tzcnt, has_lzcnt, size, map }
}

/// An xsave image in the standard format.
#[repr(C, align(64))]
#[derive(Clone)]
pub struct Xsave([u8; CAPACITY]);

impl Xsave {
    /// The mask to give `xsave` and `xrstor`.
    pub fn features() -> u64 {
        FORMAT.enabled & TRACKED_COMPONENTS
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0[..FORMAT.size]
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.0[..FORMAT.size]
    }

    fn initial() -> Self {
        let mut image = [0; CAPACITY];
        image[..2].copy_from_slice(&DEFAULT_CONTROL_WORD.to_le_bytes());
        image[MXCSR_OFFSET..][..4].copy_from_slice(&DEFAULT_MXCSR.to_le_bytes());
        Self(image)
    }

    fn in_use(&self, component: u32) -> bool {
        self.0[HEADER_OFFSET] >> component & 1 != 0
    }
}

/// A temporary copy of the program's registers, which is erased after use.
pub(crate) struct Wiped<T: Plain>(pub T);

/// # Safety
/// Zeros are a valid value of the type, which owns nothing.
pub(crate) unsafe trait Plain {}
// SAFETY: these hold only integers.
unsafe impl Plain for Cpu {}
// SAFETY: as above.
unsafe impl Plain for [u8; regs::BYTES] {}

impl<T: Plain> Drop for Wiped<T> {
    fn drop(&mut self) {
        // SAFETY: the pointer is to a whole `T`, for which zeros are valid.
        unsafe { libc::explicit_bzero((&raw mut self.0).cast(), size_of::<T>()) };
    }
}

/// Each piece, with its bytes in a standard image.
fn located_pieces() -> impl Iterator<Item = (&'static Piece, Range<usize>)> {
    let bytes =
        |(places, offset): &(Range<u64>, usize)| *offset..offset + (places.end - places.start) as usize;
    FORMAT.pieces.iter().zip(FORMAT.map.iter().map(bytes))
}

#[repr(C)]
#[derive(Clone)]
pub struct Cpu {
    pub gpr: [u64; 16],
    pub rip: u64,
    pub rflags: u64,
    pub fs_base: u64,
    pub gs_base: u64,
    pub xsave: Xsave,
}

impl Default for Cpu {
    fn default() -> Self {
        Self::new()
    }
}

impl Cpu {
    /// The state at `exec`.
    pub fn new() -> Self {
        Self { gpr: [0; 16], rip: 0, rflags: FIXED_FLAGS, fs_base: 0, gs_base: 0, xsave: Xsave::initial() }
    }

    /// The value of every register place. Equal registers give equal bytes, however they were saved.
    pub fn flatten(&self) -> [u8; regs::BYTES] {
        let mut flat = [0; regs::BYTES];
        for (n, value) in self.gpr.iter().enumerate() {
            flat[regs::offsets(regs::gpr(n))].copy_from_slice(&value.to_le_bytes());
        }
        flat[regs::offsets(regs::FLAGS)]
            .copy_from_slice(&regs::FLAG_BITS.map(|bit| (self.rflags >> bit & 1) as u8));
        flat[regs::offsets(regs::MXCSR)].copy_from_slice(&self.xsave.0[MXCSR_OFFSET..][..4]);
        flat[regs::offsets(regs::X87)][..2].copy_from_slice(&DEFAULT_CONTROL_WORD.to_le_bytes());
        for (piece, bytes) in located_pieces().filter(|(piece, _)| self.xsave.in_use(piece.component)) {
            flat[regs::offsets(piece.places.clone())].copy_from_slice(&self.xsave.0[bytes]);
        }
        flat
    }

    /// Sets everything but `rip` and the segment bases. Any bytes give a state that the CPU accepts.
    pub fn unflatten(&mut self, flat: &[u8; regs::BYTES]) {
        let (gprs, _) = flat[regs::offsets(regs::GPRS)].as_chunks();
        self.gpr = std::array::from_fn(|n| u64::from_le_bytes(gprs[n]));
        let flags = flat[regs::offsets(regs::FLAGS)].iter().zip(regs::FLAG_BITS);
        self.rflags = flags.fold(FIXED_FLAGS, |rflags, (value, bit)| rflags | u64::from(value & 1) << bit);
        self.xsave = Xsave::initial();
        // The upper half of MXCSR is reserved, and `xrstor` faults on it.
        self.xsave.0[MXCSR_OFFSET..][..2].copy_from_slice(&flat[regs::offsets(regs::MXCSR)][..2]);
        for (piece, bytes) in located_pieces() {
            let value = &flat[regs::offsets(piece.places.clone())];
            if self.xsave.0[bytes.clone()] != *value {
                self.xsave.0[bytes].copy_from_slice(value);
                self.xsave.0[HEADER_OFFSET] |= 1 << piece.component;
            }
        }
    }

    /// The values of a few places in the vector and mask registers.
    pub(crate) fn read(&self, places: Range<u64>) -> impl Iterator<Item = u8> {
        let overlaps =
            move |piece: &Piece| piece.places.start < places.end && places.start < piece.places.end;
        located_pieces().filter(move |(piece, _)| overlaps(piece)).flat_map(move |(piece, bytes)| {
            let bytes = piece.places.clone().zip(&self.xsave.0[bytes]);
            let values = bytes.filter(move |(place, _)| (places.start..places.end).contains(place));
            values.map(|(_, &value)| if self.xsave.in_use(piece.component) { value } else { 0 })
        })
    }

    /// Register places, each with its offset in a standard xsave image.
    pub fn xsave_map() -> &'static [(Range<u64>, usize)] {
        &FORMAT.map
    }
}
