//! The files that a policy is made of. What one process has read can be given to another that may not.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use yaml::{Node, Result};

use crate::Policy;

/// Asks the file system each question once, and keeps the answer.
#[derive(Serialize, Deserialize)]
pub struct Sources {
    path: PathBuf,
    texts: Memo<String>,
    real_paths: Memo<PathBuf>,
    listings: Memo<Vec<PathBuf>>,
}

type Memo<T> = RefCell<BTreeMap<PathBuf, T>>;

impl Sources {
    pub fn new(path: &Path) -> Self {
        let (texts, real_paths, listings) = Default::default();
        Self { path: path.to_owned(), texts, real_paths, listings }
    }

    pub fn load(&self) -> Result<Policy> {
        crate::parse::policy(&self.yaml(&self.path)?, self)
    }

    /// Where the paths of included files and of the user's summaries start.
    pub(crate) fn directory(&self) -> &Path {
        self.path.parent().unwrap_or(Path::new(""))
    }

    pub(crate) fn text(&self, path: &Path) -> Result<String> {
        recall(&self.texts, path, || yaml::read_text(path))
    }

    pub(crate) fn yaml(&self, path: &Path) -> Result<Node> {
        yaml::parse(&path.to_string_lossy(), &self.text(path)?)
    }

    /// `None` unless it leads to a regular file.
    pub(crate) fn real_path(&self, path: &Path) -> Option<PathBuf> {
        recall(&self.real_paths, path, || path.canonicalize().ok().filter(|real| real.is_file()).ok_or(()))
            .ok()
    }

    pub(crate) fn list(&self, path: &Path) -> io::Result<Vec<PathBuf>> {
        recall(&self.listings, path, || path.read_dir()?.map(|entry| Ok(entry?.file_name().into())).collect())
    }
}

fn recall<T: Clone, E>(memo: &Memo<T>, path: &Path, ask: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
    let known = memo.borrow().get(path).cloned();
    let answer = known.map_or_else(ask, Ok)?;
    memo.borrow_mut().insert(path.to_owned(), answer.clone());
    Ok(answer)
}
