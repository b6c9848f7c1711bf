//! Makes real calls on poisoned memory, and compares what the kernel did with what the table said.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::unix::fs::FileExt;

use syscalls::{Effects, Memory, Ranges};

const SIZE: usize = 1 << 14;
const GAP: usize = 32;

/// This process's memory.
pub struct Own(File);

impl Own {
    pub fn open() -> Self {
        Self(File::open("/proc/self/mem").unwrap())
    }
}

impl Memory for Own {
    fn read(&self, address: u64, buffer: &mut [u8]) -> bool {
        self.0.read_exact_at(buffer, address).is_ok()
    }
}

pub fn registers(args: &[u64]) -> [u64; 6] {
    std::array::from_fn(|index| args.get(index).copied().unwrap_or(0))
}

/// Memory in which only a call's inputs are initialised.
#[derive(Default)]
pub struct Arena {
    bytes: Vec<u8>,
    used: usize,
    inputs: BTreeSet<usize>,
    changed: BTreeSet<usize>,
    written: BTreeSet<usize>,
}

impl Arena {
    pub fn buffer(&mut self, size: usize) -> u64 {
        let start = (self.used + GAP).next_multiple_of(8);
        self.used = start + size;
        assert!(self.used + GAP <= SIZE);
        self.base() + start as u64
    }

    pub fn bytes(&mut self, bytes: &[u8]) -> u64 {
        let address = self.buffer(bytes.len());
        self.set(address, bytes);
        address
    }

    pub fn text(&mut self, text: impl AsRef<std::ffi::OsStr>) -> u64 {
        self.bytes(&[text.as_ref().as_encoded_bytes(), b"\0"].concat())
    }

    pub fn int(&mut self, value: u32) -> u64 {
        self.bytes(&value.to_le_bytes())
    }

    pub fn words(&mut self, words: &[u64]) -> u64 {
        self.bytes(&words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>())
    }

    /// A structure with only these (offset, size, value) fields initialised.
    pub fn record(&mut self, size: usize, fields: &[(u64, usize, u64)]) -> u64 {
        let address = self.buffer(size);
        for &(offset, size, value) in fields {
            self.set(address + offset, &value.to_le_bytes()[..size]);
        }
        address
    }

    pub fn set(&mut self, address: u64, bytes: &[u8]) {
        let start = (address - self.base()) as usize;
        self.bytes[start..][..bytes.len()].copy_from_slice(bytes);
        self.inputs.extend(start..start + bytes.len());
    }

    /// Makes a call, with noise in the register bytes that the table says are unused. The table must say
    /// that it reads exactly the inputs, and may write whatever changes.
    pub fn call(&mut self, number: i64, args: &[u64]) -> i64 {
        let memory = Own::open();
        let effects = syscalls::describe(number as u64, &registers(args), &memory).unwrap();
        let name = syscalls::name(number as u64);
        assert_eq!(self.offsets(&effects.reads), self.inputs, "{name}: reads");
        let before = self.bytes.clone();
        let result = perform(number, with_noise(registers(args), &effects));
        self.changed = (0..SIZE).filter(|&at| self.bytes[at] != before[at]).collect();
        assert!(self.offsets(&effects.writes).is_superset(&self.changed), "{name}: writes");
        self.written = self.offsets(&effects.written(result, &memory));
        result
    }

    pub fn succeed(&mut self, number: i64, args: &[u64]) {
        let result = self.call(number, args);
        assert!(result >= 0, "{} gave {result}", syscalls::name(number as u64));
    }

    fn base(&mut self) -> u64 {
        self.bytes.as_mut_ptr() as u64
    }

    fn offsets(&mut self, ranges: &Ranges) -> BTreeSet<usize> {
        let base = self.base();
        ranges.iter().cloned().flatten().map(|address| (address - base) as usize).collect()
    }
}

fn with_noise(args: [u64; 6], effects: &Effects) -> [u64; 6] {
    std::array::from_fn(|index| {
        let unused = u64::MAX.checked_shl(8 * u32::from(effects.widths[index])).unwrap_or(0);
        args[index] ^ (0x5bd1_e995_9e37_79b9 & unused)
    })
}

/// Makes a call whose pointers, if any, lead into an arena.
pub fn perform(number: i64, [a, b, c, d, e, f]: [u64; 6]) -> i64 {
    // SAFETY: the tests pass only pointers into an arena, with room for what the call stores, or
    // pointers to nothing; and they close only descriptors that they own.
    match unsafe { libc::syscall(number, a, b, c, d, e, f) } {
        -1 => -i64::from(std::io::Error::last_os_error().raw_os_error().unwrap()),
        result => result,
    }
}

/// Runs a scenario of one call under several poisons, since a byte may be overwritten with its own value.
/// Apart from inputs, `written` must be exactly what changed.
#[track_caller]
pub fn exactly(scenario: impl Fn(&mut Arena)) {
    let (changed, written) = observe(scenario);
    assert_eq!(written, changed);
}

/// The same, for a call of which the table claims some but not all of the changes.
#[track_caller]
pub fn at_most(scenario: impl Fn(&mut Arena)) {
    let (changed, written) = observe(scenario);
    assert!(written.is_subset(&changed), "{written:?} exceeds {changed:?}");
}

fn observe(scenario: impl Fn(&mut Arena)) -> (BTreeSet<usize>, BTreeSet<usize>) {
    let (mut changed, mut written) = (BTreeSet::new(), BTreeSet::new());
    for poison in [0xa5, 0x5a, 0xc3, 0x96] {
        let mut arena = Arena { bytes: vec![poison; SIZE], ..Arena::default() };
        scenario(&mut arena);
        changed.extend(arena.changed.difference(&arena.inputs));
        written.extend(arena.written.difference(&arena.inputs));
    }
    (changed, written)
}
