//! Expressions over a call's arguments, its result and memory.
//!
//! Every value is 64 bits. Arithmetic wraps, comparisons are signed, and `>>` shifts in zeros.
//! Precedence is Rust's, so `a & 1 == 0` tests a bit.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// Bounds the depth of the tree, which is parsed, evaluated and serialised by recursion.
const MAX_TERMS: usize = 48;

/// The call that an expression is about. `None` means that a value cannot be had.
pub trait Machine {
    fn argument(&mut self, n: usize) -> Option<u64>;
    fn result(&mut self) -> Option<u64>;
    /// On entry, where the return address is. Arguments after the sixth follow it.
    fn stack_pointer(&mut self) -> Option<u64> {
        None
    }
    /// What only a binding's expressions can have.
    fn named(&mut self, _: Name) -> Option<u64> {
        None
    }
    /// Reads `size` little-endian bytes, and extends them with zeros.
    fn load(&mut self, address: u64, size: usize) -> Option<u64>;
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Expr {
    Integer(u64),
    Argument(usize),
    Return,
    StackPointer,
    Named(Name),
    /// A condition, the value if it is not zero, and the value if it is.
    If(Box<[Expr; 3]>),
    Not(Box<Expr>),
    Negate(Box<Expr>),
    Cast(Width, Box<Expr>),
    Load(Width, Box<Expr>),
    /// The length of the C string at an address.
    Length(Box<Expr>),
    Binary(Operator, Box<Expr>, Box<Expr>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Name {
    /// `go0` to `go8`: on entry, the registers that carry a Go function's arguments.
    Go(usize),
    /// `return1`: the second word of a result.
    SecondResult,
    /// `reply`: the address of a copy of what a binding answers with.
    Reply,
    /// `length`: how many bytes that has.
    Length,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum Width {
    U8,
    U16,
    U32,
    I32,
    U64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Operator {
    Or,
    And,
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
    BitOr,
    BitAnd,
    ShiftLeft,
    ShiftRight,
    Add,
    Subtract,
    Multiply,
}

/// Spelling and precedence. A spelling comes before any that is its prefix.
const OPERATORS: &[(&str, u8, Operator)] = &[
    ("||", 1, Operator::Or),
    ("&&", 2, Operator::And),
    ("<<", 6, Operator::ShiftLeft),
    (">>", 6, Operator::ShiftRight),
    ("==", 3, Operator::Equal),
    ("!=", 3, Operator::NotEqual),
    ("<=", 3, Operator::LessOrEqual),
    (">=", 3, Operator::GreaterOrEqual),
    ("<", 3, Operator::Less),
    (">", 3, Operator::Greater),
    ("|", 4, Operator::BitOr),
    ("&", 5, Operator::BitAnd),
    ("+", 7, Operator::Add),
    ("-", 7, Operator::Subtract),
    ("*", 8, Operator::Multiply),
];

impl Expr {
    /// The value, or `None` if the machine lacks something that it depends on.
    pub fn eval(&self, machine: &mut impl Machine) -> Option<u64> {
        Some(match self {
            Self::Integer(value) => *value,
            Self::Argument(n) => machine.argument(*n)?,
            Self::Return => machine.result()?,
            Self::StackPointer => machine.stack_pointer()?,
            Self::Named(name) => machine.named(*name)?,
            Self::If(parts) => parts[if parts[0].eval(machine)? != 0 { 1 } else { 2 }].eval(machine)?,
            Self::Not(operand) => u64::from(operand.eval(machine)? == 0),
            Self::Negate(operand) => operand.eval(machine)?.wrapping_neg(),
            Self::Cast(width, operand) => width.extend(operand.eval(machine)?),
            Self::Load(width, address) => {
                let address = address.eval(machine)?;
                width.extend(machine.load(address, width.size())?)
            }
            Self::Length(address) => {
                let (start, mut length) = (address.eval(machine)?, 0);
                while machine.load(start.wrapping_add(length), 1)? != 0 {
                    length += 1;
                }
                length
            }
            Self::Binary(operator, left, right) => match (operator, left.eval(machine)?) {
                (Operator::And, 0) => 0,
                (Operator::Or, 1..) => 1,
                (_, left) => operator.apply(left, right.eval(machine)?),
            },
        })
    }

    pub fn uses_result(&self) -> bool {
        self.contains(&Self::Return)
    }

    pub fn contains(&self, term: &Self) -> bool {
        match self {
            _ if self == term => true,
            Self::Integer(_) | Self::Argument(_) | Self::Return | Self::StackPointer | Self::Named(_) => {
                false
            }
            Self::Not(inner)
            | Self::Negate(inner)
            | Self::Length(inner)
            | Self::Cast(_, inner)
            | Self::Load(_, inner) => inner.contains(term),
            Self::Binary(_, left, right) => left.contains(term) || right.contains(term),
            Self::If(parts) => parts.iter().any(|part| part.contains(term)),
        }
    }
}

impl Width {
    fn size(self) -> usize {
        match self {
            Self::U8 => 1,
            Self::U16 => 2,
            Self::U32 | Self::I32 => 4,
            Self::U64 => 8,
        }
    }

    pub fn extend(self, value: u64) -> u64 {
        match self {
            Self::I32 => value as i32 as u64,
            _ => value & u64::MAX >> (64 - 8 * self.size()),
        }
    }
}

impl Operator {
    fn apply(self, left: u64, right: u64) -> u64 {
        let order = left.cast_signed().cmp(&right.cast_signed());
        match self {
            Self::Or => u64::from(left != 0 || right != 0),
            Self::And => u64::from(left != 0 && right != 0),
            Self::Equal => order.is_eq().into(),
            Self::NotEqual => order.is_ne().into(),
            Self::Less => order.is_lt().into(),
            Self::LessOrEqual => order.is_le().into(),
            Self::Greater => order.is_gt().into(),
            Self::GreaterOrEqual => order.is_ge().into(),
            Self::BitOr => left | right,
            Self::BitAnd => left & right,
            Self::ShiftLeft => left.unbounded_shl(right.min(64) as u32),
            Self::ShiftRight => left.unbounded_shr(right.min(64) as u32),
            Self::Add => left.wrapping_add(right),
            Self::Subtract => left.wrapping_sub(right),
            Self::Multiply => left.wrapping_mul(right),
        }
    }
}

impl FromStr for Expr {
    /// What to change.
    type Err = String;

    fn from_str(source: &str) -> Result<Self, String> {
        let mut parser = Parser { rest: source.trim(), terms: 0 };
        let expr = parser.binary(0)?;
        if parser.rest.is_empty() { Ok(expr) } else { Err(parser.expected("an operator")) }
    }
}

struct Parser<'a> {
    /// Never starts with a space.
    rest: &'a str,
    terms: usize,
}

impl Parser<'_> {
    /// Parses operators that bind more tightly than `floor`.
    fn binary(&mut self, floor: u8) -> Result<Expr, String> {
        let mut left = self.term()?;
        while let Some(&(spelling, precedence, operator)) =
            OPERATORS.iter().find(|(spelling, ..)| self.rest.starts_with(spelling))
            && precedence > floor
        {
            self.eat(spelling);
            left = Expr::Binary(operator, left.into(), self.binary(precedence)?.into());
        }
        Ok(left)
    }

    fn term(&mut self) -> Result<Expr, String> {
        self.terms += 1;
        if self.terms > MAX_TERMS {
            return Err(format!("use at most {MAX_TERMS} terms"));
        }
        if self.eat("!") {
            return Ok(Expr::Not(self.term()?.into()));
        }
        if self.eat("-") {
            return Ok(Expr::Negate(self.term()?.into()));
        }
        if self.eat("(") {
            return self.closed_by(")");
        }
        let word = self.rest.split(|c: char| !c.is_ascii_alphanumeric()).next().unwrap_or_default();
        if word.is_empty() {
            return Err(self.expected("a value"));
        }
        self.eat(word);
        match word {
            "return" => Ok(Expr::Return),
            "sp" => Ok(Expr::StackPointer),
            "return1" => Ok(Expr::Named(Name::SecondResult)),
            "reply" => Ok(Expr::Named(Name::Reply)),
            "length" => Ok(Expr::Named(Name::Length)),
            "if" if self.eat("(") => {
                Ok(Expr::If([self.closed_by(",")?, self.closed_by(",")?, self.closed_by(")")?].into()))
            }
            "strlen" if self.eat("(") => Ok(Expr::Length(self.closed_by(")")?.into())),
            _ if let Ok(width) = word.parse() => self.cast_or_load(width),
            _ if let [b'a', b'r', b'g', n @ b'0'..=b'5'] = word.as_bytes() => {
                Ok(Expr::Argument(usize::from(n - b'0')))
            }
            _ if let [b'g', b'o', n @ b'0'..=b'8'] = word.as_bytes() => {
                Ok(Expr::Named(Name::Go(usize::from(n - b'0'))))
            }
            _ => (word.strip_prefix("0x").map_or_else(|| word.parse(), |hex| u64::from_str_radix(hex, 16)))
                .map(Expr::Integer)
                .map_err(|_| {
                    format!("replace {word:?} with a 64-bit integer, arg0 to arg5, return or a load")
                }),
        }
    }

    fn cast_or_load(&mut self, width: Width) -> Result<Expr, String> {
        if self.eat("(") {
            Ok(Expr::Cast(width, self.closed_by(")")?.into()))
        } else if self.eat("[") {
            Ok(Expr::Load(width, self.closed_by("]")?.into()))
        } else {
            Err(self.expected("( or ["))
        }
    }

    fn closed_by(&mut self, bracket: &str) -> Result<Expr, String> {
        let inner = self.binary(0)?;
        if self.eat(bracket) { Ok(inner) } else { Err(self.expected(bracket)) }
    }

    fn eat(&mut self, token: &str) -> bool {
        self.rest.strip_prefix(token).map(|rest| self.rest = rest.trim_start()).is_some()
    }

    fn expected(&self, what: &str) -> String {
        match self.rest {
            "" => format!("add {what} at the end"),
            rest => format!("put {what} before {rest:?}"),
        }
    }
}
