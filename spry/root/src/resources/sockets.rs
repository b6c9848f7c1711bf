//! Making a socket for one address, under the rule for that address.

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV6};

use policy::Role;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrAny, SocketType, sockopt};
use spry_common::resources::{OpenFile, Result, SOCKET_FLAGS, Socket, decode_address};
use wire::local::{self};

use super::paths::with_umask;
use super::privilege::RootCaller;

impl RootCaller<'_> {
    pub(super) fn socket(self, asked: &local::Socket) -> Result<OpenFile> {
        let (address, socket @ Socket { role, kind, .. }) =
            (decode_address(&asked.address)?, Socket::asked_for(asked)?);
        let family = AddressFamily::from_raw(asked.family as u16);
        if ![AddressFamily::INET, AddressFamily::INET6, AddressFamily::UNIX].contains(&family) {
            return Err(Errno::AFNOSUPPORT.into());
        }
        let grant = self.grant_for(role, kind, &address)?;
        let fd = self.act_for(&grant.rule, || Ok(net::socket_with(family, kind, SOCKET_FLAGS, None)?))?;
        let file = OpenFile { socket: Some(socket), ..OpenFile::new(fd, grant)? };
        asked.options.iter().try_for_each(|option| file.set_option(option).map(drop))?;
        if asked.bind {
            self.restrict_dual_stack(&file, kind, &address)?;
            self.act_for(&file.grant.rule, || {
                Ok(with_umask(asked.umask, || net::bind(&file.fd, &address))?)
            })?;
        }
        Ok(file)
    }

    /// A socket bound to `[::]` takes IPv4 traffic only if that comes under the same rule.
    fn restrict_dual_stack(self, file: &OpenFile, kind: SocketType, address: &SocketAddrAny) -> Result<()> {
        if let Ok(address) = SocketAddrV6::try_from(address.clone())
            && address.ip().is_unspecified()
        {
            let other = SocketAddr::from((Ipv4Addr::UNSPECIFIED, address.port())).into();
            if !self.grant_for(Role::Listen, kind, &other).is_ok_and(|other| other.rule == file.grant.rule) {
                sockopt::set_ipv6_v6only(&file.fd, true)?;
            }
        }
        Ok(())
    }
}
