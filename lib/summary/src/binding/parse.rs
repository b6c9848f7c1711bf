//! From YAML to checked bindings.

use yaml::{Error, Node, enumerate};

use super::{
    Answer, Binding, Context, Convention, Effect, Fails, Hash, Hmac, KeyUse, Library, Rounds, Scheme, Step,
    Table,
};
use crate::values::{algorithm, expression, integer, object, region_on_entry, text};
use crate::{CREDENTIAL, Operation};

const EFFECTS: [&str; 11] = [
    "parses", "takes", "gives", "isolates", "public", "answers", "refuse", "pads", "sign", "decrypt", "hmac",
];
const SIGNATURES: [(&str, Scheme); 5] = [
    ("rsa-pkcs1", Scheme::RsaPkcs1),
    ("rsa-pss", Scheme::RsaPss),
    ("rsa-padded", Scheme::RsaPadded),
    ("ecdsa", Scheme::Ecdsa),
    ("eddsa", Scheme::Eddsa),
];

impl Library {
    pub(crate) fn parse(node: &Node) -> Result<Self, Error> {
        let known = [
            "library",
            "object",
            "defines",
            "convention",
            "tables",
            "scans",
            "loads",
            "bars",
            "carries",
            "serves",
            "functions",
        ];
        let fields = node.fields("`bindings`", &known)?;
        fields.require("defines", "functions that tell the library from any other")?;
        let convention =
            |node: &Node| node.choice("convention", &[("c", Convention::C), ("go", Convention::Go)]);
        Ok(Self {
            name: text(fields.require("library", "the library's name, for messages")?)?,
            object: fields.optional("object", object)?,
            defines: fields.each("defines", text)?,
            convention: fields.optional("convention", convention)?.unwrap_or_default(),
            tables: fields.each("tables", table)?,
            scans: fields.each("scans", text)?,
            loads: fields.each("loads", text)?,
            bars: fields.flag("bars")?,
            carries: fields.flag("carries")?,
            serves: fields
                .each("serves", |node| node.choice("operation", &Operation::ALL.map(|it| (it.name(), it))))?,
            functions: fields.each("functions", binding)?,
        })
    }
}

fn table(node: &Node) -> Result<Table, Error> {
    let fields = node.fields("a table", &["strings", "pointer", "functions"])?;
    fields.require("strings", "the strings that its record starts with")?;
    let functions = fields.require("functions", "each function's offset in the table")?.entries()?.iter();
    Ok(Table {
        strings: fields.each("strings", text)?,
        pointer: integer(fields.require("pointer", "the offset of the record's pointer to the table")?)?,
        functions: functions
            .map(|it| Ok((it.name.to_string(), integer(&it.value)?)))
            .collect::<Result<_, _>>()?,
    })
}

