//! `spry init`, `spry pair` and `spry rekey`, which keep a policy with one included file for each domain.

mod card;
mod files;

use std::fs;
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use channel::SecretKey;
use policy::Policy;
use spry_common::Origin;
use wire::places::Places;

use self::card::Card;
use self::files::{Changes, save_key};
use crate::daemon::admin::Target;
use crate::identity::{own_key, own_name};

const DOMAINS: &str = "domains";

#[derive(clap::Args)]
pub struct Init {
    /// This domain's name
    name: String,
    /// The domain where programs run [default: this one]
    #[arg(long, value_name = "NAME")]
    home: Option<String>,
    /// Where peers reach this host. Home or the owner must have one
    #[arg(long, value_name = "HOST:PORT")]
    address: Option<String>,
    /// How many Sprys may use this key at once, as pods do
    #[arg(long, value_name = "COUNT", default_value_t = 1)]
    replicas: usize,
    /// A private key that home may sign with, and never see
    #[arg(long, value_name = "FILE", requires = "home")]
    sign: Vec<PathBuf>,
    /// A file that home may read, such as a certificate
    #[arg(long, value_name = "FILE", requires = "home")]
    share: Vec<PathBuf>,
    /// Where to put the key and the policy [default: /etc/spry, or ~/.config/spry for an ordinary user]
    #[arg(long, value_name = "DIR")]
    config: Option<PathBuf>,
}

impl Init {
    pub fn run(self) -> Result<()> {
        let defaults = Places::personal().unwrap_or_else(Places::system);
        let places = Places { config: self.config.unwrap_or(defaults.config), ..defaults };
        let origin = Origin { policy: places.policy(), key: places.key() };
        let policy = origin.policy.display();
        ensure!(
            !origin.policy.exists(),
            "{policy} exists; `spry pair` prints its line, or remove it to start afresh"
        );
        let is_new = !origin.key.exists();
        let key = if is_new { SecretKey::generate() } else { own_key(&origin)? };
        let home = self.home.unwrap_or_else(|| self.name.clone());
        let (signs, shares) = (as_in_rules(&self.sign)?, as_in_rules(&self.share)?);
        for link in self.share.iter().filter(|file| file.is_symlink()) {
            eprintln!("warning: {} is a link, which peers cannot follow; put a copy there", link.display());
        }
        let card = Card {
            name: self.name,
            home,
            key: key.public().to_string(),
            address: self.address,
            replicas: self.replicas,
            signs,
            shares,
        };
        let card = card.checked()?;

        let mut changes = Changes::default();
        changes.write(&part(&origin, &card.name), &card.yaml(&[]))?;
        if card.home != card.name {
            changes.write(&part(&origin, &card.home), &placeholder(&card.home))?;
        }
        changes.write(
            &origin.policy,
            &format!("version: 1\nhome: {:?}\ndomains: {{}}\ninclude: {DOMAINS}/*.yaml\n", card.home),
        )?;
        Policy::load(&origin.policy)?;
        if is_new {
            save_key(&origin.key, &key)?;
        }
        changes.keep();
        eprintln!("Wrote {policy}, with this host's key beside it.");
        print_line(&card)
    }
}

#[derive(clap::Args)]
pub struct Pair {
    /// What the peer's `spry init` printed. Without it, this host's own line is printed
    line: Vec<String>,
    /// At home, a user besides root whose programs may use the peer
    #[arg(long = "user", value_name = "USER", requires = "line")]
    users: Vec<String>,
    /// Do not ask
    #[arg(long, short)]
    yes: bool,
    #[command(flatten)]
    origin: Origin,
    #[command(flatten)]
    spry: Target,
}

impl Pair {
    pub fn run(self) -> Result<()> {
        let (policy, own) = own_card(&self.origin)?;
        if self.line.is_empty() {
            return print_line(&own);
        }
        let peer = Card::parse(&self.line.concat())?;
        let (name, home) = (&peer.name, &policy.home);
        ensure!(*name != own.name, "this line is {name}'s own; run it on the other host");
        ensure!(
            peer.home == *home,
            "{name}'s home is {}, and this policy's is {home}; make them agree",
            peer.home
        );
        ensure!(
            name == home || own.name == *home,
            "neither {name} nor {} is home; pair each with {home}",
            own.name
        );
        ensure!(name != home || self.users.is_empty(), "--user is for home, which is {home}; leave it out");

        let (file, known) = (part(&self.origin, name), Card::of(&policy, name, None));
        let had = policy.domains.get(name).map_or(&[][..], |domain| &domain.users);
        let users =
            [had, &Vec::from_iter(self.users.iter().filter(|it| !had.contains(it)).cloned())].concat();
        let text = match &known {
            Some(known) => revised(&file, known, had, &peer, &users)?,
            None if !file.exists() || fs::read_to_string(&file)? == placeholder(name) => peer.yaml(&users),
            None => {
                bail!("{} was written by hand; move it, or have the peer take another name", file.display())
            }
        };
        let view = policy.view(home);
        for path in peer.signs.iter().chain(&peer.shares) {
            let is_free = view.rule_for_path(path.as_bytes()).is_none_or(|rule| rule.owner == *name);
            ensure!(is_free, "{path} already has a rule here; have {name} use another path");
        }
        let mut out = io::stdout();
        if known.is_some_and(|known| known.key != peer.key) {
            writeln!(out, "This replaces the key that {name} has had until now.")?;
        }
        out.write_all(grants(&own, &peer, &users).as_bytes())?;
        ensure!(self.yes || confirm()?, "nothing was changed; to pair, answer yes or give --yes");

        let mut changes = Changes::default();
        changes.write(&file, &text)?;
        let paired = Policy::load(&self.origin.policy)?;
        let is_included = Card::of(&paired, name, None).is_some_and(|it| it.key == peer.key);
        ensure!(is_included, "{} lacks `include: {DOMAINS}/*.yaml`; add that", self.origin.policy.display());
        paired.require_keys()?;
        changes.keep();
        writeln!(out, "Wrote {}.", file.display())?;
        if self.spry.status().is_ok_and(|status| status.domain == own.name) {
            self.spry.reload()?;
            writeln!(out, "Spry has reloaded.")?;
        }
        Ok(())
    }
}

