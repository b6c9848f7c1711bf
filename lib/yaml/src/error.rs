use std::fmt;
use std::sync::Arc;

/// A line of a file, counted from 1.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place {
    pub file: Arc<str>,
    pub line: usize,
}

impl Place {
    /// For a message about `other`: "line 3", with the file if that differs.
    pub fn seen_from(&self, other: &Self) -> String {
        let Self { file, line } = self;
        if *file == other.file { format!("line {line}") } else { format!("line {line} of {file}") }
    }

    pub fn error(&self, cause: impl fmt::Display, remedy: impl fmt::Display) -> Error {
        Error(format!("{}:{}: {}", self.file, self.line, hide_keys(&format!("{cause}; {remedy}"))))
    }
}

/// One line for a person: `file:line: cause; remedy`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub(crate) String);

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A key pasted in the wrong place must not come back in a message, so long base64 words are left out.
fn hide_keys(message: &str) -> String {
    let outside_base64 = |c: char| !c.is_ascii_alphanumeric() && c != '+' && c != '/';
    message
        .split(outside_base64)
        .filter(|word| word.len() >= 32 && word.bytes().filter(u8::is_ascii_uppercase).count() >= 5)
        .fold(message.to_owned(), |message, word| message.replace(word, "..."))
}

/// Joins words as a sentence does: "a, b and c".
pub fn enumerate(words: impl IntoIterator<Item = impl fmt::Display>) -> String {
    let words: Vec<String> = words.into_iter().map(|word| word.to_string()).collect();
    match words.as_slice() {
        [] => "none".into(),
        [only] => only.clone(),
        [most @ .., last] => format!("{} and {last}", most.join(", ")),
    }
}
