//! Home's half of planting: dump the clone, and ship what the peer lacks.

use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::{Context, Result};
use criu_glue::{Checkpoint, Image};
use tokio::time::Instant;
use wire::peer;
use wire::peer::envelope::Kind;

use super::Home;
use super::conversation::{Conversation, PeerError};
use crate::root_client::CloneProcess;
use crate::tasks::blocking;

/// Small enough that another process's move does not wait long behind one.
const PIECE: usize = 128 << 10;

/// A dumped clone.
pub struct Dump {
    images: Vec<Image>,
    files: Vec<(peer::File, Arc<File>)>,
}

impl Dump {
    pub async fn dump(home: &Arc<Home>, clone: CloneProcess) -> Result<Self> {
        let cannot = || format!("{} cannot checkpoint the process", home.domain.name);
        let home = home.clone();
        let dump = move || {
            let Checkpoint { images, files } = clone.dump()?;
            let describe = |mapped: criu_glue::MappedFile| {
                let (size, hash) = (home.hashes.of(&mapped.file))
                    .with_context(|| format!("cannot read {}", mapped.path.display()))?;
                let path = mapped.path.as_os_str().as_bytes().to_vec();
                Ok((peer::File { path, mode: mapped.mode, size, hash: hash.into() }, Arc::new(mapped.file)))
            };
            Ok(Self { images, files: files.into_iter().map(describe).collect::<Result<_>>()? })
        };
        blocking("the dump", dump).await.with_context(cannot)
    }

    /// Returns once the twin has said hello.
    pub async fn ship(self, twin: &mut Conversation) -> Result<(), PeerError> {
        let describe =
            |image: &Image| peer::Image { name: image.name.clone(), size: image.bytes.len() as u64 };
        twin.tell(Kind::Plant(peer::Plant {
            images: self.images.iter().map(describe).collect(),
            files: self.files.iter().map(|(description, _)| description.clone()).collect(),
        }));
        let Kind::Want(want) = twin.answer(Instant::now() + twin.allowance(0)).await? else {
            return Err(twin.unexpected_message());
        };
        for piece in self.images.iter().flat_map(|image| image.bytes.chunks(PIECE)) {
            twin.send_piece(piece.to_vec()).await?;
        }
        for index in want.files {
            let (description, file) =
                self.files.get(index as usize).ok_or_else(|| twin.unexpected_message())?;
            for offset in (0..description.size).step_by(PIECE) {
                let (file, length) = (file.clone(), PIECE.min((description.size - offset) as usize));
                let mut piece = vec![0; length];
                let read = move || Ok(file.read_exact_at(&mut piece, offset).map(|()| piece)?);
                let path = || format!("cannot read {}", String::from_utf8_lossy(&description.path));
                twin.send_piece(blocking("reading", read).await.with_context(path)?).await?;
            }
        }
        let size = self.images.iter().map(|image| image.bytes.len() as u64).sum();
        let Kind::Planted(_) = twin.answer(Instant::now() + twin.allowance(size)).await? else {
            return Err(twin.unexpected_message());
        };
        Ok(())
    }
}
