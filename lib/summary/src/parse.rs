//! From YAML to a checked [`Summary`].

use yaml::{Entry, Error, Node};

use crate::binding::Library;
use crate::values::{algorithm, expression, failure, object, region, region_on_entry, text};
use crate::{
    Allocator, ByCall, Derives, Expr, Function, Input, Locator, Offer, Refusal, Summary, Target, Withhold,
};

const FUNCTION_FIELDS: &[&str] = &[
    "object",
    "symbol",
    "build_id",
    "offset",
    "code",
    "strings",
    "calls",
    "branch_after",
    "branch_to",
    "within",
    "when",
    "release",
    "labelled",
    "public",
    "public_input",
    "branches",
    "skeleton",
    "derives",
    "withhold",
    "refuse",
    "fails",
    "frees",
    "scrub",
    "exact",
    "unwinds",
    "switches",
    "saves",
    "lands_at",
    "isolates",
    "aligned",
    "resident",
    "postpone",
    "allocator",
];
const FAILURE: &str = "the value by which the function reports failure";

pub fn summary(name: &str, node: &Node) -> Result<Summary, Error> {
    let known = [
        "version",
        "why",
        "always",
        "stand_ins",
        "by_call",
        "keys",
        "defines",
        "functions",
        "bindings",
        "offers",
        "suspends",
    ];
    let fields = node.fields("a summary", &known)?;
    fields.version(1)?;
    let why = fields.require("why", "the reason that it is safe")?.text()?.trim().to_owned();
    let always = fields.flag("always")?;
    let keys = fields.each("keys", algorithm)?;
    if let Some(list) = fields.get("keys").filter(|_| keys.is_empty()) {
        return Err(list.error("`keys` is empty", "list the algorithms, or leave it out to allow any key"));
    }
    let (offers, mut bindings): (Vec<_>, Vec<_>) = fields.each("offers", Offer::parse)?.into_iter().unzip();
    bindings.extend(fields.each("bindings", Library::parse)?);
    let mut functions = fields.each("functions", |node| function(node, always))?;
    let suspends = fields.optional("suspends", crate::Suspension::parse)?;
    if functions.is_empty() && bindings.is_empty() && suspends.is_none() {
        let list = fields.require("functions", "a list of functions")?;
        return Err(list.error("`functions` is empty", "list at least one"));
    }
    for entry in fields.optional("defines", Node::entries)?.unwrap_or_default() {
        identify(entry, &mut functions)?;
    }
    if let Some(list) = fields.get("offers").filter(|_| always || !functions.is_empty()) {
        let cause =
            "`offers` is for calls, and `always` and `functions` are for a process that holds the secret";
        return Err(list.error(cause, "give the offers a summary of their own"));
    }
    let (stand_ins, by_call) = (fields.flag("stand_ins")?, fields.optional("by_call", ByCall::parse)?);
    Ok(Summary {
        name: name.to_owned(),
        why,
        always,
        stand_ins,
        by_call,
        bindings,
        offers,
        suspends,
        keys,
        functions,
    })
}

/// Applies one entry of `defines` to the functions of its object.
fn identify(entry: &Entry, functions: &mut [Function]) -> Result<(), Error> {
    let symbols = entry.value.list().iter().map(text).collect::<Result<Vec<_>, _>>()?;
    if symbols.is_empty() {
        return Err(entry.place.error(format!("`{}` is empty", entry.name), "name at least one function"));
    }
    let is_named = |function: &Function| function.object.as_deref() == Some(&entry.name);
    if !functions.iter().any(is_named) {
        let cause = format!("no function has the object {:?}", entry.name);
        return Err(entry.place.error(cause, "write it as `object` has it"));
    }
    functions.iter_mut().filter(|it| is_named(it)).for_each(|it| it.defines.clone_from(&symbols));
    Ok(())
}

