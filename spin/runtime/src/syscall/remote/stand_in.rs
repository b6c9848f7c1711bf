//! Reading the stand-in that was opened last, without asking Spry. A library makes some ten calls to load a key.
//!
//! Spry's reply to `open` brings the whole stand-in. The process keeps the file's position until Spry needs it: for
//! any other request, or because another process may come to share the file.

use libc::*;
use wire::keys;
use wire::local::call::Op;
use wire::local::{Labelled, Read, Reply, Seek};

use super::request_to;
use crate::guest::Task;
use crate::guest::files::LocalStandIn;
use crate::spry;

/// What Spry would reply, if that is known here.
pub(super) fn answer(task: &mut Task, handle: u64, op: &Op) -> Option<Reply> {
    let LocalStandIn { file, position, .. } =
        task.process.role.if_home_mut()?.stand_in.as_mut().filter(|it| it.handle == handle)?;
    let number = |result: u64| Reply { result: result as i64, ..Reply::default() };
    match *op {
        Op::Stat(_) => Some(Reply { data: file.status.clone(), ..number(0) }),
        Op::Seek(Seek { offset, whence: whence @ (SEEK_SET | SEEK_CUR) }) => {
            let to = if whence == SEEK_CUR { *position } else { 0 }.checked_add_signed(offset);
            *position = to.filter(|&to| to <= file.content.len() as u64)?;
            Some(number(*position))
        }
        Op::Read(Read { length, offset: None, .. }) => {
            let (start, rest) = (*position, &file.content[*position as usize..]);
            let data = rest[..rest.len().min(length as usize)].to_vec();
            *position += data.len() as u64;
            let tripwire = Vec::from_iter(file.tripwire.iter().filter(|at| (start..*position).contains(at)));
            let label = |run: &[&u64]| Labelled {
                start: run[0] - start,
                length: run.len() as u64,
                secrets: vec![policy::TRIPWIRE.to_owned()],
                text: false,
            };
            let labelled = tripwire.chunk_by(|&&one, &&next| one + 1 == next).map(label).collect();
            let stand_in = Some(keys::File { keys: file.keys.clone(), ..keys::File::default() });
            Some(Reply { data, labelled, stand_in, ..number(*position - start) })
        }
        _ => None,
    }
}

/// Leaves the stand-in, if there is one, to Spry from now on.
pub fn hand_back_stand_in(task: &mut Task) {
    let kept = task.process.role.if_home_mut().and_then(|home| home.stand_in.take());
    if let Some(LocalStandIn { handle, position, .. }) = kept
        && task.process.files.descriptors.values().any(|it| it.handle == handle)
    {
        let seek = Op::Seek(Seek { offset: position as i64, whence: SEEK_SET });
        // A Spry that has gone has taken the file with it.
        let _ = spry::reply_to(request_to(task, &task.process.view.domain, handle, seek), None);
    }
}
