//! What `spin doctor PROGRAM` needs to know: which libraries with summaries a file holds.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::Path;

use summary::Summary;
use summary::binding::Library;

use crate::guest::stand_ins::watched::Survey;
use crate::objects::Object;

/// It finds them just as it does when the file is mapped.
pub fn libraries_in<'a>(summaries: &'a [Summary], path: &Path) -> std::io::Result<Vec<&'a Library>> {
    let file = File::open(path)?;
    let object = Object::new(path.canonicalize()?, 0..file.metadata()?.len(), 0);
    let symbols = object.summarised(file.as_fd(), summaries);
    let mut libraries = Survey::of(summaries, &object, file.as_fd(), &symbols).libraries;
    libraries.retain(|library| !library.only_copies());
    Ok(libraries)
}
