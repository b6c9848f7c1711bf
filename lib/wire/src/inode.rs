//! Describes a file by what stays the same under all its names.

use std::os::fd::AsFd;

use rustix::fs::{AtFlags, FileType, StatxFlags, StatxTimestamp, makedev, statx};

use crate::local::Inode;

impl Inode {
    pub fn at(
        directory: impl AsFd,
        name: impl rustix::path::Arg,
        flags: AtFlags,
    ) -> rustix::io::Result<Self> {
        let wanted = StatxFlags::BASIC_STATS | StatxFlags::BTIME | StatxFlags::MNT_ID;
        let file = statx(directory, name, flags | AtFlags::NO_AUTOMOUNT, wanted)?;
        let nanoseconds =
            |time: StatxTimestamp| time.tv_sec.wrapping_mul(1_000_000_000).wrapping_add(time.tv_nsec.into());
        let has_birth = file.stx_mask & StatxFlags::BTIME.bits() != 0;
        Ok(Self {
            device: makedev(file.stx_dev_major, file.stx_dev_minor),
            number: file.stx_ino,
            born: nanoseconds(if has_birth { file.stx_btime } else { file.stx_mtime }),
            changed: nanoseconds(file.stx_ctime),
            links: file.stx_nlink,
            mount: file.stx_mnt_id,
            mode: file.stx_mode.into(),
        })
    }

    /// The device is left out, since a reboot may give it another number.
    pub fn listed(number: u64, born: i64) -> [u8; 16] {
        (u128::from(number) << 64 | u128::from(born.cast_unsigned())).to_le_bytes()
    }

    pub fn is_regular(&self) -> bool {
        FileType::from_raw_mode(self.mode) == FileType::RegularFile
    }

    pub fn is_directory(&self) -> bool {
        FileType::from_raw_mode(self.mode) == FileType::Directory
    }
}
