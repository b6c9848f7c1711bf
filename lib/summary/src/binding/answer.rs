//! How a bound function gives a result to its caller, and how it fails.

use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;
use yaml::{Error, Fields, Node};

use crate::values::{expression, object, region, text};
use crate::{Expr, Region};

const FIELDS: [&str; 10] =
    ["runs", "call", "arguments", "unless", "prefix", "output", "room", "length", "numbers", "returns"];

/// With no `first` and no `returns`, the function goes on to run.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Answer {
    /// What the thread runs before the rest is done.
    pub first: Option<First>,
    /// Bytes that go before the result, and count in its `length`. They are read on entry.
    pub prefix: Option<Region>,
    /// Where the result goes.
    pub output: Option<Expr>,
    /// The most bytes that fit there.
    pub room: Option<Expr>,
    /// Where its length goes.
    pub length: Option<Region>,
    /// The result is so many big-endian numbers of one size, which replace these.
    pub numbers: Vec<Number>,
    /// The words that the function returns.
    pub returns: Option<Vec<Expr>>,
}

/// A tail call, such as to an allocator. `return` is then what that has returned.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct First {
    /// The first of these that the object defines. If there are none, the function itself runs.
    pub call: Vec<String>,
    pub arguments: Vec<Expr>,
    pub unless: Option<Expr>,
}

/// A big number, as an array of 64-bit words with the least significant first.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Number {
    pub words: Expr,
    /// Where the number of words in use is kept.
    pub count: Region,
    /// How many words fit.
    pub room: Expr,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fails {
    /// The function has no way to, so the process is stopped.
    #[default]
    Never,
    /// By this answer, whose `reply` is the text.
    With { text: String, answer: Box<Answer> },
    /// It has no way to, but a caller in an object of this name has: that caller's result is replaced.
    Caller { object: String, returns: Expr },
}

impl Answer {
    pub(super) fn parse(node: &Node) -> Result<Self, Error> {
        Self::of(&node.fields("`answer`", &FIELDS)?)
    }

    pub fn returning(word: Expr) -> Self {
        Self { returns: Some(vec![word]), ..Self::default() }
    }

    fn of(fields: &Fields) -> Result<Self, Error> {
        let first = First {
            call: fields.each("call", text)?,
            arguments: fields.each("arguments", expression)?,
            unless: fields.optional("unless", expression)?,
        };
        Ok(Self {
            first: (fields.flag("runs")? || !first.call.is_empty()).then_some(first),
            prefix: fields.optional("prefix", region)?,
            output: fields.optional("output", expression)?,
            room: fields.optional("room", expression)?,
            length: fields.optional("length", region)?,
            numbers: fields.each("numbers", number)?,
            returns: fields.optional("returns", |node| node.list().iter().map(expression).collect())?,
        })
    }

    /// Whether there is anything to do after `first`.
    pub fn has_epilogue(&self) -> bool {
        self.output.is_some() || !self.numbers.is_empty() || self.returns.is_some()
    }

    /// Whether the function's own result never reaches its caller.
    pub(super) fn is_final(&self) -> bool {
        self.returns.is_some()
            || self.first.as_ref().is_some_and(|it| !it.call.is_empty() || self.has_epilogue())
    }
}

fn number(node: &Node) -> Result<Number, Error> {
    let fields = node.fields("a number", &["words", "count", "room"])?;
    Ok(Number {
        words: expression(fields.require("words", "the address of its words")?)?,
        count: region(fields.require("count", "where their count is kept")?)?,
        room: expression(fields.require("room", "how many words fit")?)?,
    })
}

impl Fails {
    pub(crate) fn parse(node: &Node) -> Result<Self, Error> {
        if node.is_text() {
            return Ok(Self::With {
                text: String::new(),
                answer: Answer::returning(expression(node)?).into(),
            });
        }
        let fields = node.fields("`fails`", &["caller", "text", "call", "arguments", "returns"])?;
        if let Some(object) = fields.optional("caller", object)? {
            let returns = expression(fields.require("returns", "the value by which the caller fails")?)?;
            return Ok(Self::Caller { object, returns });
        }
        match Answer::of(&fields)? {
            answer if answer.is_final() => Ok(Self::With {
                text: fields.optional("text", text)?.unwrap_or_default(),
                answer: answer.into(),
            }),
            _ => Err(node.error("the function would run with the stand-in", "give `returns` or `call`")),
        }
    }

    pub fn is_by_caller_in(&self, file_name: &str) -> bool {
        matches!(self, Self::Caller { object, .. } if WildMatch::new(object).matches(file_name))
    }
}