fn function(node: &Node, always: bool) -> Result<Function, Error> {
    let fields = node.fields("a function", FUNCTION_FIELDS)?;
    for (field, what) in [("release", "release"), ("branches", "allow branches"), ("resident", "have a heap")]
    {
        if let Some(node) = fields.get(field).filter(|_| always) {
            return Err(node.error(
                format!("a summary with `always: true` may not {what}"),
                format!("move `{field}` to a summary that a secret's owner lists"),
            ));
        }
    }
    let symbol = fields.require("symbol", "the function's name")?;
    let mut function = Function {
        object: fields.optional("object", object)?,
        symbols: fields.each("symbol", text)?,
        defines: Vec::new(),
        locator: Locator::parse(&fields)?,
        within: fields.each("within", text)?,
        when: fields.optional("when", expression)?,
        release: fields.each("release", target)?,
        labelled: fields.optional("labelled", region)?,
        public: fields.each("public", target)?,
        public_input: fields.each("public_input", input)?,
        branches: fields.flag("branches")?,
        skeleton: fields.each("skeleton", target)?,
        derives: fields.optional("derives", derives)?,
        withhold: fields.optional("withhold", withhold)?,
        refuse: fields.optional("refuse", |node| refusal(node, "`refuse`"))?,
        fails: fields.optional("fails", |node| refusal(node, "`fails`"))?,
        frees: fields.optional("frees", region_on_entry)?,
        scrub: fields.flag("scrub")?,
        unwinds: fields.flag("unwinds")?,
        switches: fields.flag("switches")?,
        saves: fields.flag("saves")?,
        lands_at: fields.optional("lands_at", expression)?,
        isolates: fields.flag("isolates")?,
        aligned: fields.optional("aligned", text)?,
        resident: fields.optional("resident", Node::boolean)?,
        postpone: fields.optional("postpone", Node::boolean)?,
        allocator: fields.flag("allocator")?,
        exact: fields.optional("exact", text)?,
    };
    if function.symbols.is_empty() {
        return Err(symbol.error("`symbol` is empty", "name at least one function"));
    }
    if function.locator.is_some() && function.symbols.len() > 1 {
        return Err(symbol.error("a function that is located has one name", "give each its own entry"));
    }
    if let Some(labelled) = fields.get("labelled").filter(|_| function.release.is_empty()) {
        return Err(
            labelled.error("`labelled` is a condition on `release`", "move it to the entry that releases")
        );
    }
    if let Some(inputs) = fields.get("public_input")
        && function.public_input.contains(&Input::Flags)
        && function.locator.is_none()
    {
        return Err(inputs.error(
            "`flags` is for one instruction",
            "locate it with `branch_after`, `branch_to`, `code`, or `build_id` and `offset`",
        ));
    }
    if function.allocator && !function.symbols.iter().all(|name| name.parse::<Allocator>().is_ok()) {
        return Err(
            symbol.error("`allocator` is for `malloc`, `free` and their kin", "give them their usual names")
        );
    }
    if let Some(postpone) = fields.get("postpone").filter(|_| function.resident != Some(true)) {
        return Err(
            postpone.error("`postpone` is for a function that uses a resident heap", "add `resident: true`")
        );
    }
    function.branches |= function.derives.is_some() && !always;
    function.scrub |= !function.release.is_empty()
        || function.branches
        || function.resident == Some(true)
        || function.derives.is_some()
        || function.withhold.is_some();
    Ok(function)
}

fn input(node: &Node) -> Result<Input, Error> {
    if !node.is_text() {
        return region_on_entry(node).map(Input::Memory);
    }
    if node.text()? == "flags" {
        return Ok(Input::Flags);
    }
    match expression(node)? {
        Expr::Argument(n) => Ok(Input::Argument(n)),
        _ => Err(node.error(
            "this is not an input",
            "write `arg0` to `arg5`, `flags`, or `{ at: ADDRESS, size: BYTES }`",
        )),
    }
}

fn target(node: &Node) -> Result<Target, Error> {
    if !node.is_text() {
        return region(node).map(Target::Memory);
    }
    match node.text()? {
        "u8(return)" => Ok(Target::Return(1)),
        "u16(return)" => Ok(Target::Return(2)),
        "u32(return)" | "i32(return)" => Ok(Target::Return(4)),
        "u64(return)" => Ok(Target::Return(8)),
        other => Err(node.error(
            format!("unknown target {other:?}"),
            "write `{ at: ADDRESS, size: BYTES }`, or the result with its type, as in `i32(return)`",
        )),
    }
}

fn derives(node: &Node) -> Result<Derives, Error> {
    let fields = node.fields("`derives`", &["output", "input"])?;
    Ok(Derives {
        output: region_on_entry(fields.require("output", "all that the function may write")?)?,
        input: region_on_entry(fields.require("input", "what the function reads")?)?,
    })
}

fn withhold(node: &Node) -> Result<Withhold, Error> {
    let fields = node.fields("`withhold`", &["output", "return"])?;
    fields.require("output", "what the function writes")?;
    let result = failure(fields.require("return", FAILURE)?)?;
    Ok(Withhold { output: fields.each("output", target)?, result })
}

fn refusal(node: &Node, what: &'static str) -> Result<Refusal, Error> {
    let fields = node.fields(what, &["input", "return"])?;
    let input = region_on_entry(fields.require("input", "what the function reads")?)?;
    Ok(Refusal { input, result: failure(fields.require("return", FAILURE)?)? })
}
