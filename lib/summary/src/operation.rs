//! What an owner can release by calls, whatever library home uses.

use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;
use yaml::{Error, Node};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Operation {
    Sign,
    Decrypt,
    Hmac,
    #[strum(serialize = "aws/sigv4")]
    Sigv4,
    Scram,
}

/// What takes the place of a summary's `functions` when its secret is used by calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ByCall {
    Operation(Operation),
    /// The owner's executor does that work unasked.
    Nothing,
}

impl Operation {
    pub const ALL: [Self; 5] = [Self::Sign, Self::Decrypt, Self::Hmac, Self::Sigv4, Self::Scram];

    pub fn name(self) -> &'static str {
        self.into()
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|operation| operation.name() == name)
    }

    /// Whether it takes a credential, where the others take a private key.
    pub fn is_for_credentials(self) -> bool {
        !matches!(self, Self::Sign | Self::Decrypt)
    }
}

impl ByCall {
    pub(crate) fn parse(node: &Node) -> Result<Self, Error> {
        let operations = Operation::ALL.map(|it| (it.name(), Self::Operation(it)));
        node.choice("operation", &[&operations[..], &[("nothing", Self::Nothing)]].concat())
    }
}
