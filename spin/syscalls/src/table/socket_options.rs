//! Socket options, by level and then by name.
//!
//! An option is listed only if its value is plain bytes, or its row follows the pointer inside.

use libc::ENOPROTOOPT;

use super::opcodes::at;
use super::reasons::{KERNEL, ZERO_COPY_OPTION};
use crate::irregular::sockets;
use crate::usage::Arg::*;
use crate::usage::{Opcodes, rows};

/// Both calls' tables, from each level's plain options and the rows special to `set` and to `get`.
macro_rules! options {
    ($($level:literal $level_name:ident {
        plain: $($number:literal $name:ident),+;
        $(set: { $($set:tt)* })?
        $(get: { $($get:tt)* })?
    })*) => {
        pub const SETSOCKOPT: Opcodes = at(1, ENOPROTOOPT, rows! {$(
            $level $level_name => by(at(2, ENOPROTOOPT, rows! {
                $($number $name),+ => takes(Fd, Int, Int, Reads(4, 1), Int);
                $($($set)*)?
            }));
        )*});
        pub const GETSOCKOPT: Opcodes = at(1, ENOPROTOOPT, rows! {$(
            $level $level_name => by(at(2, ENOPROTOOPT, rows! {
                $($number $name),+ => takes(Fd, Int, Int, Resized, Long);
                $($($get)*)?
            }));
        )*});
    };
}

