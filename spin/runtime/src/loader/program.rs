//! Finding and checking a program, while failure can still be reported to whoever asked for it.

use std::fs::File;
use std::os::fd::{BorrowedFd, FromRawFd, IntoRawFd, RawFd};
use std::os::unix::fs::FileExt;

use rustix::fs::{Access, AtFlags, CWD, FileType, Mode, OFlags};
use serde::{Deserialize, Serialize};

use super::elf::Headers;
use crate::platform::sys::{Errno, Sys};

/// The kernel's limits on a `#!` line, and on scripts that interpret scripts.
const LINE_LIMIT: usize = 256;
const DEPTH_LIMIT: usize = 5;

/// A program that is ready to load. Its files stay open across `execve`.
#[derive(Serialize, Deserialize)]
pub struct Program {
    /// The name that it was asked for by.
    pub name: Vec<u8>,
    pub arguments: Vec<Vec<u8>>,
    pub environment: Vec<Vec<u8>>,
    executable: RawFd,
    interpreter: Option<RawFd>,
}

impl Program {
    /// Fails as `execve` would.
    pub fn open(name: &[u8], arguments: Vec<Vec<u8>>, environment: Vec<Vec<u8>>) -> Sys<Program> {
        Self::from_file(Self::open_file(CWD, name, OFlags::empty())?, name, arguments, environment)
    }

    pub(crate) fn open_file(directory: BorrowedFd, name: &[u8], flags: OFlags) -> Sys<File> {
        rustix::fs::accessat(directory, name, Access::EXEC_OK, AtFlags::EACCESS)?;
        let file = rustix::fs::openat(directory, name, flags | OFlags::NONBLOCK, Mode::empty())?;
        match FileType::from_raw_mode(rustix::fs::fstat(&file)?.st_mode) {
            FileType::RegularFile => Ok(file.into()),
            _ => Err(Errno::ACCESS),
        }
    }

    pub(crate) fn from_file(
        mut file: File,
        name: &[u8],
        mut arguments: Vec<Vec<u8>>,
        environment: Vec<Vec<u8>>,
    ) -> Sys<Program> {
        if arguments.is_empty() {
            arguments.push(Vec::new());
        }
        let mut script = name.to_vec();
        for _ in 0..=DEPTH_LIMIT {
            let Some(words) = interpreter_line(&file)? else {
                let interpreter = Headers::read(&file)?.interpreter(&file)?;
                let interpreter =
                    interpreter.map(|path| Self::open_file(CWD, &path, OFlags::empty())).transpose()?;
                if let Some(interpreter) = &interpreter {
                    Headers::read(interpreter).map_err(|_| Errno::LIBBAD)?;
                }
                let (executable, interpreter) = (file.into_raw_fd(), interpreter.map(File::into_raw_fd));
                return Ok(Program { name: name.to_vec(), arguments, environment, executable, interpreter });
            };
            file = Self::open_file(CWD, &words[0], OFlags::empty())?;
            let previous = std::mem::replace(&mut script, words[0].clone());
            arguments.splice(..1, words.into_iter().chain([previous]));
        }
        Err(Errno::LOOP)
    }

    /// The executable and its interpreter. Call this once.
    pub(crate) fn files(&self) -> (File, Option<File>) {
        // SAFETY: `from_file` gave up these descriptors, and nothing else has closed them.
        unsafe { (File::from_raw_fd(self.executable), self.interpreter.map(|fd| File::from_raw_fd(fd))) }
    }
}

/// The interpreter of a script, and its one argument if it has one.
fn interpreter_line(file: &File) -> Sys<Option<Vec<Vec<u8>>>> {
    let mut start = [0; LINE_LIMIT];
    file.read_at(&mut start, 0).map_err(|_| Errno::IO)?;
    let Some(rest) = start.strip_prefix(b"#!") else { return Ok(None) };
    let line = trim(rest.split(|byte| b"\n\0".contains(byte)).next().unwrap_or_default());
    let words: Vec<_> = line.splitn(2, is_blank).map(|word| trim(word).to_vec()).collect();
    if line.is_empty() { Err(Errno::NOEXEC) } else { Ok(Some(words)) }
}

fn is_blank(byte: &u8) -> bool {
    b" \t".contains(byte)
}

fn trim(text: &[u8]) -> &[u8] {
    let start = text.iter().position(|byte| !is_blank(byte)).unwrap_or(text.len());
    let end = text.iter().rposition(|byte| !is_blank(byte)).map_or(start, |last| last + 1);
    &text[start..end]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interpreter_gets_at_most_one_argument() {
        let words = |script: &str| {
            let file = tempfile::tempfile().unwrap();
            rustix::io::pwrite(&file, script.as_bytes(), 0).unwrap();
            interpreter_line(&file).unwrap().map(|words| String::from_utf8(words.join(&b'|')).unwrap())
        };
        assert_eq!(words("#! /bin/env  a b \nc").unwrap(), "/bin/env|a b");
        assert_eq!(words("#!/bin/sh\n").unwrap(), "/bin/sh");
        assert_eq!(words("echo"), None);
    }
}
