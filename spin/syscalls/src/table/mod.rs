//! Every x86-64 system call, and the opcodes of those that have them.

mod calls;
mod families;
mod ioctl;
mod opcodes;
mod reasons;
mod socket_options;

pub use calls::CALLS;
pub use families::Family;

use crate::usage::Row;

/// Rows by number. Numbers from 512 up belong to the x32 ABI.
static BY_NUMBER: [Option<&Row>; 512] = {
    let mut index = [None; 512];
    let mut position = 0;
    while position < CALLS.len() {
        let row = &CALLS[position];
        assert!(index[row.number as usize].is_none(), "two rows have one number");
        index[row.number as usize] = Some(row);
        position += 1;
    }
    index
};

pub fn row(number: u64) -> Option<&'static Row> {
    *BY_NUMBER.get(number as usize)?
}
