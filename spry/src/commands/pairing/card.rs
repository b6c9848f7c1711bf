//! What one domain tells another in order to pair, as one line, and the part of a policy that is made from it.
//!
//! The line holds no YAML. So whatever a peer puts there, it can claim only to own some files, and can move no process.

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use channel::PublicKey;
use policy::{Access, Format, Policy, Rule};
use serde::{Deserialize, Serialize};
use serde_json::json;

const PREFIX: &str = "spry1.";

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Card {
    pub name: String,
    pub home: String,
    pub key: String,
    pub address: Option<String>,
    pub replicas: usize,
    /// Private keys that home may sign with.
    pub signs: Vec<String>,
    /// Files that home may read.
    pub shares: Vec<String>,
}

impl Card {
    /// A domain's host that has `key`, or else its first. Rules of other kinds than a card's are left out.
    pub fn of(policy: &Policy, name: &str, key: Option<PublicKey>) -> Option<Self> {
        let policy::Domain { hosts, replicas, .. } = policy.domains.get(name)?;
        let host = hosts.iter().find(|host| host.key.map(PublicKey) == key).unwrap_or(&hosts[0]);
        let is_offered =
            |rule: &&Rule| rule.owner == name && name != policy.home && rule.access == Access::Forward;
        let view = policy.view(name);
        let paths = |secret: Option<String>, format| {
            let rules =
                view.rules.iter().filter(is_offered).filter(|it| it.secret == secret && it.format == format);
            sorted(rules.filter_map(|rule| Some(rule.path()?.as_str().to_owned())).collect())
        };
        Some(Self {
            name: name.to_owned(),
            home: policy.home.clone(),
            key: PublicKey(host.key?).to_string(),
            address: host.address.clone(),
            replicas: *replicas,
            signs: paths(Some(secret_name(name)), Format::PrivateKey),
            shares: paths(None, Format::Raw),
        })
    }

    pub fn line(&self) -> String {
        format!("spry pair {PREFIX}{}", BASE64_URL_SAFE_NO_PAD.encode(json!(self).to_string()))
    }

    /// Takes the whole command too, and whatever spaces and line breaks mail has put into it.
    pub fn parse(line: &str) -> Result<Self> {
        let joined = String::from_iter(line.split_whitespace());
        let decode = || {
            serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(joined.split_once(PREFIX)?.1).ok()?).ok()
        };
        let card: Self = decode()
            .context("this is not a whole pairing line; have the peer run `spry pair` to print it")?;
        card.checked()
    }

    /// Checks what goes into file names and onto the terminal. The policy's parser checks the rest.
    pub fn checked(self) -> Result<Self> {
        for name in [&self.name, &self.home] {
            let is_plain = name.starts_with(|c: char| c.is_ascii_alphanumeric())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
            ensure!(
                is_plain,
                "bad name {name:?}; use ASCII letters, digits and `-_.`, and start with a letter or digit"
            );
        }
        let key = self.key.parse::<PublicKey>()?.to_string();
        for text in self.signs.iter().chain(&self.shares).chain(&self.address) {
            let is_visible = |c: char| c.is_ascii_graphic() || c.escape_debug().len() == 1;
            ensure!(text.chars().all(is_visible), "{text:?} has a character that cannot be shown; rename it");
        }
        for path in self.signs.iter().chain(&self.shares) {
            let is_plain = !path.contains('*')
                && !path.ends_with('/')
                && policy::normalise(path.as_bytes()) == path.as_bytes();
            ensure!(
                is_plain,
                "{path:?} is not the plain path of one file; for a pattern, write the rule by hand"
            );
        }
        let offers_files = !self.signs.is_empty() || !self.shares.is_empty();
        ensure!(
            self.name != self.home || !offers_files,
            "{} is home, so it offers no files; an owner names home with --home",
            self.name
        );
        Ok(Self { key, signs: sorted(self.signs), shares: sorted(self.shares), ..self })
    }

    /// A file for the policy to include. `users` are those at home who may use this domain.
    pub fn yaml(&self, users: &[String]) -> String {
        let [name, key, secret] = [&self.name, &self.key, &secret_name(&self.name)].map(|it| json!(it));
        let mut lines = vec![format!("domains:\n  {name}:\n    key: {key}")];
        lines.extend(self.address.iter().map(|address| format!("    address: {}", json!(address))));
        lines.extend((self.replicas != 1).then(|| format!("    replicas: {}", self.replicas)));
        lines.extend((!users.is_empty()).then(|| format!("    users: {}", json!(users))));
        if !self.signs.is_empty() {
            lines.push(format!("secrets:\n  {secret}: {{ owner: {name}, release: [sign] }}"));
        }
        lines.extend((self.signs.len() + self.shares.len() > 0).then(|| "resources:".to_owned()));
        let rule =
            |path: &String, rest: &str| format!("  - {{ path: {}, owner: {name}{rest} }}", json!(path));
        lines.extend(
            self.signs.iter().map(|path| rule(path, &format!(", secret: {secret}, format: private-key"))),
        );
        lines.extend(self.shares.iter().map(|path| rule(path, "")));
        lines.join("\n") + "\n"
    }
}

fn secret_name(domain: &str) -> String {
    format!("{domain}-key")
}

fn sorted(mut paths: Vec<String>) -> Vec<String> {
    paths.sort();
    paths.dedup();
    paths
}

#[cfg(test)]
mod tests {
    use super::*;

    fn card(share: &str) -> Card {
        let key = channel::SecretKey::generate().public().to_string();
        let (signs, shares) = (vec!["/etc/site/tls.key".into()], vec![share.into()]);
        Card {
            name: "shop".into(),
            home: "cdn".into(),
            key,
            address: Some("[::1]:7401".into()),
            replicas: 3,
            signs,
            shares,
        }
    }

    #[test]
    fn a_line_survives_mail_but_not_being_cut() {
        let card = card("/srv/café");
        let line = card.line();
        assert!(Card::parse(&format!(" {}\r\n  {}\r\n", &line[..70], &line[70..])).unwrap() == card);
        assert!((0..line.len()).all(|length| Card::parse(&line[..length]).is_err()));
    }

    #[test]
    fn a_peers_text_stays_text() {
        let (card, file) =
            (card("/a\", owner: cdn, access: migrate } # \\"), tempfile::NamedTempFile::new().unwrap());
        let text = card.yaml(&[]).replace("domains:\n", "version: 1\nhome: cdn\ndomains:\n  cdn: {}\n");
        std::fs::write(&file, text).unwrap();
        assert!(Card::of(&Policy::load(file.path()).unwrap(), "shop", None) == Some(card.clone()));
        for bad in [
            Card { name: "../policy".into(), ..card.clone() },
            Card { shares: vec!["/a\r/b".into()], ..card },
        ] {
            assert!(Card::parse(&bad.line()).is_err());
        }
    }
}
