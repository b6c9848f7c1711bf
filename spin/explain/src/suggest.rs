//! Choosing a function whose output might be released, or saying why there is none.

use serde_json::json;

use crate::trace::{Call, Event, Output, Verdict};

const COPIED: &str = "the refused bytes may be a copy or an encoding of it, which no release should let out";
const NO_DIGEST: &str = "no function with a symbol was seen to turn it into a digest of 20 bytes or more";
const REWORKED: &str = "its digest went into another computation, so that digest may be a key";
const ALSO_COPIES: &str = "the function that made a digest of it also wrote what may be a copy";

/// A summary in YAML, or the reason for none.
pub fn suggest(events: &[Event], secret: &String) -> Result<String, &'static str> {
    let offends = |event: &Event| matches!(event, Event::Offence { secrets, .. } if secrets.contains(secret));
    let calls = |events| calls(events, secret);
    if events.iter().any(|event| offends(event) && matches!(event, Event::Offence { mixed: false, .. })) {
        return Err(COPIED);
    }
    let earlier = &events[..events.iter().position(offends).unwrap_or(0)];
    let is_digester =
        |symbol: &String| calls(earlier).any(|call| call.symbol == *symbol && call.has(Verdict::Digest));
    // What came before the last digest may be a key or a hash's state, as may what happened inside it.
    let (call, output) = calls(earlier)
        .rev()
        .filter_map(|call| {
            Some((call, call.outputs.iter().find(|output| output.verdict >= Verdict::Reworked)?))
        })
        .find(|(call, _)| !call.inside.iter().any(is_digester))
        .ok_or(NO_DIGEST)?;
    if output.verdict == Verdict::Reworked {
        return Err(REWORKED);
    }
    if calls(events).any(|other| other.symbol == call.symbol && other.has(Verdict::Copy)) {
        return Err(ALSO_COPIES);
    }
    Ok(summary(call, output, secret))
}

pub fn calls<'a>(events: &'a [Event], secret: &'a String) -> impl DoubleEndedIterator<Item = &'a Call> {
    events.iter().filter_map(|event| match event {
        Event::Call(call) if call.secrets.contains(secret) => Some(call),
        _ => None,
    })
}

impl Call {
    fn has(&self, verdict: Verdict) -> bool {
        self.outputs.iter().any(|output| output.verdict == verdict)
    }
}

fn summary(call: &Call, output: &Output, secret: &str) -> String {
    let size =
        output.size_argument.map_or(json!(output.size), |argument| json!(format!("u32[arg{argument}]")));
    let when =
        call.success.as_ref().map(|success| format!("    when: {}\n", json!(success))).unwrap_or_default();
    let (secret, object, symbol) = (json!(secret), json!(call.object), json!(call.symbol));
    format!(
        "# UNREVIEWED: a guess from one run, for the owner of {secret} to check.
# It releases this output of every call, whatever the other arguments, to every domain. Check that the
# function cannot be undone, that the secret is too strong to guess, and that no output serves as a key.
version: 1
why: UNREVIEWED. In one run, each byte of the output depended on all of the secret.
functions:
  - object: {object}
    symbol: {symbol}
{when}    release: {{ at: arg{}, size: {size} }}
",
        output.argument
    )
}
