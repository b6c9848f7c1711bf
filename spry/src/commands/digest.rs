//! `spry digest`, which prints a secret's `code:` list.

use std::env;
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use spry_common::Hashes;
use spry_common::resources::shown;

use crate::owner::{Code, is_elf};

#[derive(clap::Args)]
pub struct Digest {
    /// The program, and any module that it loads while it runs
    #[arg(required = true)]
    files: Vec<PathBuf>,
}

impl Digest {
    pub fn run(self) -> Result<()> {
        let mut files = vec![env::current_exe()?.with_file_name("spin")];
        for file in self.files.into_iter().map(search) {
            let name = file.display();
            let is_code = is_elf(&file).with_context(|| format!("cannot read {name}"))?;
            ensure!(is_code, "{name} is not a program or a library; for a script, name its interpreter");
            files.extend(libraries(&file)?);
            files.push(file);
        }
        let (hashes, mut code) = (Hashes::default(), Code::default());
        for file in files {
            let digest = || io::Result::Ok((file.canonicalize()?, hashes.of(&File::open(&file)?)?.1));
            code.0.extend([digest().with_context(|| format!("cannot read {}", file.display()))?]);
        }
        let mut output = io::stdout().lock();
        writeln!(output, "code:  # together, {}", hex::encode(code.digest()))?;
        for (path, hash) in &code.0 {
            writeln!(output, "  - {}  # {}", hex::encode(hash), shown(path))?;
        }
        Ok(())
    }
}

/// Looks for a bare name as a shell would, and then in this directory.
fn search(name: PathBuf) -> PathBuf {
    let path = env::var_os("PATH").filter(|_| name.parent() == Some(Path::new(""))).unwrap_or_default();
    let found = env::split_paths(&path).map(|directory| directory.join(&name)).find(|file| file.is_file());
    Path::new(".").join(found.unwrap_or(name))
}

/// What the system's loader would map for a file. A static program has nothing.
fn libraries(file: &Path) -> Result<Vec<PathBuf>> {
    let listing = Command::new("ldd").arg(file).env("LC_ALL", "C").output().context("cannot run ldd")?.stdout;
    let mut found = Vec::new();
    for line in String::from_utf8_lossy(&listing).lines().map(str::trim) {
        if let Some(name) = line.strip_suffix(" => not found") {
            bail!("{} needs {name}; run this where the program is installed", file.display());
        }
        let path = line.rsplit(" => ").next().and_then(|place| place.rsplit_once(" (0x"));
        found.extend(path.filter(|(path, _)| path.contains('/')).map(|(path, _)| path.into()));
    }
    Ok(found)
}
