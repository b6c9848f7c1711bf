//! Saying which function made the value that a process stopped for, and drafting the entry that would let it go on.

use std::fmt::{self, Formatter};

use serde::{Deserialize, Serialize};
use serde_json::json;

const DECLASSIFIES: &str = "Every domain would see this value, from every call. That suits a length, a position or a verdict.
# If it is a piece of the secret, or a peer can choose the other arguments so as to probe one, it gives the secret away.";
const BRANCHES: &str = "Every domain could see which way each branch goes during this call, in all that it calls too.
# Check what it returns and writes: whatever it copies by branching has no label, and may be the whole secret.";

#[derive(Serialize, Deserialize)]
pub struct Cause {
    pub secrets: Vec<String>,
    pub maker: Name,
    pub passage: Passage,
    /// If not, control flow depends on the value.
    pub steers_store: bool,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Name {
    pub symbol: String,
    pub object: String,
}

/// How a value left the function that made it.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Passage {
    /// It was used there, or in code with no symbol that was called from there.
    None,
    Result {
        size: u64,
    },
    Output {
        argument: usize,
        offset: u64,
        size: u64,
    },
    Argument {
        callee: Name,
        argument: usize,
    },
}

impl Name {
    fn entry(&self, fields: &[String]) -> String {
        let fields = String::from_iter(fields.iter().map(|field| format!("    {field}\n")));
        format!("  - object: {}\n    symbol: {}\n{fields}", json!(self.object), json!(self.symbol))
    }
}

impl Cause {
    /// A summary in YAML, if one can help.
    pub fn draft(&self) -> Option<String> {
        let (warning, entries) = match &self.passage {
            Passage::None if self.steers_store => return None,
            Passage::None => (BRANCHES, self.maker.entry(&["branches: true".into()])),
            Passage::Result { size } => {
                (DECLASSIFIES, self.maker.entry(&[format!("public: u{}(return)", size.saturating_mul(8))]))
            }
            Passage::Output { argument, offset, size } => (
                DECLASSIFIES,
                self.maker.entry(&[format!("public: {{ at: arg{argument} + {offset}, size: {size} }}")]),
            ),
            Passage::Argument { callee, argument } => {
                let fields =
                    [format!("within: {}", json!(self.maker.symbol)), format!("public_input: arg{argument}")];
                (DECLASSIFIES, self.maker.entry(&["scrub: true".into()]) + &callee.entry(&fields))
            }
        };
        Some(format!(
            "# UNREVIEWED: a guess from one run, for the owner of {} to check.
# {warning}
version: 1
why: UNREVIEWED. One run stopped for want of this.
functions:
{entries}",
            json!(self.secrets.join(" and "))
        ))
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let (Name { symbol, object }, secrets) = (&self.maker, self.secrets.join(" and "));
        let used = if self.steers_store { "steers the store" } else { "decides the branch" };
        write!(f, "\nWhy it stopped\n  {symbol} ({object}) made the value that {used} from {secrets}, and ")?;
        match &self.passage {
            Passage::None => writeln!(f, "used it itself, or in code that has no symbol."),
            Passage::Result { .. } => writeln!(f, "returned it."),
            Passage::Output { argument, offset, .. } => writeln!(f, "wrote it at arg{argument} + {offset}."),
            Passage::Argument { callee, argument } => {
                writeln!(f, "passed it to {} as arg{argument}.", callee.symbol)
            }
        }?;
        match self.draft() {
            Some(draft) => write!(f, "\nAn entry to consider\n{draft}"),
            None => writeln!(
                f,
                "  No function's boundary lies between. Give `public_input` at an instruction there, or the secret `addresses: public`."
            ),
        }
    }
}
