//! What labels mean in this domain.
//!
//! Each secret that is readable here has a bit, and two more may mark text and credentials. A foreign byte's origin is a class (its secrets, and
//! the domain that holds it) and the place that the byte had when that domain took its snapshot.

use std::collections::BTreeSet;

use policy::{Format, MAX_READABLE_SECRETS, TRIPWIRE, View};
use taint::{Engine, Label, Origin, Run};
use wire::delta::Snapshot;
use wire::local::PublicKey;

use crate::codec::{Wire, fields};
use crate::memory::Span;

const PLACE_BITS: u32 = 48;
/// The label bits with which `--study` marks the parts of a secret. They never stand alone.
pub const PARTS: u8 = 0b0111_1000;

/// Stands in `readable` for the bit that marks text, which never stands alone either. No secret can have this name.
const TEXT: &str = "(text)";
/// Likewise, for the bit that tells a credential's tripwire from a private key's.
const CREDENTIAL: &str = "(credential)";
const _: () = assert!(
    matches!(policy::LINE_ENDS, taint::LINE_ENDS),
    "text has none of what the engine takes for a line end"
);

#[derive(Default)]
pub struct Secrets {
    /// By bit.
    pub readable: Vec<String>,
    /// Those that control flow may depend on only where a summary allows it.
    pub forbidden_branches: Label,
    /// Those that have been here.
    pub met: Label,
    /// What the origins of foreign bytes refer to.
    pub classes: Vec<Class>,
    /// The labelled bytes that stay here while the process is away, as the message that a vault keeps.
    pub held: Option<Snapshot>,
    /// What is public about each private key that has been opened.
    pub keys: Vec<PublicKey>,
}

/// Whose some holes are, and what they stand for.
#[derive(Clone, Default)]
pub struct Class {
    pub secrets: Vec<String>,
    /// The domain whose snapshot has the values, unless it has lost them.
    pub holder: String,
    pub lost: bool,
    pub content: Content,
    /// Values that are on their way to the holder, and who sealed them. They are passed on unread.
    parcel: Vec<u8>,
    sealer: String,
}

#[derive(Clone, Default)]
pub enum Content {
    /// Bytes of the secrets, with the marks that their label had.
    Labelled { text: bool, parts: u8 },
    /// Arguments and variables that home withholds.
    #[default]
    Withheld,
    /// Pointers into the resident heap at this address, and what system calls in other domains have written to it.
    Pointers { heap: u64, writes: Vec<Span> },
}

fields! {
    Class { secrets, holder, lost, parcel, sealer; }
    to_wire(it) {
        text: matches!(it.content, Content::Labelled { text: true, .. }),
        parts: if let Content::Labelled { parts, .. } = it.content { parts.into() } else { 0 },
        heap: if let Content::Pointers { heap, .. } = it.content { heap } else { 0 },
        writes: if let Content::Pointers { writes, .. } = &it.content { writes.to_wire() } else { Vec::new() },
    }
    from_wire(it) {
        content: match it.heap {
            0 if it.secrets.is_empty() => Content::Withheld,
            0 => Content::Labelled { text: it.text, parts: it.parts as u8 },
            heap => Content::Pointers { heap, writes: Wire::from_wire(it.writes)? },
        },
    }
}

pub fn origin(class: u32, place: u64) -> Origin {
    u64::from(class) << PLACE_BITS | place
}

pub fn class_of(origin: Origin) -> u32 {
    (origin >> PLACE_BITS) as u32
}

pub fn origin_place(origin: Origin) -> u64 {
    origin & ((1 << PLACE_BITS) - 1)
}

impl Secrets {
    /// Whether a run is a hole for an argument or a variable.
    pub fn is_withheld(&self, run: &Run) -> bool {
        self.class(run).is_some_and(|class| matches!(class.content, Content::Withheld))
    }

    /// Each domain that was left some of these bytes, and whether it has lost them.
    pub fn holders(&self, runs: &[Run]) -> BTreeSet<(String, bool)> {
        let classes = runs.iter().filter_map(|run| self.class(run));
        classes.map(|class| (class.holder.clone(), class.lost)).collect()
    }

    pub fn new(view: &View) -> Secrets {
        let mut secrets = Secrets::default();
        secrets.assign_bits(view, false);
        secrets
    }

    /// Gives a bit to each secret that is readable here. With `keep`, those that have one keep it.
    pub fn assign_bits(&mut self, view: &View, keep: bool) {
        self.readable.retain(|_| keep);
        for (name, secret) in &view.secrets {
            if secret.readers.contains(&view.domain) && !self.readable.contains(name) {
                self.readable.push(name.clone());
            }
        }
        // Without the bit, looking for a line's end is a branch like any other.
        if view.has_text() && self.text().is_public() && self.readable.len() < MAX_READABLE_SECRETS {
            self.readable.push(TEXT.to_owned());
        }
        let by_calls = view.rules.iter().filter(|rule| rule.secret.iter().any(|it| view.is_by_calls(it)));
        let kinds = BTreeSet::from_iter(by_calls.map(|rule| rule.format == Format::PrivateKey));
        // Credentials that were read before a reload would lack the bit, and so count as keys.
        let is_wanted =
            !keep && kinds.len() == 2 && !self.tripwire().is_public() && self.credential().is_public();
        if is_wanted && self.readable.len() < MAX_READABLE_SECRETS {
            self.readable.push(CREDENTIAL.to_owned());
        }
    }