pub fn rekey(origin: &Origin) -> Result<()> {
    let (old, key) = (own_card(origin)?.1, SecretKey::generate());
    let new = Card { key: key.public().to_string(), ..old.clone() };
    let (file, mut changes) = (part(origin, &old.name), Changes::default());
    changes.write(&file, &revised(&file, &old, &[], &new, &[])?)?;
    save_key(&origin.key, &key)?;
    changes.keep();
    eprintln!("This host has a new key, which Spry takes when it next reloads or starts.");
    print_line(&new)
}

fn own_card(origin: &Origin) -> Result<(Policy, Card)> {
    ensure!(origin.policy.exists(), "there is no {}; run `spry init` first", origin.policy.display());
    let policy = Policy::load(&origin.policy)?;
    let card = Card::of(&policy, &own_name(origin, &policy)?, Some(own_key(origin)?.public()));
    Ok((policy, card.expect("the domain has that key")))
}

fn placeholder(name: &str) -> String {
    format!("# `spry pair` fills this in.\ndomains:\n  {name:?}: {{}}\n")
}

fn print_line(card: &Card) -> Result<()> {
    let peer = if card.name == card.home { "each owner" } else { &card.home };
    eprintln!("Have {peer} run this line. It is not secret, but send it by a way that nobody can alter.");
    Ok(writeln!(io::stdout(), "{}", card.line())?)
}

/// The new text for a domain's file. It loses nothing that was written there by hand.
fn revised(file: &Path, old: &Card, old_users: &[String], new: &Card, users: &[String]) -> Result<String> {
    let text = fs::read_to_string(file).unwrap_or_default();
    if text == old.yaml(old_users) {
        Ok(new.yaml(users))
    } else if text.contains(&old.key)
        && old_users == users
        && *old == (Card { key: old.key.clone(), ..new.clone() })
    {
        Ok(text.replace(&old.key, &new.key))
    } else {
        eprint!("{}", new.yaml(users));
        bail!("{}'s entry in the policy was written by hand; make it say all of the above", new.name)
    }
}

fn grants(own: &Card, peer: &Card, users: &[String]) -> String {
    let (name, place) = (&peer.name, peer.address.as_ref().map_or(String::new(), |it| format!(" at {it}")));
    let mut lines = vec![format!("Pairing with {name}{place}, whose key is {}, means:", peer.key)];
    let hides = |path: &String| if Path::new(path).exists() { ", in place of this host's file" } else { "" };
    let signed = |path| format!("{name} can have anything signed with {path}, but never sees that key");
    lines.extend(own.signs.iter().map(signed));
    lines.extend(own.shares.iter().map(|path| format!("{name} can read {path}")));
    for (verb, paths) in [("sign with", &peer.signs), ("read", &peer.shares)] {
        let line = |path| format!("programs under Spin {verb} {name}'s {path}{}", hides(path));
        lines.extend(paths.iter().map(line));
    }
    if peer.replicas > 1 {
        lines.push(format!("up to {} hosts may use {name}'s key at once", peer.replicas));
    }
    lines.extend(users.iter().map(|user| format!("user {user} may use {name}")));
    lines.push(match own.name == own.home {
        true => format!("{name} sees what it is asked to sign, and which of its files are read"),
        false => format!("{name} gets whatever else this host's policy gives it, which `spin check` lists"),
    });
    lines.join("\n  ") + "\n"
}

fn confirm() -> Result<bool> {
    let mut answer = String::new();
    if io::stdin().is_terminal() {
        eprint!("Pair? [y/N] ");
        io::stdin().read_line(&mut answer)?;
    }
    Ok(matches!(&*answer.trim().to_lowercase(), "y" | "yes"))
}

fn part(origin: &Origin, domain: &str) -> PathBuf {
    origin.policy.with_file_name(DOMAINS).join(format!("{domain}.yaml"))
}

fn as_in_rules(files: &[PathBuf]) -> Result<Vec<String>> {
    let name = |file: &PathBuf| {
        if !file.is_file() {
            eprintln!("warning: {} is not a file here; it must be one where Spry runs", file.display());
        }
        let path = policy::normalise(std::path::absolute(file)?.as_os_str().as_encoded_bytes());
        String::from_utf8(path).ok().with_context(|| format!("{} is not UTF-8; rename it", file.display()))
    };
    files.iter().map(name).collect()
}
