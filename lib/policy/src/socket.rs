//! The addresses in `listen:` and `connect:` rules.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::glob::{Glob, normalise, path_pattern};
use crate::overlap::Overlap;

#[derive(Clone, Copy, Debug, strum::Display, PartialEq, Eq, Serialize, Deserialize)]
#[strum(serialize_all = "lowercase")]
pub enum Role {
    Listen,
    Connect,
}

/// A set of socket addresses. `None` stands for `*`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Endpoint {
    Inet {
        udp: bool,
        ip: Option<IpAddr>,
        port: Option<u16>,
    },
    /// A path, or `@` and an abstract name.
    Unix(Glob),
}

/// The address in one call.
pub(crate) enum Address {
    /// An [`Endpoint::Inet`] with no wildcard.
    Inet(Endpoint),
    Unix(Vec<u8>),
}

impl Address {
    /// Decodes a `struct sockaddr` as the kernel would. A Unix socket's path must be absolute.
    pub fn decode(role: Role, socket_type: i32, sockaddr: &[u8]) -> Option<Self> {
        let (family, body) = sockaddr.split_first_chunk()?;
        let ip = match (i32::from(u16::from_ne_bytes(*family)), body) {
            (libc::AF_UNIX, [0, name @ ..]) => return Some(Self::Unix([b"@", name].concat())),
            (libc::AF_UNIX, [b'/', ..]) => {
                return Some(Self::Unix(normalise(body.split(|&b| b == 0).next()?)));
            }
            (libc::AF_INET, _) => IpAddr::from(*body.get(2..)?.first_chunk::<4>()?),
            (libc::AF_INET6, _) => IpAddr::from(*body.get(6..)?.first_chunk::<16>()?),
            _ => return None,
        };
        let udp = match socket_type & !(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC) {
            libc::SOCK_STREAM => false,
            libc::SOCK_DGRAM => true,
            _ => return None,
        };
        let port = Some(u16::from_be_bytes(*body.first_chunk()?));
        Some(Self::Inet(Endpoint::Inet { udp, ip: Some(canonical(role, ip)), port }))
    }
}

/// One spelling for each host: a v4-mapped address is IPv4, and connecting to "any" reaches loopback.
fn canonical(role: Role, ip: IpAddr) -> IpAddr {
    match (role, ip.to_canonical()) {
        (Role::Connect, IpAddr::V4(Ipv4Addr::UNSPECIFIED)) => Ipv4Addr::LOCALHOST.into(),
        (Role::Connect, IpAddr::V6(Ipv6Addr::UNSPECIFIED)) => Ipv6Addr::LOCALHOST.into(),
        (_, ip) => ip,
    }
}

impl Endpoint {
    /// Reads an address as a policy spells it. The error says what to change.
    pub(crate) fn parse(role: Role, text: &str) -> Result<Self, &'static str> {
        if let Some(name) = text.strip_prefix("unix:") {
            let glob = if name.starts_with('@') { name.to_owned().try_into() } else { path_pattern(name) };
            return glob.map(Self::Unix);
        }
        let (udp, address) = match text.split_once("://") {
            None => (false, text),
            Some(("tcp", address)) => (false, address),
            Some(("udp", address)) => (true, address),
            Some(_) => return Err("start it with tcp://, udp:// or unix:"),
        };
        let (host, port) = address.rsplit_once(':').ok_or("write IP:PORT, udp://IP:PORT or unix:/PATH")?;
        let ip = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
            Some(host) => host.parse().ok().map(|ip| Some(IpAddr::V6(ip))),
            None => or_any(host).map(|ip| ip.map(IpAddr::V4)),
        };
        let ip = ip.ok_or("give the host as an IP address, such as 10.0.0.1 or [::1], or as *")?;
        if role == Role::Connect && ip.is_some_and(|ip| ip.is_unspecified()) {
            return Err("write * for any host");
        }
        let port = or_any(port).ok_or("give the port as a number up to 65535, or as *")?;
        Ok(Self::Inet { udp, ip: ip.map(|ip| ip.to_canonical()), port })
    }

    pub(crate) fn matches(&self, address: &Address) -> bool {
        match (self, address) {
            (_, Address::Inet(point)) => self.compare(point).both,
            (Self::Unix(glob), Address::Unix(name)) => glob.matches(name),
            _ => false,
        }
    }

    pub(crate) fn compare(&self, other: &Self) -> Overlap {
        match (self, other) {
            (Self::Unix(left), Self::Unix(right)) => left.compare(right),
            (Self::Inet { udp, ip, port }, Self::Inet { udp: their_udp, ip: their_ip, port: their_port })
                if udp == their_udp =>
            {
                let (hosts, ports) = (compare_part(ip, their_ip), compare_part(port, their_port));
                Overlap {
                    both: hosts.both && ports.both,
                    only_left: hosts.only_left || ports.only_left,
                    only_right: hosts.only_right || ports.only_right,
                }
            }
            _ => Overlap::DISJOINT,
        }
    }
}

fn or_any<T: FromStr>(text: &str) -> Option<Option<T>> {
    if text == "*" { Some(None) } else { text.parse().ok().map(Some) }
}

fn compare_part<T: PartialEq>(left: &Option<T>, right: &Option<T>) -> Overlap {
    Overlap {
        both: left == right || left.is_none() || right.is_none(),
        only_left: left != right && right.is_some(),
        only_right: left != right && left.is_some(),
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Unix(glob) => write!(f, "unix:{glob}"),
            Self::Inet { udp, ip, port } => {
                let host = match ip {
                    None => "*".to_owned(),
                    Some(IpAddr::V4(ip)) => ip.to_string(),
                    Some(IpAddr::V6(ip)) => format!("[{ip}]"),
                };
                let port = port.map_or("*".to_owned(), |port| port.to_string());
                write!(f, "{}://{host}:{port}", if *udp { "udp" } else { "tcp" })
            }
        }
    }
}
