//! A signed line: a JSON object whose last field is the signature of all the text before it.

use base64::prelude::{BASE64_STANDARD, Engine};
use channel::{PublicKey, SecretKey, hash_of};
use serde::Serialize;
use serde::de::DeserializeOwned;

const BEFORE: &str = ",\"signature\":\"";
const AFTER: &str = "\"}\n";

pub trait Signed: Serialize + DeserializeOwned {
    const PURPOSE: &str;

    fn sign(&self, key: &SecretKey) -> Vec<u8> {
        let object = serde_json::to_string(self).expect("it has only text and numbers");
        let text = object.strip_suffix('}').expect("it is an object");
        format!("{text}{BEFORE}{}{AFTER}", key.sign(Self::PURPOSE, text.as_bytes())).into_bytes()
    }

    /// `None` unless the line is, to the byte, one that this key signed.
    fn check(line: &[u8], key: &PublicKey) -> Option<Self> {
        let (text, signature) = str::from_utf8(line).ok()?.strip_suffix(AFTER)?.rsplit_once(BEFORE)?;
        let signature = signature.parse().ok().filter(|_| signature.trim() == signature)?;
        key.verifies(Self::PURPOSE, text.as_bytes(), &signature).then(|| serde_json::from_slice(line).ok())?
    }
}

pub fn hash(line: &[u8]) -> String {
    BASE64_STANDARD.encode(hash_of(&[line]))
}
