//! Each routine, copied elsewhere, against glibc's. It is given only the characters that its definition
//! needs, and an inaccessible page lies just beyond them.

use std::ffi::CString;

use fastrand::Rng;

const PAGE: usize = 4096;

/// A page between two inaccessible ones.
struct Fenced(&'static mut [u8]);

impl Fenced {
    fn new() -> Self {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: the mapping is fresh and never unmapped, and the slice covers its accessible page.
        unsafe {
            let start = libc::mmap(std::ptr::null_mut(), 3 * PAGE, libc::PROT_NONE, flags, -1, 0);
            assert_ne!(start, libc::MAP_FAILED);
            let all = libc::PROT_READ | libc::PROT_WRITE | libc::PROT_EXEC;
            assert_eq!(libc::mprotect(start.add(PAGE), PAGE, all), 0);
            Self(std::slice::from_raw_parts_mut(start.add(PAGE).cast(), PAGE))
        }
    }

    /// Puts characters of `size` bytes at `offset`, and returns their address.
    fn put(&mut self, offset: usize, text: &[i32], size: usize) -> usize {
        self.0.fill(0);
        for (slot, character) in self.0[offset..].chunks_mut(size).zip(text) {
            slot.copy_from_slice(&character.to_le_bytes()[..size]);
        }
        self.0[offset..].as_mut_ptr() as usize
    }

    fn put_last(&mut self, text: &[i32], size: usize) -> usize {
        self.put(PAGE - size * text.len(), text, size)
    }
}

fn glibc(name: &str) -> usize {
    let name = CString::new(name).unwrap();
    // SAFETY: `name` is a C string.
    let address = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) };
    assert!(!address.is_null(), "glibc has no {name:?}");
    address as usize
}

fn call(routine: usize, fallback: usize, args: [usize; 4]) -> usize {
    let result;
    // SAFETY: `routine` is a string function, and its pointers lead into fenced pages, so that any
    // stray access faults.
    unsafe {
        std::arch::asm!("call {}", in(reg) routine, in("rdi") args[0], in("rsi") args[1], in("rdx") args[2],
            in("rcx") args[3], in("r11") fallback, lateout("rax") result, clobber_abi("sysv64"));
    }
    result
}

enum Arg {
    Text(Vec<i32>),
    Number(usize),
}
use Arg::{Number, Text};

/// A string from a small alphabet, so that matches are common, with its NUL.
fn string(rng: &mut Rng, alphabet: &[i32]) -> Vec<i32> {
    let longest = [2, 6, 70][rng.usize(..3)];
    (0..rng.usize(..=longest)).map(|_| alphabet[rng.usize(..alphabet.len())]).chain([0]).collect()
}

/// `text` as far as the first character that `stops`, and at most `limit` characters.
fn through(text: &[i32], limit: usize, stops: impl Fn(usize, i32) -> bool) -> Vec<i32> {
    let stop = (0..text.len()).find(|&at| stops(at, text[at])).map_or(text.len(), |at| at + 1);
    text[..stop.min(limit)].to_vec()
}

fn comparison(name: &str, rng: &mut Rng, left: &[i32], tail: &[i32], limit: usize) -> Vec<Arg> {
    let folds = name.contains("case");
    let fold = |character: i32| if folds { (character as u8).to_ascii_lowercase().into() } else { character };
    let shared = left[..rng.usize(..left.len())].iter().map(|&c| if rng.bool() { fold(c) } else { c });
    let mut right: Vec<_> = shared.chain(tail.iter().copied()).collect();
    let mut left = left.to_vec();
    let counted = name.contains("mem") || name == "bcmp";
    if counted {
        // These go on past a NUL.
        left.insert(0, 0);
        right.insert(0, 0);
    }
    let bounded = name.contains('n');
    let limit = match (counted, bounded) {
        (true, _) => limit.min(left.len()).min(right.len()),
        (_, true) => limit,
        _ => usize::MAX,
    };
    let needed = through(&left, limit, |at, character| fold(character) != fold(right[at])).len();
    let mut args = vec![Text(left[..needed].to_vec()), Text(right[..needed].to_vec())];
    args.extend((counted || bounded).then_some(Number(limit)));
    args
}

