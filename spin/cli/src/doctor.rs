//! `spin doctor PROGRAM`: which cryptographic libraries a program has, and what calls can serve in each.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use summary::Summary;

/// The report, and whether calls can serve anything.
pub fn examine(name: &Path) -> Result<(String, bool)> {
    let (program, summaries) = (interpreter_of(locate(name)?)?, Summary::shipped()?);
    let (mut report, mut is_served) = (format!("{}\n", program.display()), false);
    for file in [program.clone()].into_iter().chain(needed_by(&program)?) {
        let libraries = runtime::libraries_in(&summaries, &file)
            .with_context(|| format!("cannot read {}", file.display()))?;
        for library in libraries {
            let served = match Vec::from_iter(library.serves.iter().map(|operation| operation.name())) {
                _ if library.carries => "passes its keys between processes, which is served".to_owned(),
                none if none.is_empty() => {
                    "not served; use `visits: process`, or offer its functions".to_owned()
                }
                operations => operations.join(", "),
            };
            is_served |= !library.serves.is_empty();
            let name = file.file_name().unwrap_or_default().display();
            report += &format!("  {} in {name}: {served}\n", library.name);
        }
    }
    if !is_served {
        report +=
            "  It links no library that calls serve. If it loads modules as it runs, give the path of one.\n";
    }
    Ok((report, is_served))
}

/// As a shell does, except that a library need not be executable.
fn locate(name: &Path) -> Result<PathBuf> {
    let folders = std::env::var_os("PATH").filter(|_| name.components().count() == 1).unwrap_or_default();
    let mut candidates = std::env::split_paths(&folders).map(|folder| folder.join(name)).chain([name.into()]);
    candidates
        .find(|path| path.is_file())
        .with_context(|| format!("{} is not found; give its path", name.display()))
}

/// The program itself, unless it is a script.
fn interpreter_of(program: PathBuf) -> Result<PathBuf> {
    let mut start = Vec::new();
    let read = File::open(&program).and_then(|file| file.take(256).read_to_end(&mut start));
    read.with_context(|| format!("cannot read {}", program.display()))?;
    let text = String::from_utf8_lossy(&start);
    let line = text.lines().next().and_then(|line| line.strip_prefix("#!")).unwrap_or_default();
    if let Some(interpreter) =
        line.split_whitespace().find(|it| !it.ends_with("/env") && !it.starts_with('-'))
    {
        return locate(interpreter.as_ref());
    }
    let is_elf = start.starts_with(b"\x7fELF");
    ensure!(is_elf, "{} is no program or library; give the path of one", program.display());
    Ok(program)
}

/// The system's loader lists them, and runs none of their code. A static program needs none.
fn needed_by(program: &Path) -> Result<Vec<PathBuf>> {
    let listing =
        Command::new("ldd").arg("--").arg(program).output().context("cannot run ldd; install it")?.stdout;
    let path = |line: &str| Some(line.split_once(" => ")?.1.rsplit_once(" (")?.0.into());
    Ok(String::from_utf8_lossy(&listing).lines().filter_map(path).collect())
}
