//! Whatever is done to a delta, home refuses it or applies it, and its file mapping stays as it was.

use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use policy::Policy;
use proptest::prelude::any;
use proptest::sample::Index;
use taint::layout::PAGE;
use taint::{Cpu, Label, regs};
use wire::delta::{Class, Deferred, Extent, Fault, OpenCall, Page, Report, Run, Snapshot, Span, Stall};

#[path = "../../../../../../tests/faults.rs"]
mod faults;

use self::faults::{faults, for_all, nudge};
use super::*;
use crate::guest::lifecycle::Inherited;
use crate::guest::settings::Settings;
use crate::memory::READ_WRITE;
use crate::memory::limits::Limits;
use crate::platform::descriptors::Own;

const POLICY: &str = "{version: 1, home: cdn, domains: {cdn: {}, customer: {}},
    secrets: {ours: {owner: cdn}, theirs: {owner: customer}, both: {owner: customer, readers: [cdn]}}}";
const CODE: u64 = 0x10_0000;
const DATA: u64 = CODE + PAGE;
const SHARED: u64 = DATA + 2 * PAGE;

fn process() -> Process {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    write!(file, "{POLICY}{:1$}", "", PAGE as usize).unwrap();
    let view = Policy::load(file.path()).unwrap().view("cdn");
    let ((files, ignored), limits) = (Default::default(), Limits::take_over());
    let mut process = Process::new(
        Inherited { view, settings: Settings::default(), files, ignored, limits },
        |_| unreachable!(),
        fastpath::FastPath::new(crate::platform::switch::MEANS, &[]),
    )
    .unwrap();
    Own::Spry.set(UnixStream::pair().unwrap().0).unwrap();
    Own::Pagemap.set(File::open("/proc/self/pagemap").unwrap()).unwrap();
    let (memory, runnable) = (&mut process.memory, libc::PROT_READ | libc::PROT_EXEC);
    memory.map(CODE..DATA, runnable, libc::MAP_PRIVATE, file.as_raw_fd(), 0).unwrap();
    memory.map_anonymous(DATA..SHARED, READ_WRITE).unwrap();
    memory.map(SHARED..SHARED + PAGE, READ_WRITE, libc::MAP_SHARED | libc::MAP_ANONYMOUS, -1, 0).unwrap();
    memory.watch_writes(None).unwrap();
    process
}

/// What home sends with a secret of its own left behind, and a fair answer.
fn visit(process: &mut Process) -> (Delta, Delta) {
    let label: Label = process.secrets.label_of(|name| name == "ours");
    process.label(DATA..DATA + 32, label);
    let mut registers = Cpu::new().flatten();
    let labelling = process.redact("customer", None, &mut registers).unwrap();
    let thread = Thread { registers: Some(lines::pack(&registers)), rip: CODE, ..Thread::default() };
    let descriptors =
        [(3, Descriptor { owner: "customer".into(), handle: 9, ..Descriptor::default() })].into();
    let sent = Delta { thread: Some(thread), labelling: Some(labelling), descriptors, ..Delta::default() };

    let mut answer = Delta { epoch: 1, layout: Some(process.memory.layout()), ..sent.clone() };
    answer.pages = vec![Page {
        address: DATA + PAGE,
        lines: 6,
        words: vec![!0, 1].into(),
        data: vec![7; 64].into(),
        zeroed: 4,
    }];
    let parcel = Snapshot { spans: vec![Span { start: DATA + 64, data: vec![1; 8] }], ..Snapshot::default() }
        .encode_to_vec();
    let labelling = answer.labelling.as_mut().unwrap();
    labelling.classes.extend([
        Class { secrets: vec!["both".into()], holder: "cdn".into(), parcel, ..Class::default() },
        Class { secrets: vec!["theirs".into()], holder: "customer".into(), ..Class::default() },
    ]);
    let runs = [(DATA + 64, 1), (DATA + PAGE - 4, 2), (regs::GPRS.start, 2)];
    labelling.runs.extend(runs.map(|(place, class)| Run { place, length: 8, class, shift: 0 }));
    let (arguments, room) = (vec![0; 6], vec![Extent { start: DATA, end: DATA + 8 }]);
    answer.thread.as_mut().unwrap().calls =
        vec![OpenCall { sp: DATA, arguments, room, ..OpenCall::default() }];
    let (shared, stall) = (vec![Span { start: SHARED, data: vec![1] }], Some(Stall::default()));
    let deferred = Some(Deferred {
        touched: vec![3],
        directory: Some(b"/".into()),
        shared,
        stall,
        wakes: vec![DATA],
        closed: vec![],
    });
    let fault = Some(Fault { signal: libc::SIGSEGV, code: 1, address: 0 });
    answer.report = Some(Report { deferred, fault, ..Report::default() });
    (sent, answer)
}

/// The numbers that say where memory is written.
fn numbers(delta: &mut Delta) -> Vec<&mut u64> {
    let (layout, labelling) = (delta.layout.as_mut().unwrap(), delta.labelling.as_mut().unwrap());
    let mut numbers = vec![&mut layout.brk, &mut layout.births];
    numbers.extend(layout.mappings.iter_mut().flat_map(|it| [&mut it.start, &mut it.end, &mut it.birth]));
    numbers.extend(
        delta.pages.iter_mut().flat_map(|page| [&mut page.address, &mut page.lines, &mut page.zeroed]),
    );
    for run in &mut labelling.runs {
        numbers.extend([&mut run.place, &mut run.length, bytemuck::cast_mut(&mut run.shift)]);
    }
    numbers
}

#[test]
fn a_damaged_delta_is_refused_or_applied_and_never_touches_code() {
    let mut process = process();
    let (layout, code) = (process.memory.layout(), process.memory.bytes(&(CODE..DATA)).unwrap());
    let mut outcomes = [0; 2];
    let cases = (proptest::option::of(faults()), any::<Index>(), nudge());
    for_all(4000, cases, |(faults, index, nudge)| {
        let (sent, mut answer) = visit(&mut process);
        process.vet("customer", &sent, answer.clone()).unwrap();
        let bytes = if let Some(faults) = faults {
            faults.apply(&answer.encode_to_vec(), &["cdn", "customer", "ours", "both"])
        } else {
            let mut numbers = numbers(&mut answer);
            let number = index.get_mut(&mut numbers);
            **number = nudge.apply(**number);
            answer.encode_to_vec()
        };
        let mut registers = Cpu::new().flatten();
        let vetted = decode(&bytes.clone().into()).and_then(|it| process.vet("customer", &sent, it));
        let applied = vetted.and_then(|Arrival { mut delta, .. }| {
            crate::visit::process::delta::take_memory(&mut process, &mut delta, &mut registers)
        });
        outcomes[usize::from(applied.is_ok())] += 1;
        if applied.is_ok() {
            process.redact("customer", None, &mut registers).unwrap();
        }
        assert_eq!(process.memory.bytes(&(CODE..DATA)).unwrap(), code);
        process.memory.clear_labels(0..regs::ALL.end);
        process.memory.pages.get_or_insert_default();
        process.memory.adopt_layout(&layout).unwrap();
    });
    assert!(outcomes.iter().all(|&count| count > 400), "refused and applied: {outcomes:?}");
}
