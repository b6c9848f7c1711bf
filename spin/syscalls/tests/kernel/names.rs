//! What calls name, which are refused, and what bad arguments do.

use libc::*;
use syscalls::{Effects, Memory, PathArgument, Refusal};

use crate::CWD;
use crate::arena::{Own, registers};

fn describe(number: i64, args: &[u64]) -> Result<Effects, Refusal> {
    syscalls::describe(number as u64, &registers(args), &Own::open())
}

#[test]
fn open_uses_its_mode_and_follows_links_by_its_flags() {
    let address = c"name".as_ptr() as u64;
    for (flags, mode_width, follow) in [
        (O_RDONLY | O_DIRECTORY, 0, true),
        (O_NOFOLLOW, 0, false),
        (O_CREAT, 2, true),
        (O_CREAT | O_EXCL, 2, false),
        (O_TMPFILE, 2, true),
    ] {
        let effects = describe(SYS_openat, &[5, address, flags as u64]).unwrap();
        assert_eq!(effects.widths, [4, 8, 4, mode_width, 0, 0]);
        assert_eq!(effects.paths[..], [PathArgument { dirfd: 5, position: 1, address, follow }]);
        assert!(effects.fds.is_empty());
    }
}

#[test]
fn an_empty_path_names_the_descriptor() {
    let empty = c"".as_ptr() as u64;
    for (number, args) in [
        (SYS_newfstatat, [5, empty, 0, AT_EMPTY_PATH as u64]),
        (SYS_statx, [5, 0, AT_EMPTY_PATH as u64, 0]),
        (SYS_utimensat, [5, 0, 0, 0]),
        (SYS_readlinkat, [5, empty, 0, 0]),
    ] {
        let effects = describe(number, &args).unwrap();
        assert_eq!((&effects.fds[..], &effects.paths[..]), (&[5][..], &[][..]));
    }
    assert_eq!(describe(SYS_newfstatat, &[CWD, empty, 0, 0]).unwrap().paths.len(), 1);
}

#[test]
fn descriptors_are_listed_in_argument_order() {
    assert_eq!(describe(SYS_sendfile, &[4, 3]).unwrap().fds[..], [4, 3]);
    assert_eq!(describe(SYS_ioctl, &[4, FICLONE, 3]).unwrap().fds[..], [4, 3]);
    assert_eq!(describe(SYS_mmap, &[0, 1, 1, MAP_PRIVATE as u64, 3]).unwrap().fds[..], [3]);
    assert!(describe(SYS_mmap, &[0, 1, 1, MAP_ANONYMOUS as u64, 3]).unwrap().fds.is_empty());
}

#[test]
fn exec_reads_its_arguments_and_environment() {
    let long = std::ffi::CString::new("x".repeat(10_000)).unwrap();
    let (path, variable) = (c"/bin/true", c"A=b");
    let (argv, envp) = ([long.as_ptr() as u64, 0], [variable.as_ptr() as u64, 0]);
    let args = [path.as_ptr() as u64, argv.as_ptr() as u64, envp.as_ptr() as u64];
    let reads = describe(SYS_execve, &args).unwrap().reads;
    assert_eq!(reads.iter().cloned().flatten().count(), 10 + 10_001 + 4 + 2 * 16);
    assert!(reads.iter().any(|range| range.contains(&(argv[0] + 10_000))));
}

#[test]
fn refusals_give_the_error_of_a_kernel_without_the_feature() {
    const X32: i64 = 0x4000_0000;
    let calls: &[(i64, &[u64], i32)] = &[
        (SYS_rseq, &[], ENOSYS),
        (SYS_io_uring_setup, &[], ENOSYS),
        (X32 | SYS_write, &[], ENOSYS),
        (400, &[], ENOSYS),
        (SYS_pkey_alloc, &[], ENOSPC),
        (SYS_ioctl, &[0, 0xdead], ENOTTY),
        (SYS_prctl, &[59], EINVAL),
        (SYS_sendto, &[0, 0, 0, MSG_ZEROCOPY as u64], EOPNOTSUPP),
        (SYS_setsockopt, &[0, SOL_SOCKET as u64, 60], ENOPROTOOPT),
    ];
    for &(number, args, errno) in calls {
        assert_eq!(describe(number, args).unwrap_err().errno, errno, "{number}");
    }
}

/// Two readable pages, one at each end of the address space, in which every byte is the same.
struct Uniform(u8);

impl Memory for Uniform {
    fn read(&self, address: u64, buffer: &mut [u8]) -> bool {
        buffer.fill(self.0);
        address.checked_add(buffer.len() as u64).is_some_and(|end| end <= 4096 || address >= !4095)
    }
}

#[test]
fn wild_arguments_give_well_formed_ranges() {
    let values = [0, 1, 2, 16, 4090, 1 << 31, u64::MAX - 40, u64::MAX];
    let mut seed = 1_u64;
    for number in (0..512).cycle().take(20_000) {
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        let args = std::array::from_fn(|index| values[(seed >> (40 + 3 * index)) as usize % 8]);
        let memory = Uniform([0, 1, 0xff, 0x20][(seed >> 62) as usize]);
        let Ok(effects) = syscalls::describe(number, &args, &memory) else { continue };
        assert!(effects.reads.iter().chain(&effects.writes).all(|range| !range.is_empty()));
        for range in effects.written(100, &memory) {
            let allowed = |address| effects.writes.iter().any(|writes| writes.contains(&address));
            assert!(allowed(range.start) && allowed(range.end - 1), "{number} {args:x?}");
        }
    }
}
