//! The summary language, from text to values.

use summary::{Derives, Expr, Function, Input, Locator, Machine, Refusal, Region, Summary, Target, Withhold};

/// A call whose arguments are 0, 8, 16 and so on, which returned a 32-bit -1. Bytes 8 to 23 are mapped.
struct Call;

impl Machine for Call {
    fn argument(&mut self, n: usize) -> Option<u64> {
        Some(8 * n as u64)
    }

    fn result(&mut self) -> Option<u64> {
        Some(0x7_ffff_ffff)
    }

    fn load(&mut self, address: u64, size: usize) -> Option<u64> {
        let memory = [0x31, 0, 0, 0, 0, 0, 0, 0, 0xfe, 0xff, 0xff, 0xff, 1, 0, 0, 0];
        let bytes = memory.get(address.checked_sub(8)? as usize..)?.get(..size)?;
        Some(bytes.iter().rev().fold(0, |value, byte| value << 8 | byte))
    }
}

fn expr(source: &str) -> Expr {
    source.parse().unwrap()
}

fn parse(text: &str) -> Result<Summary, String> {
    Summary::parse("mine", "mine.yaml", text).map_err(|error| error.to_string())
}

#[test]
fn expressions_have_their_values() {
    for (source, value) in [
        ("1 + 2 * 3", 7),
        ("10 - 3 - 2", 5),
        ("0x10 | 1 << 1 + 1", 20),
        ("6 & 1 == 0", 1),
        ("-8 >> 60", 15),
        ("1 << 64", 0),
        ("0xffffffffffffffff + 2", 1),
        ("(-1 < 0) + (1 <= 1) + (2 >= 3) + (1 != 1)", 2),
        ("!arg0 + !!arg5", 2),
        ("1 || 0 && 0", 1),
        ("return > 0", 1),
        ("i32(return)", -1),
        ("u32(return)", 0xffff_ffff),
        ("u8[arg2]", 0xfe),
        ("u16[arg2]", 0xfffe),
        ("u32[arg2]", 0xffff_fffe),
        ("i32[arg2]", -2),
        ("u64[arg2]", 0x1_ffff_fffe),
        ("(u64[arg2 - 8] & -8) - 8", 40),
        ("strlen(arg2) + strlen(9)", 5),
        ("arg0 != 0 && u64[arg0]", 0),
        ("arg1 || u64[arg0]", 1),
    ] {
        assert_eq!(expr(source).eval(&mut Call), Some(i64::cast_unsigned(value)), "{source}");
    }
    assert_eq!(expr("arg1 && u64[arg0] == 0").eval(&mut Call), None);
}

#[test]
fn a_bad_expression_says_what_to_change() {
    for (source, remedy) in [
        ("arg6", "replace \"arg6\""),
        ("99999999999999999999", "64-bit integer"),
        ("1 +", "add a value at the end"),
        ("u64[arg0", "add ] at the end"),
        ("u64 arg0", "put ( or [ before"),
        ("1 = 2", "put an operator before \"= 2\""),
        ("é", "put a value before"),
        (&"(".repeat(100_000), "at most 48 terms"),
    ] {
        let error = source.parse::<Expr>().unwrap_err();
        assert!(error.contains(remedy), "{error}");
    }
}

#[test]
fn every_field_is_read_and_survives_json() {
    let deepest = format!("{}1", "1 + ".repeat(47));
    let summary = parse(&format!(
        "
version: 1
why: It is a test.
keys: rsa
defines: {{ libcrypto.so*: fetch }}
functions:
  - object: libcrypto.so*
    symbol: [sign, sign_ex]
    within: handshake
    when: {deepest}
    release: [{{ at: arg1, size: 'u64[arg2]' }}, u64(return)]
    labelled: {{ at: arg1, size: 8 }}
    public: i32(return)
    public_input: [arg2, {{ at: arg2, size: 3 }}]
    skeleton: {{ at: arg0, size: 32 }}
    derives: {{ output: {{ at: arg1, size: arg2 }}, input: {{ at: arg0, size: 4 }} }}
    withhold: {{ output: u8(return), return: -1 }}
    refuse: {{ input: {{ at: arg3, size: arg4 }}, return: 0 }}
    fails: {{ input: {{ at: arg0, size: 8 }}, return: -1 }}
    frees: {{ at: arg0, size: 8 }}
    exact: strlen
    unwinds: true
    switches: true
    saves: true
    isolates: true
    aligned: memalign
    lands_at: arg1
    resident: true
    postpone: false
  - symbol: other
    scrub: true"
    ))
    .unwrap();
    let memory = |at, size| Target::Memory(summary::Region { at: expr(at), size: expr(size) });
    let full = Function {
        branches: true,
        object: Some("libcrypto.so*".into()),
        symbols: vec!["sign".into(), "sign_ex".into()],
        defines: vec!["fetch".into()],
        locator: None,
        within: vec!["handshake".into()],
        when: Some(expr(&deepest)),
        release: vec![memory("arg1", "u64[arg2]"), Target::Return(8)],
        labelled: Some(Region { at: expr("arg1"), size: expr("8") }),
        public: vec![Target::Return(4)],
        public_input: vec![Input::Argument(2), Input::Memory(Region { at: expr("arg2"), size: expr("3") })],
        skeleton: vec![memory("arg0", "32")],
        derives: Some(Derives {
            output: Region { at: expr("arg1"), size: expr("arg2") },
            input: Region { at: expr("arg0"), size: expr("4") },
        }),
        withhold: Some(Withhold { output: vec![Target::Return(1)], result: -1 }),
        refuse: Some(Refusal { input: Region { at: expr("arg3"), size: expr("arg4") }, result: 0 }),
        fails: Some(Refusal { input: Region { at: expr("arg0"), size: expr("8") }, result: -1 }),
        frees: Some(Region { at: expr("arg0"), size: expr("8") }),
        scrub: true,
        exact: Some("strlen".into()),
        unwinds: true,
        switches: true,
        saves: true,
        isolates: true,
        aligned: Some("memalign".into()),
        lands_at: Some(expr("arg1")),
        resident: Some(true),
        postpone: Some(false),
        allocator: false,
    };
    let bare = Function { symbols: vec!["other".into()], scrub: true, ..Function::default() };
    assert!(full.matches_object("libcrypto.so.3") && !full.matches_object("libssl.so.3"));
    assert!(bare.matches_object("anything"));
    assert_eq!(summary.functions, [full, bare]);
    assert_eq!(serde_json::from_str::<Summary>(&serde_json::to_string(&summary).unwrap()).unwrap(), summary);
}

