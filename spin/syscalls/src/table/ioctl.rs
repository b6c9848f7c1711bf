//! The `ioctl` requests of terminals, files, sockets and block devices.
//!
//! The size that a request's number encodes is not trusted: many are wrong, and none covers the
//! pointers inside a structure.

use super::opcodes::at;
use crate::irregular::files;
use crate::irregular::sockets::{interface_list, interface_name, interface_query, interface_setting};
use crate::usage::Arg::*;
use crate::usage::{Opcodes, rows};

const TERMIOS: u64 = 36;
const TERMIOS2: u64 = 44;

#[rustfmt::skip]
pub const IOCTL: Opcodes = at(1, libc::ENOTTY, rows! {
    // Any descriptor.
    0x5421 FIONBIO, 0x5452 FIOASYNC => takes(Fd, Int, In(4));
    0x541b FIONREAD, 0x5411 TIOCOUTQ => takes(Fd, Int, Out(4));
    0x5450 FIONCLEX, 0x5451 FIOCLEX => takes(Fd, Int);

    // Terminals.
    0x5401 TCGETS => takes(Fd, Int, Out(TERMIOS));
    0x5402 TCSETS, 0x5403 TCSETSW, 0x5404 TCSETSF => waits(Fd, Int, In(TERMIOS));
    0x802c542a TCGETS2 => takes(Fd, Int, Out(TERMIOS2));
    0x402c542b TCSETS2, 0x402c542c TCSETSW2, 0x402c542d TCSETSF2 => waits(Fd, Int, In(TERMIOS2));
    0x5409 TCSBRK, 0x5425 TCSBRKP, 0x540a TCXONC, 0x540b TCFLSH => waits(Fd, Int, Long);
    0x5427 TIOCSBRK, 0x5428 TIOCCBRK => waits(Fd, Int);
    0x540c TIOCEXCL, 0x540d TIOCNXCL, 0x541d TIOCCONS, 0x5422 TIOCNOTTY, 0x5437 TIOCVHANGUP => takes(Fd, Int);
    0x540e TIOCSCTTY, 0x5441 TIOCGPTPEER, 0x40045436 TIOCSIG => takes(Fd, Int, Int);
    0x540f TIOCGPGRP, 0x5429 TIOCGSID, 0x5415 TIOCMGET, 0x5424 TIOCGETD => takes(Fd, Int, Out(4));
    0x80045430 TIOCGPTN, 0x80045432 TIOCGDEV, 0x80045438 TIOCGPKT => takes(Fd, Int, Out(4));
    0x80045439 TIOCGPTLCK, 0x80045440 TIOCGEXCL => takes(Fd, Int, Out(4));
    0x5410 TIOCSPGRP, 0x5416 TIOCMBIS, 0x5417 TIOCMBIC, 0x5418 TIOCMSET => takes(Fd, Int, In(4));
    0x5420 TIOCPKT, 0x5423 TIOCSETD, 0x40045431 TIOCSPTLCK => takes(Fd, Int, In(4));
    0x5412 TIOCSTI => takes(Fd, Int, In(1));
    0x5413 TIOCGWINSZ => takes(Fd, Int, Out(8));
    0x5414 TIOCSWINSZ => takes(Fd, Int, In(8));

    // Files.
    0x2 FIGETBSZ, 0x80086601 FS_IOC_GETFLAGS, 0x80087601 FS_IOC_GETVERSION => takes(Fd, Int, Out(4));
    0x40086602 FS_IOC_SETFLAGS => takes(Fd, Int, In(4));
    0x5460 FIOQSIZE => takes(Fd, Int, Out(8));
    0x801c581f FS_IOC_FSGETXATTR => takes(Fd, Int, Out(28));
    0x401c5820 FS_IOC_FSSETXATTR => takes(Fd, Int, In(20));
    0xc020660b FS_IOC_FIEMAP => takes(Fd, Int, With(files::extent_map));
    0x40049409 FICLONE => takes(Fd, Int, Fd);
    0x4020940d FICLONERANGE => takes(Fd, Int, With(files::clone_range));

    // Devices.
    0x125e BLKROGET, 0x1268 BLKSSZGET, 0x1278 BLKIOMIN, 0x1279 BLKIOOPT => takes(Fd, Int, Out(4));
    0x127a BLKALIGNOFF, 0x127b BLKPBSZGET, 0x80081270 BLKBSZGET => takes(Fd, Int, Out(4));
    0x1260 BLKGETSIZE, 0x1263 BLKRAGET, 0x80081272 BLKGETSIZE64 => takes(Fd, Int, Out(8));
    0x1261 BLKFLSBUF => takes(Fd, Int);
    0x80045200 RNDGETENTCNT => takes(Fd, Int, Out(4));

    // Sockets and network interfaces.
    0x8901 FIOSETOWN, 0x8902 SIOCSPGRP => takes(Fd, Int, In(4));
    0x8903 FIOGETOWN, 0x8904 SIOCGPGRP, 0x8905 SIOCATMARK, 0x894b SIOCOUTQNSD => takes(Fd, Int, Out(4));
    0x8906 SIOCGSTAMP_OLD, 0x8907 SIOCGSTAMPNS_OLD => takes(Fd, Int, Out(16));
    0x8910 SIOCGIFNAME => takes(Fd, Int, With(interface_name));
    0x8912 SIOCGIFCONF => takes(Fd, Int, With(interface_list));
    0x8913 SIOCGIFFLAGS => takes(Fd, Int, With(interface_query::<2>));
    0x891d SIOCGIFMETRIC, 0x8921 SIOCGIFMTU => takes(Fd, Int, With(interface_query::<4>));
    0x8933 SIOCGIFINDEX, 0x8942 SIOCGIFTXQLEN => takes(Fd, Int, With(interface_query::<4>));
    0x8915 SIOCGIFADDR, 0x8917 SIOCGIFDSTADDR => takes(Fd, Int, With(interface_query::<16>));
    0x8919 SIOCGIFBRDADDR, 0x891b SIOCGIFNETMASK => takes(Fd, Int, With(interface_query::<16>));
    // A family, and the four bytes that even a tunnel's address has.
    0x8927 SIOCGIFHWADDR => takes(Fd, Int, With(interface_query::<6>));
    0x8914 SIOCSIFFLAGS => takes(Fd, Int, With(interface_setting::<2>));
    0x8922 SIOCSIFMTU => takes(Fd, Int, With(interface_setting::<4>));
    0x8916 SIOCSIFADDR, 0x891c SIOCSIFNETMASK => takes(Fd, Int, With(interface_setting::<8>));
});
