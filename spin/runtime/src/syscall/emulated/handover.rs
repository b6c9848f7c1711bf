//! What the runtime passes to its successor across `execve`.

use std::ffi::CString;
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsRawFd, RawFd};

use nix::{fcntl::AtFlags, unistd::execveat};
use rustix::fs::MemfdFlags;
use rustix::process::Resource;
use serde::{Deserialize, Serialize};

use crate::guest::lifecycle::Inherited;
use crate::guest::seccomp::Filter;
use crate::loader::Program;
use crate::platform::descriptors::Own;
use crate::platform::signal::Set;
use crate::platform::sys::{Errno, Sys};

/// The hidden option with which `spin` runs itself for `execve`. Its value is a descriptor.
pub const RESUME: &str = "--resume";

#[derive(Serialize, Deserialize)]
pub struct Handover {
    pub program: Program,
    pub process: Inherited,
    /// The program is the one on the command line.
    pub is_first: bool,
    pub own: Vec<(Own, RawFd)>,
    /// The mask and the filters of the thread that called `execve`.
    pub mask: Set,
    pub filters: Vec<Filter>,
    /// An encoded `StandIn` for each credential that the program's arguments or environment hold.
    pub credentials: Vec<Vec<u8>>,
}

impl Handover {
    pub fn file() -> Sys<File> {
        rustix::fs::memfd_create("spin-handover", MemfdFlags::empty()).map(File::from)
    }

    /// Runs `spin` afresh, which reads this from `file`.
    pub fn restart(mut self, mut file: &File) -> Sys<std::convert::Infallible> {
        self.own = Own::open().filter(|(role, _)| !matches!(role, Own::Line(_))).collect();
        self.own.iter().try_for_each(|(role, _)| role.keep_across_exec(true))?;
        let json = serde_json::to_vec(&self).map_err(|_| Errno::INVAL)?;
        self.process
            .limits
            .lifted(Resource::Fsize, || file.write_all(&json))
            .map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))?;
        // The runtime's own C library moves with the process, so it too must keep to the policy's `cpu`.
        let mut settings = Vec::new();
        self.process.view.cpu.iter().for_each(|baseline| baseline.impose(&mut settings));
        let words = ["spin", RESUME, &file.as_raw_fd().to_string()].map(Vec::from).to_vec();
        let [arguments, environment] =
            [words, settings].map(|list| Vec::from_iter(list.into_iter().flat_map(CString::new)));
        execveat(Own::Binary.get().ok_or(Errno::BADF)?, c"", &arguments, &environment, AtFlags::AT_EMPTY_PATH)
            .map_err(|errno| Errno::from_raw_os_error(errno as i32))
    }
}
