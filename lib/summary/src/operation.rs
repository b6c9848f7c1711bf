//! What an owner can release by calls, whatever library home uses.

use serde::{Deserialize, Serialize};
use yaml::{Error, Node};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Operation {
    Sign,
    Decrypt,
    Hmac,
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
        match self {
            Self::Sign => "sign",
            Self::Decrypt => "decrypt",
            Self::Hmac => "hmac",
            Self::Sigv4 => "aws/sigv4",
            Self::Scram => "scram",
        }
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
        match node.text()? {
            "nothing" => Ok(Self::Nothing),
            name => (Operation::named(name).map(Self::Operation)).ok_or_else(|| {
                let known =
                    yaml::enumerate(Operation::ALL.map(Operation::name).into_iter().chain(["nothing"]));
                node.error(format!("unknown operation {name:?}"), format!("there are {known}"))
            }),
        }
    }
}
