//! Gathers the effects of one call.

use zeroize::Zeroizing;

use crate::output::{Extent, Output, When};
use crate::{Effects, Memory, PathArgument, append, load, span};

pub const PATH_MAX: u64 = libc::PATH_MAX as u64;

/// A call whose effects are being gathered.
pub struct Call<'a> {
    pub registers: &'a [u64; 6],
    /// The size in bytes that the call's row declares for each argument.
    pub widths: [u8; 6],
    /// Which arguments are the directory of the path that comes next.
    pub is_directory: [bool; 6],
    pub memory: &'a dyn Memory,
    pub effects: Effects,
}

impl Call<'_> {
    /// An argument, cut to the width that its row declares.
    pub fn arg(&self, index: usize) -> u64 {
        let unused_bits = 64 - 8 * u32::from(self.widths[index]);
        self.registers[index] & u64::MAX.checked_shr(unused_bits).unwrap_or(0)
    }

    /// Whether an argument has any of these bits.
    pub fn has(&self, index: usize, bits: u32) -> bool {
        self.arg(index) & u64::from(bits) != 0
    }

    /// Notes that the kernel ignores an argument in this call.
    pub fn ignore(&mut self, index: usize) {
        self.effects.widths[index] = 0;
    }

    /// The integer field of `size` bytes at `offset` in the structure at `base`.
    pub fn load(&self, base: u64, offset: u64, size: usize) -> Option<u64> {
        if base == 0 { None } else { load(self.memory, base.checked_add(offset)?, size) }
    }

    /// Notes that a `Long` argument is a pointer in this call.
    pub fn pointer_argument(&mut self, index: usize) {
        self.effects.is_pointer[index] = true;
    }

    /// The pointer at `offset` in the structure at `base`, which must be among what is read.
    pub fn follow(&mut self, base: u64, offset: u64) -> Option<u64> {
        let pointer = self.load(base, offset, 8)?;
        self.effects.pointers.push(base + offset);
        Some(pointer)
    }

    pub fn fd(&mut self, fd: i32) {
        if fd >= 0 {
            self.effects.fds.push(fd);
        }
    }

    pub fn read(&mut self, address: u64, size: u64) {
        if address != 0 {
            append(&mut self.effects.reads, span(address, size));
        }
    }

    pub fn fields(&mut self, base: u64, fields: &[(u64, u64)]) {
        for &(offset, size) in fields {
            self.read(field(base, offset), size);
        }
    }

    pub fn may_write(&mut self, address: u64, size: u64) {
        if address != 0 {
            append(&mut self.effects.writes, span(address, size));
        }
    }

    /// Memory that is read and perhaps written.
    pub fn update(&mut self, address: u64, size: u64) {
        self.read(address, size);
        self.may_write(address, size);
    }

    /// Memory that is wholly overwritten on success.
    pub fn write(&mut self, address: u64, size: u64) {
        self.output(address, size, When::SUCCESS, Extent::Whole);
    }

    /// Memory that may be written, and of which `extent` certainly is `when` the result allows.
    pub fn output(&mut self, address: u64, size: u64, when: When, extent: Extent) {
        if address != 0 && size != 0 {
            self.may_write(address, size);
            self.effects.outputs.push(Output { range: span(address, size), when, extent });
        }
    }

    /// A buffer whose capacity is the `int` at `length`, where the kernel then stores the size of its answer.
    pub fn resized(&mut self, address: u64, length: u64, when: When) {
        self.update(length, 4);
        let capacity = self.load(length, 0, 4).map_or(0, |capacity| (capacity as i32).max(0) as u64);
        self.output(address, capacity, when, Extent::Stored { at: length, skip: 0 });
    }

    /// A string with its NUL, of which the kernel reads at most `limit` bytes.
    pub fn string(&mut self, address: u64, limit: u64) {
        if address != 0 {
            self.read(address, string_size(self.memory, address, limit));
        }
    }

    /// The path at `index`. If it `may_be_empty` and is, or is null, the call acts on its directory.
    pub fn path(&mut self, index: usize, follow: bool, may_be_empty: bool) {
        let address = self.arg(index);
        let dirfd = match index.checked_sub(1) {
            Some(before) if self.is_directory[before] => self.arg(before) as i32,
            _ => libc::AT_FDCWD,
        };
        self.string(address, PATH_MAX);
        if may_be_empty && (address == 0 || self.load(address, 0, 1) == Some(0)) {
            self.fd(dirfd);
        } else if address != 0 {
            self.effects.paths.push(PathArgument { dirfd, position: index, address, follow });
        }
    }
}

/// The address of a field; a null structure has null fields.
pub fn field(base: u64, offset: u64) -> u64 {
    if base == 0 { 0 } else { base.saturating_add(offset) }
}

/// The size of a string up to and including its NUL or its first unreadable byte.
fn string_size(memory: &dyn Memory, address: u64, limit: u64) -> u64 {
    // Aligned chunks never cross a page. They take in the string's neighbours, which may be secret.
    const CHUNK: u64 = 64;
    let mut buffer = Zeroizing::new([0; CHUNK as usize]);
    let mut size = 0;
    while size < limit {
        let at = address.saturating_add(size);
        let chunk = &mut buffer[..(CHUNK - at % CHUNK).min(limit - size) as usize];
        if !memory.read(at, chunk) {
            return size + 1;
        }
        match chunk.iter().position(|&byte| byte == 0) {
            Some(nul) => return size + nul as u64 + 1,
            None => size += chunk.len() as u64,
        }
    }
    limit
}