/// Random arguments for a routine, cut to what it may touch.
fn arguments(name: &str, rng: &mut Rng, alphabet: &[i32]) -> Vec<Arg> {
    let (text, other) = (string(rng, alphabet), string(rng, alphabet));
    let wanted = if rng.u8(..8) == 0 { 0 } else { alphabet[rng.usize(..alphabet.len())] };
    let limit = rng.usize(..text.len() + 3);
    let count = limit.min(text.len());
    let until = |limit, stops: &dyn Fn(i32) -> bool| Text(through(&text, limit, |_, c| stops(c)));
    let room = |count| Text(vec![1; count]);
    let extended = |count| Text([&other[..], &vec![1; count]].concat());
    let character = Number(wanted as usize);
    match name {
        "strlen" | "wcslen" => vec![Text(text)],
        "strnlen" | "wcsnlen" => vec![until(limit, &|_| false), Number(limit)],
        "strchr" | "index" | "wcschr" | "strchrnul" => vec![until(usize::MAX, &|c| c == wanted), character],
        "strrchr" | "rindex" | "wcsrchr" => vec![Text(text), character],
        "memchr" | "wmemchr" => vec![until(count, &|c| c == wanted), character, Number(count)],
        "memrchr" => vec![Text(text[..count].to_vec()), character, Number(count)],
        "rawmemchr" | "__rawmemchr" => {
            let present = text[rng.usize(..text.len())];
            vec![until(usize::MAX, &|c| c == present), Number(present as usize)]
        }
        "strcpy" | "stpcpy" | "wcscpy" | "wcpcpy" => vec![room(text.len()), Text(text)],
        "strncpy" | "stpncpy" | "wcsncpy" | "wcpncpy" => {
            vec![room(limit), until(limit, &|_| false), Number(limit)]
        }
        "strcat" | "wcscat" => vec![extended(text.len() - 1), Text(text)],
        "strncat" | "wcsncat" => {
            vec![extended(limit.min(text.len() - 1)), until(limit, &|_| false), Number(limit)]
        }
        "strspn" => vec![until(usize::MAX, &|c| !other.contains(&c)), Text(other)],
        "strcspn" | "strpbrk" => vec![until(usize::MAX, &|c| other.contains(&c)), Text(other)],
        "strstr" => {
            let needle = &other[..other.len() - 1];
            let end = (0..text.len()).find(|&end| text[..end].ends_with(needle)).unwrap_or(text.len());
            vec![Text(text[..end].to_vec()), Text(other)]
        }
        _ if name.contains("cmp") => comparison(name, rng, &text, &other, limit),
        _ => panic!("{name} has no test"),
    }
}

/// Copies the routines to a new address.
fn load() -> usize {
    let code = Fenced::new();
    code.0[..exact::code().len()].copy_from_slice(exact::code());
    code.0.as_ptr() as usize
}

#[test]
fn routines_agree_with_glibc_and_read_nothing_more() {
    let base = load();
    let mut pages = [Fenced::new(), Fenced::new()];
    // SAFETY: the name is a C string, and there is no base locale.
    let locale = unsafe { libc::newlocale(libc::LC_ALL_MASK, c"C".as_ptr(), std::ptr::null_mut()) } as usize;
    let mut rng = Rng::with_seed(1);
    assert!(exact::offset("strlen").is_some());
    for (name, offset) in exact::routines() {
        let (size, alphabet) = match name {
            _ if name.starts_with('w') => (4, vec![1, 0x100, 0x101, i32::MAX, i32::MIN, -1]),
            _ if name.contains("case") => (1, b"aAzZiI@[`{".map(i32::from).to_vec()),
            _ => (1, b"abc\x80\xff".map(i32::from).to_vec()),
        };
        for round in 0..2000 {
            let args = arguments(name, &mut rng, &alphabet);
            // glibc gets the same characters with room after them, since it does read further.
            let mut run = |routine, fenced| {
                let mut registers = [locale; 4];
                for (index, arg) in args.iter().enumerate() {
                    registers[index] = match arg {
                        Number(number) => *number,
                        Text(text) if fenced => pages[index].put_last(text, size),
                        Text(text) => pages[index].put(0, text, size),
                    };
                }
                let result = call(routine, 0, registers);
                let Text(first) = &args[0] else { unreachable!() };
                let stored =
                    pages[0].0[registers[0] - pages[0].0.as_ptr() as usize..][..size * first.len()].to_vec();
                let result = match name {
                    "__memcmpeq" => i64::from(result as i32 != 0),
                    _ if name.contains("cmp") && size == 4 => (result as i32).signum().into(),
                    _ if name.contains("cmp") => (result as i32).into(),
                    // A pointer, relative to the first argument.
                    _ if result >= PAGE => -1 - (result - registers[0]) as i64,
                    _ => result as i64,
                };
                (result, stored)
            };
            assert_eq!(run(base + offset, true), run(glibc(name), false), "{name}, round {round}");
        }
    }
}

#[test]
fn memrchr_reads_nothing_before_its_match() {
    let base = load();
    let start = Fenced::new().put(0, &[7, 1, 2], 1);
    assert_eq!(call(base + exact::offset("memrchr").unwrap(), 0, [start - 100, 7, 103, 0]), start);
}

#[test]
fn differences_beyond_ascii_are_left_to_glibc() {
    extern "C" fn fallback(a: usize, b: usize, c: usize, d: usize) -> usize {
        a ^ b ^ c ^ d
    }
    let base = load();
    let routine = base + exact::offset("strncasecmp_l").unwrap();
    let compare = |left: &[u8; 3], right: &[u8; 3]| {
        let args = [left.as_ptr() as usize, right.as_ptr() as usize, 3, 77];
        call(routine, fallback as *const () as usize, args) == fallback(args[0], args[1], 3, 77)
    };
    assert!(compare(b"a\xc9\0", b"A\xe9\0"));
    assert!(compare(b"aI\0", b"A\xfd\0"));
    assert!(!compare(b"a\xc9\0", b"A\xc9\0"));
}