#[test]
fn a_function_with_no_symbol_is_found_in_its_own_build_or_by_its_code() {
    let locator = |fields: &str| -> Locator {
        let text = format!("version: 1\nwhy: A test.\nfunctions: {{ symbol: f, {fields} }}");
        parse(&text).unwrap().functions.remove(0).locator.unwrap()
    };
    let by_offset = locator("build_id: 00ff, offset: 0x1230");
    assert_eq!(by_offset.find(&[0, 0xff], 0x1000, &[]), Some(0x1230));
    assert_eq!(by_offset.find(&[0, 0xfe], 0x1000, &[]), None);

    let by_code = locator(&format!("code: '55 ?? {}'", "90".repeat(23)));
    let function = |second| [&[0x55, second][..], &[0x90; 30]].concat();
    let code = [&[0xcc; 8][..], &function(1)].concat();
    assert_eq!(by_code.find(&[], 0x1008, &code), Some(0x1010));
    assert_eq!(by_code.find(&[], 0x1008, &code[..30]), None);
    assert_eq!(by_code.find(&[], 0x1008, &[code, function(2)].concat()), None, "there are two");
}

#[test]
fn a_mistake_comes_back_with_its_line() {
    for (line_3, complaint) in [
        ("functions: []", "`functions` is empty"),
        ("keys: [rsa, dsa]", "unknown key algorithm \"dsa\""),
        ("keys: []", "`keys` is empty"),
        ("functions: { object: x }", "a function needs `symbol`"),
        ("functions: { symbol: f, relase: return }", "unknown field \"relase\""),
        ("functions: { symbol: f, object: /lib/x }", "only the file's name"),
        ("functions: { symbol: f, release: arg0 }", "unknown target \"arg0\""),
        ("functions: { symbol: f, release: { at: arg0 } }", "needs `size`"),
        ("functions: { symbol: f, public_input: return }", "not an input"),
        ("functions: { symbol: f, offset: 0x10 }", "needs `build_id`"),
        ("functions: { symbol: f, build_id: abc, offset: 0x10 }", "not bytes in hex"),
        ("functions: { symbol: f, build_id: ab, offset: 10 }", "not in hex"),
        ("functions: { symbol: [f, g], build_id: ab, offset: 0x10 }", "has one name"),
        ("functions: { symbol: f, code: 55 53, offset: 0x10 }", "located twice"),
        ("functions: { symbol: f, calls: g, branch_to: oops }", "located twice"),
        ("functions: { symbol: f, branch_after: g }", "give `strings` or `calls`"),
        ("functions: { symbol: f, code: 55 53 }", "too short"),
        ("functions: { symbol: f, when: rax }", "bad expression \"rax\""),
        ("functions: { symbol: f, when: }", "`when` is empty"),
        ("functions: { symbol: f, frees: { at: return, size: 1 } }", "acts on entry"),
        ("functions: { symbol: f, release: return }", "with its type"),
        ("functions: { symbol: f, labelled: { at: arg0, size: 1 } }", "a condition on `release`"),
        ("defines: { libb.so: g }\nfunctions: { object: liba.so, symbol: f }", "no function has the object"),
        ("defines: { liba.so: [] }\nfunctions: { object: liba.so, symbol: f }", "`liba.so` is empty"),
        ("functions: { symbol: f, refuse: { return: 0 } }", "needs `input`"),
        ("functions: { symbol: f, withhold: { output: u8(return), return: no } }", "not a whole number"),
        ("functions: { symbol: f, release: u8(return) }\nalways: true", "may not release"),
    ] {
        let error = parse(&format!("version: 1\nwhy: A test.\n{line_3}")).unwrap_err();
        assert!(error.starts_with("mine.yaml:3: ") && error.contains(complaint), "{error}");
    }
    assert!(parse("version: 1\nfunctions: { symbol: f }").unwrap_err().contains("needs `why`"));
}

#[test]
fn the_shipped_summaries_load_and_signing_excludes_sm2() {
    let shipped = Summary::shipped().unwrap();
    let sign = shipped.iter().find(|summary| summary.name == "openssl/sign").unwrap();
    assert!(sign.keys.contains(&"rsa".into()) && !sign.keys.contains(&"sm2".into()));
}

/// A static program has no file name to say which library its functions come from.
#[test]
fn a_shipped_release_in_a_library_identifies_the_library() {
    for summary in Summary::shipped().unwrap() {
        let is_located = |name: &String| {
            summary.functions.iter().any(|outer| outer.locator.is_some() && outer.symbols.contains(name))
        };
        for function in summary.functions.iter().filter(|function| !function.release.is_empty()) {
            let is_in_library = function.object.as_ref().is_none_or(|object| object.starts_with("lib"));
            let is_within_known_code = !function.within.is_empty() && function.within.iter().all(is_located);
            assert!(
                !is_in_library || is_within_known_code || !function.defines.is_empty(),
                "{}",
                summary.name
            );
        }
    }
}
