//! Renders docs/syscalls.md from the table, and checks the table against the C headers.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::Path;
use std::process::Command;

use crate::Refusal;
use crate::table::CALLS;
use crate::usage::{Arg, Row, Usage};

const INTRODUCTION: &str = "\
# System calls

```console
$ spin --policy policy.yaml -- perl -e 'syscall(425, 1, 0); print \"$!\\n\"'    # io_uring_setup
Function not implemented
```

Spin looks up every system call in one table, in `spin/syscalls`, which says what memory the kernel reads
and writes and which files and descriptors the call names. A call or operation that is not on this page fails
as it would on a kernel that lacks it, and so does the x32 ABI. A flag that Spin does not know never reaches the
kernel in a call on memory: `mmap` and `shmat` ignore it, as an older kernel would, and the rest fail.

This page is generated: `UPDATE_DOCS=1 cargo test -p syscalls` rewrites it.
";

fn errno_name(errno: i32) -> &'static str {
    match errno {
        libc::EINVAL => "EINVAL",
        libc::ENOPROTOOPT => "ENOPROTOOPT",
        libc::ENOSPC => "ENOSPC",
        libc::ENOSYS => "ENOSYS",
        libc::ENOTTY => "ENOTTY",
        libc::EOPNOTSUPP => "EOPNOTSUPP",
        libc::EPERM => "EPERM",
        _ => panic!("errno {errno} needs a name here"),
    }
}

#[derive(Default)]
struct Page {
    /// For each call with opcodes: the error for an unknown one, and those supported.
    operations: BTreeMap<&'static str, (i32, Vec<&'static str>)>,
    refused: BTreeMap<(&'static str, i32), Vec<String>>,
}

impl Page {
    fn refuse(&mut self, refusal: Refusal, what: String) {
        self.refused.entry((refusal.why, refusal.errno)).or_default().push(what);
    }

    /// Adds `row`, which is `call` itself or one of its operations.
    fn add(&mut self, call: &'static str, row: &Row) {
        match row.usage {
            Usage::Refused(refusal) if row.name == call => self.refuse(refusal, call.into()),
            Usage::Refused(refusal) => self.refuse(refusal, format!("{call}({})", row.name)),
            Usage::By(opcodes) => {
                self.operations.entry(call).or_insert((opcodes.unknown, Vec::new()));
                opcodes.rows.iter().for_each(|row| self.add(call, row));
            }
            Usage::Takes { args, .. } => {
                self.operations.entry(call).and_modify(|(_, names)| names.push(row.name));
                for arg in args {
                    if let Arg::Without(bits, refusal) = arg {
                        self.refuse(**refusal, format!("{call} with flag {bits:#x}"));
                    }
                }
            }
        }
    }
}

fn list(names: impl IntoIterator<Item = impl ToString>) -> String {
    let mut names: Vec<_> = names.into_iter().map(|name| name.to_string()).collect();
    names.sort();
    names.dedup();
    names.join(", ")
}

fn render() -> Result<String, std::fmt::Error> {
    let mut page = Page::default();
    CALLS.iter().for_each(|row| page.add(row.name, row));
    let mut text = format!("{INTRODUCTION}\n## Refused\n\n| Calls | Error | Why |\n| --- | --- | --- |\n");
    for ((why, errno), calls) in page.refused {
        writeln!(text, "| {} | {} | {why} |", list(calls), errno_name(errno))?;
    }
    text += "\n## Supported by operation\n\n| Call | Operations | Any other |\n| --- | --- | --- |\n";
    for (call, (unknown, names)) in page.operations {
        writeln!(text, "| {call} | {} | {} |", list(names), errno_name(unknown))?;
    }
    let supported = CALLS.iter().filter(|row| matches!(row.usage, Usage::Takes { .. }));
    writeln!(text, "\n## Supported\n\n{}", list(supported.map(|row| row.name)))?;
    Ok(text)
}

#[test]
fn the_page_is_current() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/syscalls.md");
    let page = render().unwrap();
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(&path, &page).unwrap();
    }
    let current = std::fs::read_to_string(path).unwrap() == page;
    assert!(current, "docs/syscalls.md is stale; run UPDATE_DOCS=1 cargo test -p syscalls");
}

/// Runs the C compiler on `source`, and returns what it prints.
fn compile(source: &str, options: &[&str]) -> String {
    let file = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
    std::fs::write(&file, source).unwrap();
    let output = Command::new("cc").args(options).arg(file.path()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn every_call_in_the_kernel_headers_has_its_row() {
    let macros = compile("#include <asm/unistd_64.h>\n", &["-E", "-dM"]);
    let calls: Vec<_> =
        macros.lines().filter_map(|line| line.strip_prefix("#define __NR_")?.split_once(' ')).collect();
    assert!(calls.len() > 300);
    for (name, number) in calls {
        assert_eq!(crate::name(number.parse().unwrap()), name);
    }
}

/// Appends a C assertion for each opcode below `rows` that the headers define.
fn assert_opcodes(rows: &[Row], source: &mut String) {
    for row in rows {
        let Usage::By(opcodes) = row.usage else { continue };
        for Row { name, number, .. } in opcodes.rows {
            assert_eq!(opcodes.rows.iter().filter(|other| other.number == *number).count(), 1, "{name}");
            *source += &format!("#ifdef {name}\n_Static_assert({name} == {number}u, \"{name}\");\n#endif\n");
        }
        assert_opcodes(opcodes.rows, source);
    }
}

#[test]
fn opcodes_have_the_numbers_in_the_headers() {
    let headers = "fcntl.h sys/mman.h sys/socket.h sys/epoll.h sys/prctl.h sys/shm.h sys/sem.h sys/msg.h netinet/in.h \
        netinet/tcp.h netinet/udp.h netinet/icmp6.h asm/termbits.h asm/ioctls.h asm/prctl.h linux/fs.h \
        linux/fiemap.h linux/futex.h linux/keyctl.h linux/netlink.h linux/random.h linux/seccomp.h \
        linux/sockios.h linux/tls.h";
    let mut source: String = headers.split(' ').map(|header| format!("#include <{header}>\n")).collect();
    assert_opcodes(CALLS, &mut source);
    compile(&source, &["-D_GNU_SOURCE", "-fsyntax-only"]);
}
