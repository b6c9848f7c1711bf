//! Keeps a visit from changing anything that would be changed twice if home gave it up and tried again.

use std::collections::BTreeMap;

use spry_common::Who;
use wire::local::call::Op;
use wire::local::{Call, Read, Seek};

use crate::domain::Domain;
use crate::resources::Handles;

/// What one visit has done.
#[derive(Default)]
pub struct Effects {
    /// Home knows that the visit cannot be undone.
    pub consented: bool,
    /// By handle, the offset that each file had before the visit first moved it.
    offsets: BTreeMap<u64, i64>,
}

impl Effects {
    /// Whether a call may go ahead without asking home. If so, it can be undone.
    pub async fn allow(&mut self, domain: &Domain, handles: &Handles, Call { handle, op }: &Call) -> bool {
        match op {
            _ if self.consented => true,
            Some(Op::Stat(_) | Op::StatFs(_) | Op::Access(_) | Op::Enter(_) | Op::ReadLink(_)) => true,
            Some(Op::Unread(_) | Op::Address(_) | Op::Sync(_) | Op::Read(Read { offset: Some(_), .. })) => {
                true
            }
            // If home gives the visit up, it drops the placeholder, and that closes the file.
            Some(Op::Open(open)) => open.flags & (libc::O_CREAT | libc::O_TRUNC) == 0,
            Some(Op::Read(_) | Op::Seek(_) | Op::ReadDir(_)) if self.offsets.contains_key(handle) => true,
            Some(Op::Read(_) | Op::Seek(_) | Op::ReadDir(_)) => {
                let offset = seek(domain, handles, *handle, 0, libc::SEEK_CUR).await;
                self.offsets.extend((offset >= 0).then_some((*handle, offset)));
                offset >= 0 || offset == -i64::from(libc::ESTALE)
            }
            _ => false,
        }
    }

    pub async fn undo(self, domain: &Domain, handles: &Handles) {
        for (handle, offset) in self.offsets.into_iter().filter(|_| !self.consented) {
            seek(domain, handles, handle, offset, libc::SEEK_SET).await;
        }
    }
}

async fn seek(domain: &Domain, handles: &Handles, handle: u64, offset: i64, whence: i32) -> i64 {
    let call = Call { handle, op: Some(Op::Seek(Seek { offset, whence })) };
    domain.resources.call(handles, &Who::default(), call).await.result
}
