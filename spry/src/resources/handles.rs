//! The files that this domain has open for one home, and news of their readiness.
//!
//! Home chooses each handle, says when to expect it and when to forget it. So a file that is opened for a
//! process that has just died is never kept. A handle that is unknown went with an earlier link or Spry.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use rustix::event::PollFlags;
use rustix::fs::FileType;
use rustix::io::Errno;
use spry_common::resources::{Failure, OpenFile, Result};
use spry_common::{Locked, Rules, fd_path};
use wire::local::Reply;
use wire::peer::Ready;

use super::relay::Served;
use super::stdin::Input;
use crate::edges::Edges;
use crate::untrusted::Untrusted;

/// Keeps one home from using up the daemon's descriptors.
const MAX_HANDLES: usize = 16 << 10;

pub struct Handles(Mutex<Table>);

pub struct Table {
    /// `None` while a handle is only expected.
    files: BTreeMap<u64, Option<Served>>,
    /// The rules that the files were last judged by.
    rules: Option<Arc<Rules>>,
    edges: Edges,
    announce: Box<dyn Fn(Ready) + Send>,
}

impl Handles {
    /// `announce` is told of every change in a file's readiness, in order.
    pub fn new(announce: impl Fn(Ready) + Send + 'static) -> io::Result<Arc<Self>> {
        let epoll = Edges::epoll()?;
        Ok(Arc::new_cyclic(|this: &Weak<Self>| {
            let this = this.clone();
            let on_change = move || this.upgrade().iter().for_each(|this| this.table().announce_edges());
            let edges = Edges::new(epoll, on_change);
            let (files, rules) = Default::default();
            Self(Mutex::new(Table { files, rules, edges, announce: Box::new(announce) }))
        }))
    }

    /// Past the limit, opening fails whichever handle it is for.
    pub fn expect(&self, handle: u64) {
        let mut table = self.table();
        if table.files.len() <= 2 * MAX_HANDLES {
            table.files.entry(handle).or_default();
        }
    }

    /// For Spry's own use. An honest home's handles never have the top bit.
    pub fn expect_any(&self) -> u64 {
        let handle =
            self.table().files.last_key_value().map_or(0, |(&last, _)| last.wrapping_add(1)).max(1 << 63);
        self.expect(handle);
        handle
    }

    pub fn forget(&self, handle: u64) {
        let mut table = self.table();
        if let Some(Some(file)) = table.files.remove(&handle) {
            table.close(file);
        }
    }

    pub(super) fn table(&self) -> MutexGuard<'_, Table> {
        self.0.locked()
    }
}

impl Table {
    /// Closes the files that a reload has left with a grant that the policy might no longer give.
    pub(super) fn follow(&mut self, new: &Arc<Rules>) {
        let Some(old) = self.rules.replace(new.clone()).filter(|old| !Arc::ptr_eq(old, new)) else { return };
        let is_outdated = |Served { file, .. }: &mut Served| {
            let real = std::fs::read_link(fd_path(&file.fd)).unwrap_or_default();
            !old.named.keeps_open(&new.named, &file.grant.rule, real.as_os_str().as_bytes())
        };
        let outdated = Vec::from_iter(self.files.values_mut().filter_map(|file| file.take_if(is_outdated)));
        outdated.into_iter().for_each(|file| self.close(file));
    }

    fn close(&self, served: Served) {
        self.edges.remove(&served.file.fd);
        if let Some(input) = &served.input {
            drop(Untrusted::new(input.user, served));
        }
    }

    pub(super) fn get(&mut self, handle: u64) -> Result<&mut Served> {
        Ok(self.files.get_mut(&handle).and_then(Option::as_mut).ok_or(Errno::STALE)?)
    }

    /// Opens a file as `handle`, if home expects that. The reply says what Spin must know of it.
    pub(super) fn add<F: Into<Served>, E: From<Failure>>(
        &mut self,
        handle: u64,
        open: impl FnOnce(&mut Self) -> Result<(F, Reply), E>,
    ) -> Result<Reply, E> {
        self.check_expected(handle)?;
        let (file, reply) = open(self)?;
        let mut served = file.into();
        served.file.pollable = self.watch(handle, &served.file)?;
        Ok(self.insert(handle, served, reply))
    }

    /// The same for a standard input.
    pub(super) fn add_input(
        &mut self,
        handle: u64,
        file: Untrusted<OpenFile>,
        input: Input,
    ) -> Result<Reply> {
        self.check_expected(handle)?;
        // To poll a file on FUSE is to wait for its server.
        let is_stream = matches!(file.kind, FileType::Fifo | FileType::Socket | FileType::CharacterDevice);
        let pollable = is_stream && self.watch(handle, &file)?;
        let mut served = Served::from(OpenFile { pollable, ..file.into_inner() });
        served.input = Some(input);
        Ok(self.insert(handle, served, Reply::default()))
    }

    fn check_expected(&self, handle: u64) -> Result<()> {
        match self.files.get(&handle) {
            Some(None) if self.files.len() > MAX_HANDLES => Err(Errno::NFILE.into()),
            Some(None) => Ok(()),
            _ => Err(Errno::STALE.into()),
        }
    }

    /// Says whether the file is ever unready.
    fn watch(&self, handle: u64, file: &OpenFile) -> Result<bool> {
        match self.edges.add(&file.fd, handle) {
            Err(Errno::PERM | Errno::BADF) => Ok(false),
            added => Ok(added.map(|()| true)?),
        }
    }

    fn insert(&mut self, handle: u64, served: Served, reply: Reply) -> Reply {
        let (pollable, secrets) = (served.file.pollable, served.file.grant.labels.iter().cloned().collect());
        self.files.insert(handle, Some(served));
        Reply { pollable, secrets, result: handle.cast_signed(), ..reply }
    }

    /// Announces a file's readiness, less `except`, if that is news or something `fresh` has happened.
    pub(super) fn announce(&mut self, handle: u64, except: PollFlags, fresh: bool) -> PollFlags {
        let Ok(Served { file, .. }) = self.get(handle) else { return PollFlags::empty() };
        let ready = file.readiness() - except;
        if file.announced.replace(ready) != Some(ready) || fresh {
            (self.announce)(Ready { handle, events: ready.bits().into(), fresh });
        }
        ready
    }

    pub(super) fn announce_edges(&mut self) {
        for handle in self.edges.take() {
            self.announce(handle, PollFlags::empty(), true);
        }
    }
}
