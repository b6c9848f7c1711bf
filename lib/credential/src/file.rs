//! Finding the secret values in a file.
//!
//! These formats have many dialects. Where they differ on what a value is, the file is refused, or the doubtful
//! bytes are withheld. Names match in any case, and in any section or object.

use std::ops::Range;

use memchr::memmem;
use zeroize::Zeroizing;

use crate::Error;
use crate::spelling::{BYTE_ORDER_MARK, is_text, split_margins};

const MOST_VALUES: usize = 1024;
/// A shorter value may occur elsewhere by chance.
const SHORTEST_REPEAT: usize = 6;

pub struct Value {
    /// As the rule spells it. Empty if the format has no names.
    pub field: String,
    pub place: Range<usize>,
    /// With its escapes undone.
    pub bytes: Zeroizing<Vec<u8>>,
}

#[derive(Default)]
pub struct Found {
    /// In the file's order.
    pub values: Vec<Value>,
    /// What may be secret too: the rest of a value's line, and a value that is commented out.
    pub doubtful: Vec<Range<usize>>,
}

impl Found {
    /// Every secret byte of the file, in order.
    pub fn secret(&self) -> Vec<Range<usize>> {
        let values = self.values.iter().map(|value| value.place.clone());
        let mut all = Vec::from_iter(values.chain(self.doubtful.clone()).filter(|it| !it.is_empty()));
        all.sort_by_key(|range| range.start);
        all
    }

    fn add(&mut self, field: &str, place: Range<usize>, bytes: Vec<u8>) {
        self.values.push(Value { field: field.to_owned(), place, bytes: bytes.into() });
    }
}

/// `format` and `fields` are as a rule has them. A raw file is one value, without the white space around its text.
pub fn find(file: &[u8], format: &str, fields: &[String]) -> Result<Found, Error> {
    let mut found = Found::default();
    match format {
        "raw" => {
            let [before, core, _] = if is_text(file) { split_margins(file) } else { [&[], file, &[]] };
            found.add("", before.len()..before.len() + core.len(), core.into());
        }
        _ if file.contains(&0) => return Err(Error::NotText),
        "ini" | "env" => assignments(file, fields, format == "env", &mut found)?,
        "json" => json(file, fields, &mut found)?,
        "pgpass" => pgpass(file, &mut found)?,
        _ => return Err(Error::Format),
    }
    if found.values.len() > MOST_VALUES {
        return Err(Error::TooMany);
    }
    let is_missing = |field: &&String| !found.values.iter().any(|it| it.field.eq_ignore_ascii_case(field));
    if let Some(field) = fields.iter().find(is_missing) {
        return Err(Error::Missing(field.clone()));
    }
    let mut public = Zeroizing::new(file.to_vec());
    found.secret().into_iter().for_each(|place| public[place].fill(0));
    let spellings = found.values.iter().flat_map(|value| [&value.bytes[..], &file[value.place.clone()]]);
    let repeat = spellings.filter(|it| it.len() >= SHORTEST_REPEAT).find_map(|it| memmem::find(&public, it));
    repeat.filter(|_| format != "raw").map_or(Ok(found), |at| Err(Error::Repeated(line_of(file, at))))
}

pub(crate) fn line_of(file: &[u8], at: usize) -> usize {
    1 + memchr::memchr_iter(b'\n', &file[..at]).count()
}

fn start_of_text(file: &[u8]) -> usize {
    if file.starts_with(BYTE_ORDER_MARK) { BYTE_ORDER_MARK.len() } else { 0 }
}

/// The first line from `from` on that is not empty, without its end.
fn next_line(file: &[u8], from: usize) -> Option<Range<usize>> {
    let start = from + file[from..].iter().position(|byte| !b"\r\n".contains(byte))?;
    Some(start..end_of_line(file, start))
}

fn end_of_line(file: &[u8], from: usize) -> usize {
    memchr::memchr2(b'\r', b'\n', &file[from..]).map_or(file.len(), |length| from + length)
}

