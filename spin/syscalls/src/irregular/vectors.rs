//! Arrays of `iovec`.

use crate::call::Call;
use crate::output::{Extent, When};

/// The most elements that the kernel takes in a vector of buffers or of messages.
pub const MAX_ELEMENTS: u64 = libc::UIO_MAXIOV as u64;

/// Lists the array as read, and visits each buffer's address and size.
pub fn each_buffer(call: &mut Call, array: u64, count: u64, mut visit: impl FnMut(&mut Call, u64, u64)) {
    let count = count.min(MAX_ELEMENTS);
    call.read(array, 16 * count);
    for offset in (0..count).map(|element| 16 * element) {
        let (Some(address), Some(size)) = (call.follow(array, offset), call.load(array, offset + 8, 8))
        else {
            return;
        };
        visit(call, address, size);
    }
}

/// Buffers that are filled in order; `extent` is given the total size of the earlier ones.
pub fn fill(call: &mut Call, array: u64, count: u64, when: When, extent: impl Fn(u64) -> Extent) {
    let mut skip = 0;
    each_buffer(call, array, count, |call, address, size| {
        call.output(address, size, when, extent(skip));
        skip = skip.saturating_add(size);
    });
}

/// Buffers to read, followed by their number.
pub fn gather(call: &mut Call, index: usize) {
    each_buffer(call, call.arg(index), call.arg(index + 1), |call, address, size| call.read(address, size));
}

/// Buffers to fill, followed by their number.
pub fn scatter(call: &mut Call, index: usize) {
    fill(call, call.arg(index), call.arg(index + 1), When::SUCCESS, |skip| Extent::Returned {
        unit: 1,
        skip,
    });
}
