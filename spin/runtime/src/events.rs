//! What happens to a process, for those that only watch: the trace, and `--study`.
//!
//! The rest of the runtime announces each event, and knows nothing of what is recorded or how.

use std::ops::Range;

use policy::Use;
use serde_json::json;
use taint::{Label, Run};
use wire::delta::Delta;
use wire::keys::{Request, StandIn};
use wire::local::Release;

use crate::guest::Task;
use crate::guest::migration::report::{Note, Refusal};
use crate::{study, trace};

pub enum Event<'a> {
    /// A program is about to be loaded. The first is the one on the command line.
    Program {
        name: &'a [u8],
        is_first: bool,
    },
    Forked,
    /// A new twin has joined its domain.
    Woken {
        is_traced: bool,
    },
    Exec,
    Exit(i32),
    /// The thread is about to run natively, or to make a system call.
    Native,
    Tracked,
    /// The thread is at a function's entry or return.
    Hook,
    /// A call has put a resource's bytes in these buffers.
    Read {
        call: &'a str,
        path: &'a [u8],
        buffers: &'a [Range<u64>],
    },
    /// For the first time, the program has used a file or an address that no rule names.
    FileUse {
        path: &'a str,
        what: Use,
        is_new: bool,
    },
    AddressUse {
        field: &'a str,
        address: &'a str,
    },
    /// A system call is about to be refused for these labelled bytes.
    Offence(&'a [Run]),
    /// An instruction has stopped for a value with this label.
    Obstacle(Label),
    /// `epoch` is that of the move that brought word of it from a twin.
    Refusal {
        refusal: &'a Refusal,
        epoch: Option<u64>,
    },
    Release {
        release: &'a Release,
        epoch: Option<u64>,
    },
    /// What a twin has noted under `--study`.
    Note(&'a Note),
    /// Home is about to make a system call for a twin, or to use shared memory for it.
    Errand {
        call: &'a str,
        peer: &'a str,
    },
    Outage {
        call: &'a str,
        peer: &'a str,
        reason: &'a str,
    },
    Stop {
        reason: &'a str,
        function: Option<&'a str>,
    },
    /// A call visit is about to be sent.
    Call {
        number: u64,
        key: &'a StandIn,
        request: &'a Request,
    },
    /// The call visit of this number has ended.
    Reply {
        number: u64,
        function: &'a str,
        bytes: usize,
        failure: Option<&'a str>,
    },
    // The steps of a move, in order.
    Leaving {
        to: &'a str,
        cause: &'a str,
    },
    /// The process is about to be redacted.
    Departing,
    /// A twin is ready, whose planting began at this time on the monotonic clock.
    Planted {
        since: u64,
    },
    /// Home says so just after sending, and a twin just before.
    Sent {
        to: &'a str,
        delta: &'a Delta,
        bytes: usize,
        first: bool,
    },
    /// The delta is about to be applied.
    Received {
        from: &'a str,
        delta: &'a Delta,
        bytes: usize,
    },
    Arrived,
}

#[inline]
pub fn announce(task: &mut Task, event: Event) {
    match event {
        Event::Program { name, is_first } => trace::program(task, name, is_first),
        Event::Forked => trace::birth(task),
        Event::Woken { is_traced } => trace::start(task, is_traced, None),
        Event::Exec => trace::pause(task),
        Event::Exit(status) => trace::exit(task, status),
        Event::Native => trace::mode(task, false),
        Event::Tracked => trace::mode(task, true),
        Event::Hook => study::on_hook(task),
        Event::Read { call, path, buffers } => study::on_read(task, call, path, buffers),
        Event::FileUse { path, what, is_new } => {
            let (look, write) = (what == Use::Look, what == Use::Write);
            trace::event(task, "use", || json!({ "path": path, "look": look, "write": write, "new": is_new }))
        }
        Event::AddressUse { field, address } => trace::event(task, "use", || json!({ field: address })),
        Event::Offence(runs) => study::on_offence(task, runs),
        Event::Obstacle(label) => study::on_obstacle(task, label),
        Event::Refusal { refusal: Refusal { call, reason, stack }, epoch } => trace::event(
            task,
            "refuse",
            || json!({ "call": call, "reason": reason, "function": task.process.objects.describe(stack), "epoch": epoch }),
        ),
        Event::Release { release: Release { function, secrets, bytes }, epoch } => trace::event(
            task,
            "release",
            || json!({ "function": function, "secrets": secrets, "bytes": bytes, "epoch": epoch }),
        ),
        Event::Note(note) => study::trace_note(task, note),
        Event::Errand { call, peer } => {
            trace::event(task, "errand", || json!({ "call": call, "peer": peer }))
        }
        Event::Outage { call, peer, reason } => {
            trace::event(task, "fault", || json!({ "call": call, "peer": peer, "reason": reason }))
        }
        Event::Stop { reason, function } => {
            trace::event(task, "stop", || json!({ "reason": reason, "function": function }))
        }
        Event::Call { number, key, request } => trace::call(task, number, key, request),
        Event::Reply { number, function, bytes, failure } => {
            trace::reply(task, number, function, bytes, failure)
        }
        Event::Leaving { to, cause } => study::on_move(task, to, cause),
        Event::Departing => trace::departure(task),
        Event::Planted { since } => trace::planting(task, since),
        Event::Sent { to, delta, bytes, first } => trace::sent(task, to, delta, bytes, first),
        Event::Received { from, delta, bytes } => trace::received(task, from, delta, bytes),
        Event::Arrived => trace::arrival(task),
    }
}