options! {
    1 SOL_SOCKET {
        plain: 1 SO_DEBUG, 2 SO_REUSEADDR, 3 SO_TYPE, 4 SO_ERROR, 5 SO_DONTROUTE, 6 SO_BROADCAST, 7 SO_SNDBUF,
            8 SO_RCVBUF, 9 SO_KEEPALIVE, 10 SO_OOBINLINE, 11 SO_NO_CHECK, 12 SO_PRIORITY, 13 SO_LINGER,
            15 SO_REUSEPORT, 16 SO_PASSCRED, 17 SO_PEERCRED, 18 SO_RCVLOWAT, 19 SO_SNDLOWAT, 20 SO_RCVTIMEO,
            21 SO_SNDTIMEO, 25 SO_BINDTODEVICE, 27 SO_DETACH_FILTER, 28 SO_PEERNAME, 29 SO_TIMESTAMP,
            30 SO_ACCEPTCONN, 31 SO_PEERSEC, 32 SO_SNDBUFFORCE, 33 SO_RCVBUFFORCE, 34 SO_PASSSEC,
            35 SO_TIMESTAMPNS, 36 SO_MARK, 37 SO_TIMESTAMPING, 38 SO_PROTOCOL, 39 SO_DOMAIN, 40 SO_RXQ_OVFL,
            42 SO_PEEK_OFF, 44 SO_LOCK_FILTER, 45 SO_SELECT_ERR_QUEUE, 46 SO_BUSY_POLL, 47 SO_MAX_PACING_RATE,
            49 SO_INCOMING_CPU, 55 SO_MEMINFO, 56 SO_INCOMING_NAPI_ID, 57 SO_COOKIE, 59 SO_PEERGROUPS,
            61 SO_TXTIME, 62 SO_BINDTOIFINDEX, 66 SO_RCVTIMEO_NEW, 67 SO_SNDTIMEO_NEW, 71 SO_NETNS_COOKIE,
            76 SO_PASSPIDFD, 77 SO_PEERPIDFD;
        set: {
            26 SO_ATTACH_FILTER, 51 SO_ATTACH_REUSEPORT_CBPF => takes(Fd, Int, Int, With(sockets::filter), Int);
            50 SO_ATTACH_BPF, 52 SO_ATTACH_REUSEPORT_EBPF => refuse(KERNEL);
            60 SO_ZEROCOPY => refuse(ZERO_COPY_OPTION);
        }
    }
    0 SOL_IP {
        plain: 1 IP_TOS, 2 IP_TTL, 3 IP_HDRINCL, 4 IP_OPTIONS, 6 IP_RECVOPTS, 7 IP_RETOPTS, 8 IP_PKTINFO,
            10 IP_MTU_DISCOVER, 11 IP_RECVERR, 12 IP_RECVTTL, 13 IP_RECVTOS, 14 IP_MTU, 15 IP_FREEBIND,
            19 IP_TRANSPARENT, 20 IP_RECVORIGDSTADDR, 21 IP_MINTTL, 24 IP_BIND_ADDRESS_NO_PORT,
            32 IP_MULTICAST_IF, 33 IP_MULTICAST_TTL, 34 IP_MULTICAST_LOOP, 35 IP_ADD_MEMBERSHIP,
            36 IP_DROP_MEMBERSHIP, 37 IP_UNBLOCK_SOURCE, 38 IP_BLOCK_SOURCE, 39 IP_ADD_SOURCE_MEMBERSHIP,
            40 IP_DROP_SOURCE_MEMBERSHIP, 42 MCAST_JOIN_GROUP, 45 MCAST_LEAVE_GROUP, 46 MCAST_JOIN_SOURCE_GROUP,
            47 MCAST_LEAVE_SOURCE_GROUP, 49 IP_MULTICAST_ALL, 50 IP_UNICAST_IF, 51 IP_LOCAL_PORT_RANGE;
        get: { 80 SO_ORIGINAL_DST => takes(Fd, Int, Int, Out(16), In(4)); }
    }
    6 SOL_TCP {
        plain: 1 TCP_NODELAY, 2 TCP_MAXSEG, 3 TCP_CORK, 4 TCP_KEEPIDLE, 5 TCP_KEEPINTVL, 6 TCP_KEEPCNT,
            7 TCP_SYNCNT, 8 TCP_LINGER2, 9 TCP_DEFER_ACCEPT, 10 TCP_WINDOW_CLAMP, 11 TCP_INFO, 12 TCP_QUICKACK,
            13 TCP_CONGESTION, 14 TCP_MD5SIG, 16 TCP_THIN_LINEAR_TIMEOUTS, 18 TCP_USER_TIMEOUT, 23 TCP_FASTOPEN,
            25 TCP_NOTSENT_LOWAT, 27 TCP_SAVE_SYN, 28 TCP_SAVED_SYN, 30 TCP_FASTOPEN_CONNECT, 31 TCP_ULP,
            36 TCP_INQ;
        get: { 35 TCP_ZEROCOPY_RECEIVE => refuse(ZERO_COPY_OPTION); }
    }
    17 SOL_UDP {
        plain: 1 UDP_CORK, 103 UDP_SEGMENT, 104 UDP_GRO;
    }
    41 SOL_IPV6 {
        plain: 7 IPV6_CHECKSUM, 16 IPV6_UNICAST_HOPS, 17 IPV6_MULTICAST_IF, 18 IPV6_MULTICAST_HOPS,
            19 IPV6_MULTICAST_LOOP, 20 IPV6_JOIN_GROUP, 21 IPV6_LEAVE_GROUP, 23 IPV6_MTU_DISCOVER, 24 IPV6_MTU,
            25 IPV6_RECVERR, 26 IPV6_V6ONLY, 42 MCAST_JOIN_GROUP, 45 MCAST_LEAVE_GROUP, 49 IPV6_RECVPKTINFO,
            50 IPV6_PKTINFO, 51 IPV6_RECVHOPLIMIT, 53 IPV6_RECVHOPOPTS, 56 IPV6_RECVRTHDR, 58 IPV6_RECVDSTOPTS,
            60 IPV6_RECVPATHMTU, 62 IPV6_DONTFRAG, 66 IPV6_RECVTCLASS, 67 IPV6_TCLASS, 72 IPV6_ADDR_PREFERENCES,
            73 IPV6_MINHOPCOUNT, 74 IPV6_RECVORIGDSTADDR, 75 IPV6_TRANSPARENT, 78 IPV6_FREEBIND;
        get: { 80 IP6T_SO_ORIGINAL_DST => takes(Fd, Int, Int, Out(28), In(4)); }
    }
    58 SOL_ICMPV6 {
        plain: 1 ICMP6_FILTER;
    }
    270 SOL_NETLINK {
        plain: 1 NETLINK_ADD_MEMBERSHIP, 2 NETLINK_DROP_MEMBERSHIP, 3 NETLINK_PKTINFO, 4 NETLINK_BROADCAST_ERROR,
            5 NETLINK_NO_ENOBUFS, 10 NETLINK_CAP_ACK, 11 NETLINK_EXT_ACK, 12 NETLINK_GET_STRICT_CHK;
    }
    282 SOL_TLS {
        plain: 1 TLS_TX, 2 TLS_RX;
    }
}
