//! Keeps private keys from leaving unlabelled, as they would in a backup copy or beside a certificate.
//!
//! Every read of an unlabelled file is searched, together with as much of the file before it as a key could span.
//! What is returned comes from the very bytes that were searched, so a file that changes gains nothing.

use keyfile::{LONGEST_KEY, LOOKAHEAD, find_key};
use rustix::fs::{self, FileType};
use rustix::io;

use super::{Caller, Failure, OpenFile, Result};

/// `/proc`, `/sys`, debugfs and tracefs make up their files as they are read, and a read may consume.
const GENERATED: [libc::c_long; 4] =
    [libc::PROC_SUPER_MAGIC, libc::SYSFS_MAGIC, libc::DEBUGFS_MAGIC, libc::TRACEFS_MAGIC];

pub enum Screen {
    /// Any part of the file can be read again.
    Stored,
    /// Nothing can, so this keeps the last bytes that were read.
    Stream(Vec<u8>),
    /// A key has started in a stream, and nothing says where it ends.
    Shut,
}

impl Caller<'_> {
    /// Sets up the search of a file that has just been opened, unless its rule has no need of one.
    pub fn screen(self, file: &mut OpenFile) -> Result<()> {
        let grant = &file.grant;
        // A label that the file has only through `accepts` is no use if it lets the key go to home.
        let is_hidden =
            !grant.labels.is_empty() && (!self.visitor || self.check_home_may_read(grant).is_err());
        let is_stored = || {
            fs::tell(&file.fd).is_ok()
                && fs::fstatfs(&file.fd).is_ok_and(|it| !GENERATED.contains(&it.f_type))
        };
        file.screen = match file.kind {
            _ if grant.has_secret_rule || grant.exposes_keys || is_hidden => return Ok(()),
            FileType::RegularFile | FileType::BlockDevice if is_stored() => Some(Screen::Stored),
            FileType::RegularFile | FileType::Fifo => Some(Screen::Stream(Vec::new())),
            _ => return Ok(()),
        };
        // Programs explain a failure to open better than one to read, so a key near the start is refused now.
        match matches!(file.screen, Some(Screen::Stored)).then(|| file.read_screened(0, LONGEST_KEY)) {
            Some(Err(refusal @ Failure::Refused(_))) => Err(refusal),
            _ => Ok(()),
        }
    }
}

impl OpenFile {
    /// Reads a stored file, unless a key starts in those bytes or shortly before them.
    pub fn read_screened(&self, offset: u64, length: usize) -> Result<Vec<u8>> {
        i64::try_from(offset).map_err(|_| io::Errno::INVAL)?;
        let before = offset.min(LONGEST_KEY as u64) as usize;
        let (mut window, mut filled) = (vec![0; before + length + LOOKAHEAD], 0);
        while filled < window.len() {
            match io::pread(&self.fd, &mut window[filled..], offset - before as u64 + filled as u64)? {
                0 => break,
                count => filled += count,
            }
        }
        let asked = before.min(filled)..filled.min(before + length);
        match find_key(&window[..filled]) {
            Some(start) if start < asked.end && !asked.is_empty() => Err(self.holds_a_key()),
            _ => {
                window.truncate(asked.end);
                window.drain(..asked.start);
                Ok(window)
            }
        }
    }

    /// Checks the bytes that have just been taken from a stream.
    pub fn screen_stream(&mut self, data: &[u8]) -> Result<()> {
        if let Some(Screen::Stream(last)) = &mut self.screen {
            let window = [&last[..], data].concat();
            *last = window[window.len().saturating_sub(LOOKAHEAD)..].to_vec();
            if find_key(&window).is_some() {
                self.screen = Some(Screen::Shut);
            }
        }
        if matches!(self.screen, Some(Screen::Shut)) { Err(self.holds_a_key()) } else { Ok(()) }
    }

    fn holds_a_key(&self) -> Failure {
        self.grant.refuse(format!(
            "it holds a private key, and the rule for {} does not make that secret; its owner can move the key, \
             give the file a rule with `secret:` and `format: private-key`, \
             or let the key out with `expose_private_keys: true`",
            self.grant.rule.resource
        ))
    }
}
