//! The visited domain's half of planting: gather the images and the files, and restore.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use criu_glue::{Checked, Image, RootFile};
use spry_common::{Hash, STEP};
use tokio::time::timeout;
use wire::peer::envelope::Kind;
use wire::peer::{self, Plant, Want};

use super::Owner;
use super::code::{Code, is_elf};
use super::mailbox::Mailbox;
use super::pool::Pool;
use super::store::{Content, Store};
use super::twin::Twin;
use crate::tasks::blocking;

pub async fn receive(owner: &Owner, pool: &Pool, mailbox: &mut Mailbox, plant: Plant) -> Result<Twin> {
    let Owner { domain, store, .. } = owner;
    let (paths, settings) = (Vec::from_iter(plant.files.iter().map(path)), domain.settings());
    criu_glue::check_sizes(
        plant.images.iter().map(|image| (&*image.name, image.size)),
        paths.iter().zip(&plant.files).map(|(path, file)| (&**path, file.size)),
        settings.twins.memory,
    )?;
    domain.root.clone().check_criu().await?;
    let hashes = plant.files.iter().map(|file| Hash::try_from(&file.hash[..]).context("a malformed hash"));
    let hashes = hashes.collect::<Result<Vec<_>>>()?;

    // Home should hear why before it tires of waiting.
    let (_turn, permit) = pool.reserve(settings.timeout * 3 / 4).await?;
    ensure!(!mailbox.is_over(), "home is no longer waiting");

    // Holding these keeps them from being swept, now and for as long as the twin lives.
    let mut held: Vec<Content> = Vec::new();
    let (mut wanted, mut seen) = (Vec::new(), HashSet::new());
    for (index, hash) in hashes.iter().enumerate().filter(|&(_, hash)| seen.insert(hash)) {
        match store.get(hash) {
            Some(content) => held.push(content),
            None => wanted.push(index),
        }
    }
    mailbox.answer(Kind::Want(Want { files: wanted.iter().map(|&index| index as u32).collect() }));

    let mut images = Vec::new();
    for image in plant.images {
        images.push(receive_image(mailbox, image).await?);
    }
    let check = move || criu_glue::check(images, &paths);
    let Checked { images, executable } = blocking("checking the images", check).await?;
    for index in wanted {
        let file = &plant.files[index];
        let content = receive_file(store, mailbox, file.size, hashes[index]).await;
        held.push(content.with_context(|| format!("cannot store {}", path(file).display()))?);
    }

    let (mut files, mut code) = (Vec::new(), Code::default());
    for (file, hash) in plant.files.iter().zip(&hashes) {
        let (path, content) = (path(file), store.get(hash).expect("every file is held").path.to_path_buf());
        if executable.contains(&path) || is_elf(&content)? {
            code.0.insert(path.clone(), *hash);
        }
        files.push(RootFile { path, mode: file.mode, content });
    }
    let twin = Twin::restore(owner, images, files, code, (held, permit)).await?;
    store.keep(&hashes);
    Ok(twin)
}

fn path(file: &peer::File) -> PathBuf {
    Path::new(OsStr::from_bytes(&file.path)).to_owned()
}

async fn receive_image(mailbox: &mut Mailbox, peer::Image { name, mut size }: peer::Image) -> Result<Image> {
    let mut pieces = Vec::new();
    while let Some(piece) = next_piece(mailbox, &mut size).await? {
        pieces.push(piece);
    }
    blocking("gathering an image", move || Ok(Image { name, bytes: pieces.concat() })).await
}

async fn receive_file(store: &Store, mailbox: &mut Mailbox, mut size: u64, hash: Hash) -> Result<Content> {
    let mut arriving = store.begin(size)?;
    while let Some(piece) = next_piece(mailbox, &mut size).await? {
        arriving = blocking("writing", move || Ok(arriving.append(&piece).map(|()| arriving)?)).await?;
    }
    store.finish(arriving, hash)
}

async fn next_piece(mailbox: &mut Mailbox, remaining: &mut u64) -> Result<Option<Vec<u8>>> {
    if *remaining == 0 {
        return Ok(None);
    }
    let message = timeout(STEP, mailbox.next()).await.ok().context("home stopped sending")?;
    let Some(Kind::Piece(piece)) = message else { bail!("home is no longer waiting") };
    ensure!(piece.len() as u64 <= *remaining, "home sent more than it announced");
    *remaining -= piece.len() as u64;
    Ok(Some(piece))
}
