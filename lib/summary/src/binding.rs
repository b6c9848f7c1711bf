//! Bindings: what a library's functions do with a stand-in key. With any other key they run as usual.

use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;
use yaml::{Error, Fields, Node};

use crate::values::{algorithm, expression, failure, object, region_on_entry, text};
use crate::{Expr, Region};

const EFFECTS: [&str; 6] = ["takes", "gives", "public", "refuse", "pads", "sign"];

/// What an owner can release, whatever library home uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Operation {
    Sign,
}

/// What takes the place of a summary's `functions` when its secret is used by calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ByCall {
    Operation(Operation),
    /// The owner's executor does that work unasked.
    Nothing,
}

/// One library's bindings.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Library {
    /// A glob on the object's file name. A static program stands for any.
    pub object: String,
    /// Functions that the object must define. They tell the library from others that use the same names.
    pub defines: Vec<String>,
    /// Functions that go through a file for certificates, and keep nothing of a key that they pass over.
    pub scans: Vec<String>,
    pub functions: Vec<Binding>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Binding {
    pub symbols: Vec<String>,
    /// The function is watched once the process has a stand-in of one of these algorithms. Empty for any.
    pub keys: Vec<String>,
    /// Where the call has a secret number. The binding applies if that is a stand-in's.
    pub key: Region,
    pub when: Option<Expr>,
    pub effect: Effect,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Effect {
    /// The library is loading the key, so the tripwire is lifted.
    Takes,
    /// The library is about to hand the key out, so the tripwire is set again.
    Gives,
    /// The library has derived a public key from the stand-in. The real one is written over it.
    Public(Region),
    /// The function fails. `what` says what it would have done, such as "decrypt".
    Refuse {
        what: String,
        fails: i64,
    },
    Pads(Box<Pads>),
    Sign(Box<Sign>),
}

/// PSS padding, which is left to the owner: the output gets a request, for the `sign` that follows.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pads {
    pub input: Region,
    pub hash: Expr,
    pub mask_hash: Expr,
    pub salt: Expr,
    pub modulus: Region,
    pub output: Expr,
    pub succeeds: i64,
    pub fails: i64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sign {
    pub scheme: Scheme,
    pub input: Region,
    /// What bounds the signature's size. For RSA the modulus and for ECDSA the order, both little-endian. For
    /// EdDSA the public key. The process's own copy decides, so no owner can overrun the output.
    pub bound: Region,
    pub output: Output,
    pub fails: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scheme {
    RsaPkcs1,
    RsaPadded,
    /// The output is in DER.
    Ecdsa,
    Eddsa,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Output {
    /// A buffer. The function returns `succeeds`, or without that, the signature's length.
    Buffer { at: Expr, length: Option<Region>, succeeds: Option<i64> },
    /// The function returns what this one, a `d2i(NULL, &pointer, length)`, makes of the signature.
    Decoder(String),
}

impl Operation {
    pub fn named(name: &str) -> Option<Self> {
        (name == "sign").then_some(Self::Sign)
    }
}

impl ByCall {
    pub(crate) fn parse(node: &Node) -> Result<Self, Error> {
        match node.text()? {
            "nothing" => Ok(Self::Nothing),
            name => (Operation::named(name).map(Self::Operation)).ok_or_else(|| {
                node.error(format!("unknown operation {name:?}"), "there are sign and nothing")
            }),
        }
    }
}

impl Library {
    pub(crate) fn parse(node: &Node) -> Result<Self, Error> {
        let fields = node.fields("`bindings`", &["object", "defines", "scans", "functions"])?;
        fields.require("functions", "a list of functions")?;
        Ok(Self {
            object: object(fields.require("object", "the library's file name")?)?,
            defines: fields.each("defines", text)?,
            scans: fields.each("scans", text)?,
            functions: fields.each("functions", binding)?,
        })
    }

    pub fn matches_object(&self, file_name: &str) -> bool {
        WildMatch::new(&self.object).matches(file_name)
    }
}

fn binding(node: &Node) -> Result<Binding, Error> {
    let fields = node.fields("a binding", &[&["symbol", "keys", "key", "when"][..], &EFFECTS].concat())?;
    fields.require("symbol", "the function's name")?;
    let effects = EFFECTS.iter().filter_map(|&name| Some((name, fields.get(name)?)));
    let effect = match Vec::from_iter(effects)[..] {
        [("takes", node)] if node.boolean()? => Effect::Takes,
        [("gives", node)] if node.boolean()? => Effect::Gives,
        [("public", node)] => Effect::Public(region_on_entry(node)?),
        [("refuse", node)] => {
            let fields = node.fields("`refuse`", &["to", "fails"])?;
            Effect::Refuse {
                what: text(fields.require("to", "what the function does")?)?,
                fails: fails(&fields)?,
            }
        }
        [("pads", node)] => Effect::Pads(pads(node)?.into()),
        [("sign", node)] => Effect::Sign(sign(node)?.into()),
        _ => {
            return Err(
                node.error("a binding has one effect", format!("give one of {}", yaml::enumerate(EFFECTS)))
            );
        }
    };
    Ok(Binding {
        symbols: fields.each("symbol", text)?,
        keys: fields.each("keys", algorithm)?,
        key: region_on_entry(fields.require("key", "where a secret number of the key is")?)?,
        when: fields.optional("when", expression)?,
        effect,
    })
}

fn fails(fields: &Fields) -> Result<i64, Error> {
    failure(fields.require("fails", "the value by which the function reports failure")?)
}

fn pads(node: &Node) -> Result<Pads, Error> {
    let known = ["input", "hash", "mask_hash", "salt", "modulus", "output", "succeeds", "fails"];
    let fields = node.fields("`pads`", &known)?;
    Ok(Pads {
        input: region_on_entry(fields.require("input", "the digest")?)?,
        hash: expression(fields.require("hash", "the digest's NID")?)?,
        mask_hash: expression(fields.require("mask_hash", "the NID of MGF1's hash")?)?,
        salt: expression(fields.require("salt", "the salt's length")?)?,
        modulus: region_on_entry(fields.require("modulus", "where the key has its modulus")?)?,
        output: expression(fields.require("output", "the address of the padded block")?)?,
        succeeds: failure(fields.require("succeeds", "the value by which the function reports success")?)?,
        fails: fails(&fields)?,
    })
}

fn sign(node: &Node) -> Result<Sign, Error> {
    let known = ["scheme", "input", "bound", "output", "length", "decoder", "succeeds", "fails"];
    let fields = node.fields("`sign`", &known)?;
    let scheme = fields.require("scheme", "the kind of signature")?;
    let output = match fields.optional("decoder", text)? {
        Some(decoder) => Output::Decoder(decoder),
        None => Output::Buffer {
            at: expression(fields.require("output", "the address of the signature")?)?,
            length: fields.optional("length", region_on_entry)?,
            succeeds: fields.optional("succeeds", failure)?,
        },
    };
    Ok(Sign {
        scheme: match scheme.text()? {
            "rsa-pkcs1" => Scheme::RsaPkcs1,
            "rsa-padded" => Scheme::RsaPadded,
            "ecdsa" => Scheme::Ecdsa,
            "eddsa" => Scheme::Eddsa,
            other => {
                let remedy = "there are rsa-pkcs1, rsa-padded, ecdsa and eddsa";
                return Err(scheme.error(format!("unknown scheme {other:?}"), remedy));
            }
        },
        input: region_on_entry(fields.require("input", "what is signed")?)?,
        bound: region_on_entry(
            fields.require("bound", "where the key has its modulus, order or public key")?,
        )?,
        output,
        fails: fails(&fields)?,
    })
}