    /// Works out which labels may steer addresses and branches, and tells the engine.
    pub fn configure(&mut self, view: &View, engine: &mut Engine) {
        engine.set_public_addresses(self.label_of(|name| view.secrets[name].public_addresses));
        engine.set_branching_addresses(self.label_of(|name| view.releases(name).any(|it| it.has_heap())));
        engine.set_lax(self.stand_in_bits());
        engine.set_text(self.text());
        self.forbidden_branches =
            self.label_of(|name| name != TRIPWIRE && !view.secrets[name].public_branches);
    }

    /// The bit which says that a labelled byte is no line end. Public if there is none.
    pub fn text(&self) -> Label {
        self.bit(TEXT)
    }

    /// The bit which says that a byte has the tripwire from a credential. Public if there is none, as when the
    /// policy has only one kind of stand-in.
    pub fn credential(&self) -> Label {
        self.bit(CREDENTIAL)
    }

    fn bit(&self, wanted: &str) -> Label {
        Label(self.readable.iter().position(|name| name == wanted).map_or(0, |bit| 1 << bit))
    }

    /// Just the secrets of a label.
    pub fn without_marks(&self, label: Label) -> Label {
        Label(label.0 & !self.part_bits() & !self.text().0 & !self.credential().0)
    }

    /// The label for a combination of secrets, if all are readable here.
    pub fn label(&self, names: &[String]) -> Option<Label> {
        let bit = |name| self.readable.iter().position(|known| known == name);
        names.iter().try_fold(0, |bits, name| Some(bits | 1 << bit(name)?)).map(Label)
    }

    /// The label of all the readable secrets that pass a test.
    pub fn label_of(&self, test: impl Fn(&str) -> bool) -> Label {
        let is_chosen = |name: &str| ![TEXT, CREDENTIAL].contains(&name) && test(name);
        let chosen = self.readable.iter().enumerate().filter(|(_, name)| is_chosen(name));
        Label(chosen.fold(0, |bits, (bit, _)| bits | 1 << bit))
    }

    /// The label of stand-ins, which only home has.
    pub fn tripwire(&self) -> Label {
        self.bit(TRIPWIRE)
    }

    /// The tripwire with the credential's bit, which is the label of a credential's stand-in.
    pub fn stand_in_bits(&self) -> Label {
        self.tripwire() | self.credential()
    }

    pub fn has_no_secret(&self, label: Label) -> bool {
        label.is_public() || label.0 & !self.stand_in_bits().0 == 0
    }

    /// The readable secrets in a label.
    pub fn names(&self, label: Label) -> Vec<String> {
        let label = self.without_marks(label);
        let present = self.readable.iter().enumerate().filter(|(bit, _)| label.0 >> bit & 1 == 1);
        present.map(|(_, name)| name.clone()).collect()
    }

    /// [`PARTS`], unless secrets need those bits here.
    pub fn part_bits(&self) -> u8 {
        if self.readable.len() <= PARTS.trailing_zeros() as usize { PARTS } else { 0 }
    }

    pub fn parts(&self, run: &Run) -> u8 {
        match self.class(run).map(|class| &class.content) {
            None => run.label.0 & self.part_bits(),
            Some(&Content::Labelled { parts, .. }) => parts,
            Some(_) => 0,
        }
    }

    /// For a foreign run, whose it is.
    pub fn class(&self, run: &Run) -> Option<&Class> {
        run.label.is_foreign().then(|| &self.classes[class_of(run.origin) as usize])
    }

    /// Every secret in these runs, readable here or not.
    pub fn names_in(&self, runs: &[Run]) -> BTreeSet<String> {
        let names =
            |run: &Run| self.class(run).map_or_else(|| self.names(run.label), |class| class.secrets.clone());
        runs.iter().flat_map(names).collect()
    }
}

pub fn may_read<'a>(view: &View, domain: &str, secrets: impl IntoIterator<Item = &'a String>) -> bool {
    secrets
        .into_iter()
        .all(|name| view.secrets.get(name).is_some_and(|secret| secret.readers.contains(domain)))
}

/// Secrets in words: `secret "a" of alice and secret "b" of bob`.
pub fn describe<'a>(view: &View, secrets: impl IntoIterator<Item = &'a String>) -> String {
    let one = |name: &String| match view.secrets.get(name) {
        _ if name == TRIPWIRE => "a stand-in key".to_owned(),
        Some(secret) => format!("secret \"{name}\" of {}", secret.owner),
        None => format!("secret \"{name}\""),
    };
    secrets.into_iter().map(one).collect::<Vec<_>>().join(" and ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_names_its_secrets_and_a_hole_those_of_its_class() {
        let [a, b, far] = ["a", "b", "far"].map(String::from);
        let classes = vec![Class { secrets: vec![far.clone()], ..Class::default() }];
        let secrets = Secrets { readable: vec![a, b.clone()], classes, ..Secrets::default() };
        let label = secrets.label(std::slice::from_ref(&b)).unwrap();
        let run = |label| Run { start: 0, length: 1, label, origin: origin(0, 77) };
        assert_eq!(secrets.names_in(&[run(label), run(Label::FOREIGN)]), [b, far.clone()].into());
        assert!(secrets.label(&[far]).is_none());
    }

    #[test]
    fn a_class_is_passed_on_as_it_came() {
        use wire::delta::{Class as Message, Span};
        let withheld = Message { holder: "cdn".into(), ..Message::default() };
        let secret = Message { secrets: vec!["a".into()], lost: true, ..withheld.clone() };
        let sealed = Message { parcel: vec![1], sealer: "b".into(), text: true, parts: 8, ..secret.clone() };
        let pointers = Message { heap: 4096, writes: vec![Span { start: 4100, data: vec![2] }], ..secret };
        for class in [withheld, sealed, pointers] {
            assert_eq!(Class::from_wire(class.clone()).unwrap().to_wire(), class);
        }
    }
}