fn trim(file: &[u8], range: Range<usize>) -> Range<usize> {
    let start = range.end - file[range.clone()].trim_ascii_start().len();
    start..start + file[range].trim_ascii().len()
}

/// Lines of the form `NAME = VALUE`: an INI file's, or a shell's.
fn assignments(file: &[u8], fields: &[String], is_shell: bool, found: &mut Found) -> Result<(), Error> {
    let mut from = start_of_text(file);
    while let Some(line) = next_line(file, from) {
        from = line.end;
        let text = trim(file, line.clone());
        let is_comment = matches!(file[text.clone()], [b'#' | b';', ..]);
        let delimiter = memchr::memchr2(b'=', b':', &file[text.clone()]).map(|at| text.start + at);
        // The last word, so as to pass over `export` and the like.
        let mut words = file[text.start..delimiter.unwrap_or(text.start)].split(u8::is_ascii_whitespace);
        let name = words.rfind(|word| !word.is_empty()).unwrap_or_default();
        let field = fields.iter().find(|field| field.as_bytes().eq_ignore_ascii_case(name));
        let Some((field, delimiter)) = field.zip(delimiter).filter(|_| !is_comment) else {
            let name_end = delimiter.filter(|_| !is_comment).unwrap_or(text.end);
            found.doubtful.extend(after_mention(file, text, name_end, fields)?);
            continue;
        };
        let (place, rest) = value(file, trim(file, delimiter + 1..text.end), is_shell)?;
        from = from.max(rest.end);
        let indent = |line: Range<usize>| trim(file, line.clone()).start - line.start;
        let mut later = std::iter::successors(next_line(file, from), |line| next_line(file, line.end));
        let next = later.find(|line| !matches!(file[line.clone()].trim_ascii(), [] | [b'#' | b';', ..]));
        if !is_shell && next.is_some_and(|next| indent(next) > indent(line)) {
            return Err(Error::Continued(line_of(file, place.start)));
        }
        found.add(field, place.clone(), file[place].into());
        found.doubtful.push(rest);
    }
    Ok(())
}

/// On a line that is not a secret field's: what follows such a field's name, if that may be a value.
fn after_mention(
    file: &[u8],
    text: Range<usize>,
    name_end: usize,
    fields: &[String],
) -> Result<Option<Range<usize>>, Error> {
    let lower = Zeroizing::new(file[text.clone()].to_ascii_lowercase());
    let names = Vec::from_iter(fields.iter().map(|field| field.to_lowercase()));
    let mut mentions =
        Vec::from_iter(names.iter().flat_map(|it| memmem::find_iter(&lower, it).map(|at| at..at + it.len())));
    mentions.sort_by_key(|mention| mention.start);
    for Range { start, end } in mentions {
        let (before, after) = (&lower[..start], &lower[end..]);
        let is_name =
            text.start + end < name_end && (after[0].is_ascii_whitespace() || b"=:".contains(&after[0]));
        let starts_word = before.last().is_none_or(|it| !it.is_ascii_alphanumeric() && !b"_-.$".contains(it));
        let is_set =
            starts_word && matches!(after.iter().find(|it| !b"\"'+ \t".contains(it)), Some(b'=' | b':'));
        let in_comment =
            || matches!(before, [b'#' | b';', ..]) || before.windows(2).any(|it| it == b" #" || it == b"\t#");
        if is_name || is_set && in_comment() {
            return Ok(Some(text.start + end + 1..text.end));
        } else if is_set {
            return Err(Error::Inline(line_of(file, text.start)));
        }
    }
    Ok(None)
}

