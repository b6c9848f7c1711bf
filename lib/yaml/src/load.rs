//! From text to a tree of nodes.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use saphyr_parser::{Event, Parser, ScalarStyle, StrInput};

use crate::{Entry, Error, Node, Place, Result, Value};

const MAX_DEPTH: usize = 32;
const MAX_BYTES: u64 = 16 << 20;
/// An alias counts as all that it stands for.
const MAX_VALUES: usize = 200_000;

pub fn read_text(path: &Path) -> Result<String> {
    let file = path.display().to_string();
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|source| source.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| Error(format!("{file}: {error}; give the path of a readable YAML file")))?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(Error(format!("{file}: larger than 16 MiB; check that this is the right file")));
    }
    String::from_utf8(bytes).map_err(|error| {
        let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
        let line = valid.split(|&byte| byte == b'\n').count();
        Place { file: file.into(), line }.error("this is not UTF-8 text", "save the file as UTF-8")
    })
}

/// Loads the one document in `text`. Messages call it `file`.
pub fn parse(file: &str, text: &str) -> Result<Node> {
    let file: Arc<str> = file.into();
    // The parser takes a NUL for the end of its input, and would drop the rest in silence.
    if let Some(index) = text.lines().position(|line| line.contains('\0')) {
        return Err(Place { file, line: index + 1 }.error("this line holds a NUL", "save the file as UTF-8"));
    }
    let parser = Parser::new_from_str(text.trim_start_matches('\u{feff}'));
    let mut loader = Loader { parser, file: file.clone(), anchors: HashMap::new(), values: 0 };
    let mut document = None;
    loop {
        match loader.next()? {
            (Event::StreamEnd, _) => break,
            (Event::StreamStart | Event::DocumentStart(_) | Event::DocumentEnd, _) => {}
            first => match loader.node(first, &"the file".into(), 0)? {
                Node { value: Value::Empty, .. } => {}
                node if document.is_none() => document = Some(node),
                node => {
                    return Err(node.error("a second YAML document starts here", "remove the `---` above"));
                }
            },
        }
    }
    document.ok_or_else(|| Place { file, line: 1 }.error("the file is empty", "start it with `version: 1`"))
}

struct Loader<'a> {
    parser: Parser<'a, StrInput<'a>>,
    file: Arc<str>,
    /// Each with the number of values in it.
    anchors: HashMap<usize, (Value, usize)>,
    values: usize,
}

impl<'a> Loader<'a> {
    fn next(&mut self) -> Result<(Event<'a>, Place)> {
        let place = |line| Place { file: self.file.clone(), line };
        match self.parser.next_event() {
            Some(Ok((event, span))) => Ok((event, place(span.start.line()))),
            Some(Err(error)) => Err(place(error.marker().line()).error(
                format!("bad YAML ({})", error.info()),
                "use only plain spaces, close every bracket, and quote a value that starts with * or [",
            )),
            None => Ok((Event::StreamEnd, place(1))),
        }
    }

    fn node(&mut self, (event, place): (Event, Place), field: &Rc<str>, depth: usize) -> Result<Node> {
        if depth > MAX_DEPTH {
            return Err(
                place.error("values are nested too deeply", format!("use at most {MAX_DEPTH} levels"))
            );
        }
        let before = self.values;
        self.values += 1;
        let (value, anchor) = match event {
            Event::Scalar(text, ScalarStyle::Plain, anchor, _) if matches!(&*text, "" | "~" | "null") => {
                (Value::Empty, anchor)
            }
            Event::Scalar(text, _, anchor, _) => (Value::Text(text.into()), anchor),
            Event::SequenceStart(anchor, _) => (self.list(field, depth + 1)?, anchor),
            Event::MappingStart(anchor, _) => (self.map(depth + 1)?, anchor),
            Event::Alias(anchor) => match self.anchors.get(&anchor) {
                Some((value, count)) => {
                    self.values = before + count;
                    (value.clone(), anchor)
                }
                None => return Err(place.error("this alias is inside its own anchor", "write the value out")),
            },
            _ => return Err(place.error("a value is missing", "check the brackets and indentation")),
        };
        if self.values > MAX_VALUES {
            let cause = format!("the file has more than {MAX_VALUES} values, counting what aliases repeat");
            return Err(place.error(cause, "check that this is the right file"));
        }
        if anchor != 0 {
            self.anchors.insert(anchor, (value.clone(), self.values - before));
        }
        Ok(Node { place, field: field.clone(), value })
    }

    fn list(&mut self, field: &Rc<str>, depth: usize) -> Result<Value> {
        let mut items = Vec::new();
        loop {
            match self.next()? {
                (Event::SequenceEnd, _) => return Ok(Value::List(items.into())),
                first => items.push(self.node(first, field, depth)?),
            }
        }
    }

    fn map(&mut self, depth: usize) -> Result<Value> {
        let mut entries: Vec<Entry> = Vec::new();
        let (mut merged, mut lines) = (Vec::new(), HashMap::new());
        loop {
            let key = match self.next()? {
                (Event::MappingEnd, _) => break,
                first => self.node(first, &"a field's name".into(), depth)?,
            };
            let name: Rc<str> = key.text()?.into();
            let first = self.next()?;
            let mut value = self.node(first, &name, depth)?;
            if matches!(value.value, Value::Empty) {
                // The parser puts a missing value wherever the next token is.
                value.place = key.place.clone();
            }
            if &*name == "<<" {
                for source in value.list() {
                    merged.extend_from_slice(source.entries()?);
                }
            } else if let Some(earlier) = lines.insert(name.clone(), key.place.line) {
                let cause = format!("{name:?} is already given on line {earlier}");
                return Err(key.error(cause, "keep one of the two"));
            } else {
                entries.push(Entry { name, place: key.place, value });
            }
        }
        for entry in merged {
            if lines.insert(entry.name.clone(), entry.place.line).is_none() {
                entries.push(entry);
            }
        }
        Ok(Value::Map(entries.into()))
    }
}
