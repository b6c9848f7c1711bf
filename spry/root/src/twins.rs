//! What root does for a twin: have its images checked, restore it, pass on signals, and let it fork.
//!
//! Root never parses what a peer sent. A fresh process without privilege does, and writes the images anew.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use criu_glue::{Checkpoint, Image, MappedFile, RootFile, Twin};
use rustix::net::sockopt::socket_peercred;
use rustix::process::Uid;
use spry_common::protocol::{Connection, OUT_OF_TURN, TwinRequest, carried};
use spry_common::{Account, Rules, STEP, fd_path};

use crate::clones::pagemap;
use crate::criu;

const SIGNALS: [i32; 5] = [libc::SIGUSR1, libc::SIGURG, libc::SIGSTOP, libc::SIGCONT, libc::SIGKILL];

pub fn handle(connection: &Connection, rules: &Rules, socket: OwnedFd) -> Result<()> {
    let Checkpoint { images, files } = connection.receive_checkpoint()?;
    ensure!(rules.named.domain != rules.named.home, "home takes no visitors");
    let (criu, main) = (criu()?, socket_peercred(&connection.0)?.uid);
    let place = |MappedFile { path, mode, file }: &MappedFile| {
        Ok(RootFile { path: path.clone(), mode: *mode, content: path_for_twin(file, main)? })
    };
    let root = files.iter().map(place).collect::<Result<Vec<_>>>()?;
    let socket = File::from(socket);
    let twin = criu.restore(check(images, &files, main)?, &root, &path_for_twin(&socket, main)?)?;
    drop((files, socket));
    serve(connection, twin.into())
}

/// The twin dies when the connection closes, even if a fork is still waiting for it.
fn serve(connection: &Connection, twin: Arc<Twin>) -> Result<()> {
    connection.send(twin.pid(), None)?;
    while let Ok((message, fd)) = connection.receive() {
        let done = match message {
            TwinRequest::Signal(signal) if SIGNALS.contains(&signal) => twin.signal(signal).map(|()| None),
            TwinRequest::Signal(_) => Err(anyhow!(OUT_OF_TURN)),
            // A twin that can be signalled still has its pid.
            TwinRequest::Pagemap => {
                pagemap(twin.pid()).and_then(|file| twin.signal(libc::SIGCONT).map(|()| Some(file)))
            }
            TwinRequest::Fork => carried(fd).and_then(|fd| fork(twin.clone(), Connection(fd.into()))),
        };
        match done {
            Ok(file) => connection.send((), file.as_ref().map(AsFd::as_fd))?,
            Err(error) => connection.report(&error),
        }
    }
    let _ = twin.signal(libc::SIGKILL);
    Ok(())
}

fn fork(parent: Arc<Twin>, connection: Connection) -> Result<Option<File>> {
    std::thread::Builder::new().spawn(move || {
        let child = parent.permit_fork(|| _ = connection.send((), None));
        drop(parent);
        let served = child.and_then(|child| serve(&connection, child.into()));
        served.unwrap_or_else(|error| connection.report(&error));
    })?;
    Ok(None)
}

/// A name for a file that a twin is to see. The main process can show it only what is its own.
fn path_for_twin(file: &File, main: Uid) -> Result<PathBuf> {
    let metadata = file.metadata()?;
    ensure!(
        metadata.uid() == main.as_raw() && (metadata.is_file() || metadata.file_type().is_socket()),
        "a file for the twin is not Spry's own; keep --state on a local file system"
    );
    Ok(fd_path(file))
}

fn check(images: Vec<Image>, files: &[MappedFile], main: Uid) -> Result<Vec<Image>> {
    let (ours, theirs) = UnixStream::pair()?;
    ours.set_read_timeout(Some(STEP))?;
    ours.set_write_timeout(Some(STEP))?;
    let mut checker = Command::new("/proc/self/exe")
        .arg("check-images")
        .args((!main.is_root()).then(|| main.as_raw().to_string()))
        .env_clear()
        .current_dir("/")
        .stdin(OwnedFd::from(theirs))
        .stdout(Stdio::null())
        .spawn()
        .context("cannot start a process to check the images")?;
    let connection = Connection(ours);
    // If the checker has failed already, the next read gives its reason.
    let _ = connection.send_checkpoint(images, files);
    let checked = connection.receive_checkpoint().map(|checked| checked.images);
    checker.kill().and_then(|()| checker.wait())?;
    checked
}

/// `spry check-images`. It starts as root and becomes `user` itself, so that this user can never trace it.
pub fn check_images(user: Option<&str>) -> Result<()> {
    let connection = Connection(std::io::stdin().as_fd().try_clone_to_owned()?.into());
    let check = || {
        Account::for_main_process(user)?.as_ref().map(Account::assume).transpose()?;
        let Checkpoint { images, files } = connection.receive_checkpoint()?;
        let paths = Vec::from_iter(files.into_iter().map(|file| file.path));
        connection.send_checkpoint(criu_glue::check(images, &paths)?.images, &[])
    };
    check().unwrap_or_else(|error| connection.report(&error));
    Ok(())
}