fn binding(node: &Node) -> Result<Binding, Error> {
    let known = ["symbol", "keys", "with", "without", "key", "when", "answer", "fails"];
    let fields = node.fields("a binding", &[&known[..], &EFFECTS].concat())?;
    fields.require("symbol", "the function's name")?;
    let effects = EFFECTS.iter().filter_map(|&name| Some((name, fields.get(name)?)));
    let effect = match Vec::from_iter(effects)[..] {
        [("parses", node)] if node.boolean()? => Effect::Parses,
        [("takes", node)] if node.boolean()? => Effect::Takes,
        [("gives", node)] if node.boolean()? => Effect::Gives,
        [("isolates", node)] if node.boolean()? => Effect::Isolates,
        [("public", node)] if node.boolean()? => Effect::Public,
        [("answers", node)] if node.boolean()? => Effect::Answers,
        [("refuse", node)] => Effect::Refuse(text(node)?),
        [("pads", node)] => Effect::Pads(key_use(node, Some(Scheme::RsaPss))?.into()),
        [("sign", node)] => Effect::Perform(key_use(node, None)?.into()),
        [("decrypt", node)] => Effect::Perform(key_use(node, Some(Scheme::RsaOaep))?.into()),
        [("hmac", node)] => Effect::Hmac(hmac(node)?.into()),
        _ => {
            return Err(node.error("a binding has one effect", format!("give one of {}", enumerate(EFFECTS))));
        }
    };
    let answer = fields.optional("answer", Answer::parse)?.unwrap_or_default();
    let step = if let Effect::Hmac(hmac) = &effect { Some(&hmac.step) } else { None };
    let replaces =
        matches!(effect, Effect::Pads(_) | Effect::Perform(_)) || matches!(step, Some(Step::Finish(_)));
    if replaces && !answer.is_final() {
        let cause = "the function would return what it computes from the stand-in";
        return Err(node.error(cause, "give its `answer` an `output` and `returns`"));
    }
    if effect != Effect::Parses && matches!(step, None | Some(Step::Start { .. })) {
        fields.require("key", "where the call has the secret")?;
    }
    let kind = |node: &Node| if node.text()? == CREDENTIAL { text(node) } else { algorithm(node) };
    Ok(Binding {
        symbols: fields.each("symbol", text)?,
        keys: if step.is_some() { vec![CREDENTIAL.to_owned()] } else { fields.each("keys", kind)? },
        with: fields.each("with", text)?,
        without: fields.each("without", text)?,
        key: fields.optional("key", region_on_entry)?,
        when: fields.optional("when", expression)?,
        effect,
        answer,
        fails: fields.optional("fails", Fails::parse)?.unwrap_or_default(),
    })
}

fn key_use(node: &Node, scheme: Option<Scheme>) -> Result<KeyUse, Error> {
    let known = ["scheme", "input", "bound", "hash", "mask_hash", "salt", "label", "words"];
    let fields = node.fields("an operation", &known[usize::from(scheme.is_some())..])?;
    let named = || fields.require("scheme", "the kind of signature")?.choice("scheme", &SIGNATURES);
    let scheme = scheme.map_or_else(named, Ok)?;
    if scheme != Scheme::Ecdsa {
        fields.require("bound", "where the key has its modulus or public key")?;
    }
    Ok(KeyUse {
        scheme,
        input: region_on_entry(fields.require("input", "what the owner is to be sent")?)?,
        bound: fields.optional("bound", region_on_entry)?,
        hash: fields.optional("hash", Hash::parse)?,
        mask_hash: fields.optional("mask_hash", Hash::parse)?,
        salt: fields.optional("salt", expression)?,
        label: fields.optional("label", region_on_entry)?,
        words: fields.flag("words")?,
    })
}

fn rounds(node: &Node) -> Result<Rounds, Error> {
    let fields = node.fields("`rounds`", &["caller", "returns"])?;
    Ok(Rounds {
        caller: integer(fields.require("caller", "how many calls away the loop is")?)? as usize,
        returns: expression(fields.require("returns", "the value by which that caller succeeds")?)?,
    })
}

fn hmac(node: &Node) -> Result<Hmac, Error> {
    let fields =
        node.fields("`hmac`", &["step", "context", "ticket", "scram", "rounds", "input", "hash", "from"])?;
    let step = fields.require("step", "what the function does")?;
    let input = || region_on_entry(fields.require("input", "the bytes that it takes")?);
    let step = match step.text()? {
        "start" => Step::Start {
            scram: fields.optional("scram", region_on_entry)?,
            rounds: fields.optional("rounds", rounds)?,
        },
        "restart" => Step::Restart,
        "pad" => Step::Pad(input()?),
        "append" => Step::Append(input()?),
        "finish" => Step::Finish(Hash::parse(fields.require("hash", "which hash it uses")?)?),
        "copy" => Step::Copy(expression(fields.require("from", "the context that is copied")?)?),
        "end" => Step::End,
        other => {
            let remedy = "there are start, restart, pad, append, finish, copy and end";
            return Err(step.error(format!("unknown step {other:?}"), remedy));
        }
    };
    let context = match fields.optional("ticket", expression)? {
        Some(ticket) => Context::Ticket(ticket),
        None => {
            Context::Address(expression(fields.require("context", "the address of the library's state")?)?)
        }
    };
    Ok(Hmac { step, context })
}