/// Splits what follows a name into its value, without quotes, and the text of a comment after that.
fn value(file: &[u8], text: Range<usize>, is_shell: bool) -> Result<(Range<usize>, Range<usize>), Error> {
    let line = || line_of(file, text.start);
    let quote = file[text.clone()].first().copied().filter(|byte| b"\"'".contains(byte));
    let limit = if is_shell { file.len() } else { text.end };
    let (place, rest) = match quote {
        Some(quote) => {
            let length = memchr::memchr(quote, &file[text.start + 1..limit])
                .ok_or_else(|| Error::Continued(line()))?;
            let end = text.start + 1 + length;
            (text.start + 1..end, end + 1..end_of_line(file, end))
        }
        None => {
            let is_comment = |pair: &[u8]| pair[0].is_ascii_whitespace() && b"#;".contains(&pair[1]);
            let end =
                file[text.clone()].windows(2).position(is_comment).map_or(text.end, |at| text.start + at);
            (trim(file, text.start..end), end..text.end)
        }
    };
    let (bytes, rest) = (&file[place.clone()], trim(file, rest));
    match file[rest.clone()] {
        _ if is_shell && quote != Some(b'\'') && memchr::memchr3(b'$', b'`', b'\\', bytes).is_some() => {
            Err(Error::Expanded(line()))
        }
        _ if is_shell && quote.is_none() && bytes.iter().any(|it| b" \t;&|<>()'\"".contains(it)) => {
            Err(Error::Unquoted(line()))
        }
        _ if bytes.ends_with(b"\\") && quote != Some(b'\'') => Err(Error::Continued(line())),
        [] => Ok((place, rest)),
        [b'#' | b';', ..] => Ok((place, rest.start + 1..rest.end)),
        _ => Err(Error::Continued(line())),
    }
}

fn json(file: &[u8], fields: &[String], found: &mut Found) -> Result<(), Error> {
    let mut from = start_of_text(file);
    serde_json::from_slice::<serde::de::IgnoredAny>(&file[from..])
        .map_err(|error| Error::NotJson(error.line()))?;
    // In valid JSON, each quote outside a string starts one.
    let string_at = |start: usize| {
        let mut strings = serde_json::Deserializer::from_slice(&file[start..]).into_iter::<String>();
        let string =
            strings.next().and_then(Result::ok).ok_or_else(|| Error::NotJson(line_of(file, start)))?;
        Ok((string.into_bytes(), start + strings.byte_offset()))
    };
    while let Some(offset) = memchr::memchr(b'"', &file[from..]) {
        let name;
        (name, from) = string_at(from + offset)?;
        let field = fields.iter().find(|field| field.as_bytes().eq_ignore_ascii_case(&name));
        let Some((field, rest)) = field.zip(file[from..].trim_ascii_start().strip_prefix(b":")) else {
            continue;
        };
        let (start, value) = (file.len() - rest.trim_ascii_start().len(), rest.trim_ascii_start());
        if !value.starts_with(b"\"") {
            return Err(Error::NotString(line_of(file, start)));
        }
        let bytes;
        (bytes, from) = string_at(start)?;
        found.add(field, start + 1..from - 1, bytes);
    }
    Ok(())
}

/// As libpq reads it: a backslash escapes the next character, and white space is part of a password.
fn pgpass(file: &[u8], found: &mut Found) -> Result<(), Error> {
    let mut from = start_of_text(file);
    while let Some(line) = next_line(file, from) {
        from = line.end;
        let (mut colons, mut password, mut places) =
            (Vec::new(), Vec::with_capacity(line.len()), line.clone());
        while let Some(at) = places.next() {
            let literal = if file[at] == b'\\' { places.next().unwrap_or(at) } else { at };
            if file[at] == b':' {
                colons.push(at);
            } else if colons.len() == 4 {
                password.push(file[literal]);
            }
        }
        match (file[line.clone()].trim_ascii(), colons.get(3)) {
            ([] | [b'#', ..], colon) => found.doubtful.extend(colon.map(|at| at + 1..line.end)),
            (_, None) => return Err(Error::NotPgpass(line_of(file, line.start))),
            (_, Some(colon)) => {
                found.add("", colon + 1..colons.get(4).copied().unwrap_or(line.end), password);
                found.doubtful.extend(colons.get(4).map(|at| at + 1..line.end));
            }
        }
    }
    if found.values.is_empty() { Err(Error::NoPassword) } else { Ok(()) }
}
