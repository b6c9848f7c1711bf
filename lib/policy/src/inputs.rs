//! Secrets that a program is started with: environment variables and standard input.

use serde::{Deserialize, Serialize};
use yaml::{Fields, Node, Result};

use crate::glob::path_pattern;
use crate::{Policy, Resource, Rule, View};

/// Where a secret comes from, besides the resources whose rules name it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Inputs {
    /// Names of environment variables.
    pub variables: Vec<String>,
    pub stdin: bool,
}

impl Inputs {
    pub fn is_empty(&self) -> bool {
        self.variables.is_empty() && !self.stdin
    }

    pub(crate) fn describe(&self) -> impl Iterator<Item = String> {
        let variables = self.variables.iter().map(|name| format!("  the value of ${name} is this secret"));
        variables.chain(self.stdin.then(|| "  every byte of standard input is this secret".into()))
    }

    /// Reads `env` and `stdin` of a secret that is not yet among the policy's.
    pub(crate) fn parse(name: &str, fields: &Fields, policy: &Policy, home_reads: bool) -> Result<Self> {
        let home = &policy.home;
        let claim = |node: &Node, what: &str, has: &dyn Fn(&Inputs) -> bool| {
            if !home_reads {
                return Err(node.error(
                    format!("{what} is given to the program in {home}, which may not read {name}"),
                    format!("add {home} to the secret's `readers`, or keep it in a file of its owner's"),
                ));
            }
            match policy.secrets.iter().find(|(_, other)| has(&other.inputs)) {
                Some((other, _)) => {
                    Err(node.error(format!("{what} is already secret {other}"), "give it to one secret"))
                }
                None => Ok(()),
            }
        };
        let variables = fields.each("env", |node| {
            let variable = variable(node)?;
            claim(node, &format!("${variable}"), &|other| other.variables.contains(&variable))?;
            Ok(variable)
        })?;
        let stdin = fields.flag("stdin")?;
        if let Some(node) = fields.get("stdin").filter(|_| stdin) {
            claim(node, "standard input", &|other| other.stdin)?;
        }
        Ok(Self { variables, stdin })
    }
}

fn variable(node: &Node) -> Result<String> {
    let name = node.text()?;
    if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c)) {
        // The text is not quoted, in case it is `NAME=value`.
        let remedy =
            "write the name alone, in ASCII letters, digits and `-_.`, with no `$`, value or wildcard";
        return Err(node.error("bad name of an environment variable", remedy));
    }
    Ok(name.to_owned())
}

impl View {
    /// For a `NAME=value` whose value is a secret: that secret, and where the value starts.
    pub fn secret_variable(&self, entry: &[u8]) -> Option<(&str, usize)> {
        let length = entry.iter().position(|&byte| byte == b'=')?;
        let is_named = |variable: &String| variable.as_bytes() == &entry[..length];
        let (name, _) =
            self.secrets.iter().find(|(_, secret)| secret.inputs.variables.iter().any(is_named))?;
        Some((name, length + 1))
    }

    pub fn secret_variables(&self) -> impl Iterator<Item = &String> {
        self.secrets.values().flat_map(|secret| &secret.inputs.variables)
    }

    /// What home's Spry serves standard input under, if that is a secret. No name is matched against it.
    pub fn rule_for_stdin(&self) -> Option<Rule> {
        let (name, _) = self.secrets.iter().find(|(_, secret)| secret.inputs.stdin)?;
        let resource = Resource::Path(path_pattern("/dev/stdin").expect("it is absolute"));
        Some(Rule { secret: Some(name.clone()), ..Rule::new(resource, self.home.clone()) })
    }

    /// Whether no call can concern a Spry or a secret.
    pub fn is_blank(&self) -> bool {
        self.rules.is_empty() && self.secrets.is_empty()
    }
}
