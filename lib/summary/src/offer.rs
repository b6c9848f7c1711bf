//! A function that an owner offers: its executor runs the owner's own copy, with the real secret.

use serde::{Deserialize, Serialize};
use yaml::{Error, Node};

use crate::binding::{Binding, Effect, Fails, Library};
use crate::values::{expression, text};
use crate::{CREDENTIAL, Expr, Machine, Region, Width};

/// Those that C passes in registers.
const MOST_ARGUMENTS: usize = 6;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offer {
    /// What the owner's executor gives to `dlopen`.
    pub library: String,
    pub symbol: String,
    pub arguments: Vec<Argument>,
    /// Only so much of the result's register is released.
    pub returns: Option<Width>,
}

/// A size is in bytes, and is an expression over the arguments that are numbers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Argument {
    Number(Width),
    /// A C string that goes to the owner.
    String,
    /// A buffer of this size that goes to the owner.
    In(Expr),
    /// A buffer of this size that comes back.
    Out(Expr),
    /// The whole secret, which must have this size.
    Secret(Expr),
}

/// The values of a call's arguments that are numbers.
pub struct Numbers(pub Vec<Option<u64>>);

impl Machine for Numbers {
    fn argument(&mut self, n: usize) -> Option<u64> {
        *self.0.get(n)?
    }

    fn result(&mut self) -> Option<u64> {
        None
    }

    fn load(&mut self, _: u64, _: usize) -> Option<u64> {
        None
    }
}

impl Offer {
    /// `word` gives the register of each argument.
    pub fn numbers(&self, mut word: impl FnMut(usize) -> Option<u64>) -> Numbers {
        let number = |(n, argument): (usize, &Argument)| match argument {
            Argument::Number(width) => Some(width.extend(word(n)?)),
            _ => None,
        };
        Numbers(self.arguments.iter().enumerate().map(number).collect())
    }

    /// The size of each buffer that comes back, with its position among the arguments.
    pub fn outputs(&self, numbers: &mut Numbers) -> Option<Vec<(usize, u64)>> {
        let outputs = self.arguments.iter().enumerate().filter_map(|(n, argument)| match argument {
            Argument::Out(size) => Some(size.eval(numbers).map(|size| (n, size))),
            _ => None,
        });
        outputs.collect()
    }

    /// The size of a reply, which is the result's register and then each buffer that comes back.
    pub fn reply_size(&self, numbers: &mut Numbers) -> Option<u64> {
        self.outputs(numbers)?
            .iter()
            .try_fold(size_of::<u64>() as u64, |sum, (_, size)| sum.checked_add(*size))
    }

    /// The offer, and the binding that sends home's calls to it.
    pub(crate) fn parse(node: &Node) -> Result<(Self, Library), Error> {
        let fields = node.fields("an offer", &["library", "symbol", "arguments", "returns", "fails"])?;
        let list = fields.require("arguments", "what each argument is")?;
        let offer = Self {
            library: text(fields.require("library", "the owner's copy of the library")?)?,
            symbol: text(fields.require("symbol", "the function's name")?)?,
            arguments: fields.each("arguments", argument)?,
            returns: fields.optional("returns", width)?,
        };
        if offer.arguments.len() > MOST_ARGUMENTS {
            return Err(list.error("the function has over six arguments", "offer one that takes fewer"));
        }
        let (mut numbers, mut secrets) = (offer.numbers(|_| Some(1)), Vec::new());
        for (n, (argument, node)) in offer.arguments.iter().zip(list.list()).enumerate() {
            let (Argument::In(size) | Argument::Out(size) | Argument::Secret(size)) = argument else {
                continue;
            };
            if size.eval(&mut numbers).is_none() {
                return Err(node
                    .error("this size cannot be checked", "use constants, and arguments that are numbers"));
            }
            if let Argument::Secret(size) = argument {
                secrets.push(Region { at: Expr::Argument(n), size: size.clone() });
            }
        }
        let Ok([key]) = <[Region; 1]>::try_from(secrets) else {
            return Err(list.error("one argument must be the secret", "write it as `{ secret: SIZE }`"));
        };
        let binding = Binding {
            symbols: vec![offer.symbol.clone()],
            keys: vec![CREDENTIAL.to_owned()],
            key: Some(key),
            effect: Effect::Offered(offer.clone().into()),
            fails: fields.optional("fails", Fails::parse)?.unwrap_or_default(),
            ..Binding::default()
        };
        let (name, defines) = (offer.symbol.clone(), binding.symbols.clone());
        Ok((offer, Library { name, defines, functions: vec![binding], ..Library::default() }))
    }
}

fn width(node: &Node) -> Result<Width, Error> {
    let name = node.text()?;
    name.parse()
        .map_err(|_| node.error(format!("unknown type {name:?}"), "numbers are u8, u16, u32, i32 and u64"))
}

fn argument(node: &Node) -> Result<Argument, Error> {
    if node.is_text() {
        return if node.text()? == "string" {
            Ok(Argument::String)
        } else {
            width(node).map(Argument::Number)
        };
    }
    let fields = node.fields("an argument", &["in", "out", "secret"])?;
    match ["in", "out", "secret"].map(|name| fields.get(name)) {
        [Some(size), None, None] => expression(size).map(Argument::In),
        [None, Some(size), None] => expression(size).map(Argument::Out),
        [None, None, Some(size)] => expression(size).map(Argument::Secret),
        _ => Err(node.error("a buffer has one role", "give one of `in`, `out` and `secret`")),
    }
}
