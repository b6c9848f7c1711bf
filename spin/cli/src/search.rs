//! Finding a program as a shell would.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use runtime::Program;
use rustix::io::Errno;

const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

#[derive(Debug, thiserror::Error)]
#[error("{name}: {}", self.reason())]
pub struct NotRunnable {
    name: String,
    errno: Errno,
}

impl NotRunnable {
    pub fn status(&self) -> i32 {
        if self.errno == Errno::NOENT { 127 } else { 126 }
    }

    fn reason(&self) -> String {
        match self.errno {
            Errno::NOENT => "not found, or its interpreter is missing".into(),
            Errno::NOEXEC => "neither an x86-64 program nor a script that starts with #!".into(),
            errno => errno.to_string(),
        }
    }
}

pub fn find(words: Vec<OsString>) -> Result<Program, NotRunnable> {
    let arguments: Vec<Vec<u8>> = words.into_iter().map(OsString::into_vec).collect();
    let variables =
        std::env::vars_os().map(|(name, value)| [name.into_vec(), b"=".to_vec(), value.into_vec()].concat());
    let (name, environment) = (&arguments[0], Vec::from_iter(variables));
    let candidates = if name.contains(&b'/') || name.is_empty() {
        vec![name.clone()]
    } else {
        let path = std::env::var_os("PATH").unwrap_or_else(|| DEFAULT_PATH.into());
        let directories = std::env::split_paths(&path);
        directories
            .map(|directory| directory.join(OsString::from_vec(name.clone())).into_os_string().into_vec())
            .collect()
    };
    let mut errno = Errno::NOENT;
    for candidate in candidates {
        match Program::open(&candidate, arguments.clone(), environment.clone()) {
            Ok(program) => return Ok(program),
            Err(Errno::NOENT | Errno::NOTDIR) => {}
            Err(other) => errno = other,
        }
    }
    Err(NotRunnable { name: String::from_utf8_lossy(name).into_owned(), errno })
}
