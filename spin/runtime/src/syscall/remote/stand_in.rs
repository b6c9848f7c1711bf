//! Reading the stand-in that was opened last, without asking Spry. A library makes some ten calls to load a key.
//!
//! Spry's reply to `open` brings the stand-in, and a duplicate of the descriptor that holds its position. So Spry can
//! serve the same file to another process, or to this one once it has opened the next.

use rustix::fs::{SeekFrom, seek, tell};
use wire::keys;
use wire::local::call::Op;
use wire::local::{Labelled, Read, Reply, Seek};

use crate::guest::files::Files;
use crate::platform::descriptors::Own;

/// What Spry would reply, if that is known here.
pub(super) fn answer(files: &Files, handle: u64, op: &Op) -> Option<Reply> {
    let (_, file) = files.latest_stand_in.as_ref().filter(|(latest, _)| *latest == handle)?;
    let position = Own::StandIn.get()?;
    let number = |result: u64| Reply { result: result as i64, ..Reply::default() };
    match *op {
        Op::Stat(_) => Some(Reply { data: file.status.clone(), ..number(0) }),
        Op::Seek(Seek { offset, whence: libc::SEEK_SET }) => {
            seek(position, SeekFrom::Start(offset as u64)).ok().map(number)
        }
        Op::Seek(Seek { offset, whence: libc::SEEK_CUR }) => {
            seek(position, SeekFrom::Current(offset)).ok().map(number)
        }
        Op::Read(Read { length, offset: None, .. }) => {
            let start = tell(position).ok()?;
            let rest = file.content.get(start as usize..)?;
            let data = rest[..rest.len().min(length as usize)].to_vec();
            let end = seek(position, SeekFrom::Start(start + data.len() as u64)).ok()?;
            let tripwire = Vec::from_iter(file.tripwire.iter().filter(|at| (start..end).contains(at)));
            let label = |run: &[&u64]| Labelled {
                start: run[0] - start,
                length: run.len() as u64,
                secrets: vec![policy::TRIPWIRE.to_owned()],
                text: false,
            };
            let labelled = tripwire.chunk_by(|&&one, &&next| one + 1 == next).map(label).collect();
            let stand_in = Some(keys::File { keys: file.keys.clone(), ..keys::File::default() });
            Some(Reply { data, labelled, stand_in, ..number(end - start) })
        }
        _ => None,
    }
}
