//! Socket addresses, messages and interface requests.

use super::vectors::{self, MAX_ELEMENTS};
use crate::call::{Call, field};
use crate::output::{CONTROL_HEADER, Extent, When, control_messages};
use crate::span;

// Offsets in `msghdr` and `mmsghdr`.
const NAME: u64 = 0;
const NAME_LENGTH: u64 = 8;
const VECTOR: u64 = 16;
const VECTOR_LENGTH: u64 = 24;
const CONTROL: u64 = 32;
const CONTROL_LENGTH: u64 = 40;
const FLAGS: u64 = 48;
const TRANSFERRED: u64 = 56;
const BATCH_STRIDE: u64 = 64;

const MAX_ADDRESS: u64 = size_of::<libc::sockaddr_storage>() as u64;
const INTERFACE_NAME: u64 = libc::IFNAMSIZ as u64;
const INTERFACE_REQUEST: u64 = size_of::<libc::ifreq>() as u64;

fn read_address(call: &mut Call, address: u64, size: u64) {
    let size = size.min(MAX_ADDRESS);
    match call.load(address, 0, 2).map(|family| family as i32) {
        Some(libc::AF_INET) => call.read(address, size.min(8)),
        Some(libc::AF_INET6) => call.read(address, size.min(28)),
        Some(libc::AF_NETLINK) if size >= 12 => call.fields(address, &[(0, 2), (4, 8)]),
        // An abstract name starts with a NUL, and all of its bytes count.
        Some(libc::AF_UNIX) if size > 2 && call.load(address, 2, 1) != Some(0) => {
            call.read(address, 2);
            call.string(field(address, 2), size - 2);
        }
        _ => call.read(address, size),
    }
}

/// An address to read, followed by its size.
pub fn address(call: &mut Call, index: usize) {
    match call.arg(index) {
        0 => call.ignore(index + 1),
        address => read_address(call, address, call.arg(index + 1)),
    }
}

/// An optional address to fill, followed by a pointer to its size.
pub fn peer(call: &mut Call, index: usize) {
    match call.arg(index) {
        0 => call.ignore(index + 1),
        address => {
            call.pointer_argument(index + 1);
            call.resized(address, call.arg(index + 1), When::SUCCESS);
        }
    }
}

/// With `MSG_TRUNC`, TCP counts bytes that it discards instead of storing.
fn may_discard(call: &Call, flags: usize) -> bool {
    call.has(flags, libc::MSG_TRUNC as u32)
}

/// The buffer of `recvfrom`.
pub fn received(call: &mut Call, index: usize) {
    let (buffer, size) = (call.arg(index), call.arg(index + 1));
    if may_discard(call, index + 2) {
        call.may_write(buffer, size);
    } else {
        call.output(buffer, size, When::SUCCESS, Extent::Returned { unit: 1, skip: 0 });
    }
}

/// The inputs of a `msghdr`.
struct Header {
    name: u64,
    vector: u64,
    vector_length: u64,
    control: u64,
    control_length: u64,
}

impl Header {
    /// Reads a header, and lists the fields that count: a length or a pointer may make the other moot.
    fn read(call: &mut Call, at: u64) -> Self {
        let [vector_length, control_length] =
            [VECTOR_LENGTH, CONTROL_LENGTH].map(|offset| call.load(at, offset, 8).unwrap_or(0));
        let mut follow = |offset| call.follow(at, offset).unwrap_or(0);
        let header = Self {
            name: follow(NAME),
            vector: follow(VECTOR),
            vector_length,
            control: if control_length == 0 { 0 } else { follow(CONTROL) },
            control_length,
        };
        let name = if header.name == 0 { 8 } else { 12 };
        let control = if header.control_length == 0 { 0 } else { 8 };
        call.fields(at, &[(NAME, name), (VECTOR, 16), (CONTROL, control), (CONTROL_LENGTH, 8)]);
        header
    }
}

fn send(call: &mut Call, at: u64) {
    let header = Header::read(call, at);
    read_address(call, header.name, call.load(at, NAME_LENGTH, 4).unwrap_or(0));
    vectors::each_buffer(call, header.vector, header.vector_length, |call, data, size| call.read(data, size));
    call.read(header.control, header.control_length.min(CONTROL_HEADER));
    let memory = call.memory;
    control_messages(span(header.control, header.control_length), memory, |message| {
        call.read(message.start, message.end - message.start);
    });
}

fn receive(call: &mut Call, at: u64, flags: usize, when: When, extent: impl Fn(u64) -> Extent) {
    let header = Header::read(call, at);
    if header.name != 0 {
        call.resized(header.name, field(at, NAME_LENGTH), when);
    }
    if may_discard(call, flags) {
        vectors::each_buffer(call, header.vector, header.vector_length, |call, data, size| {
            call.may_write(data, size);
        });
    } else {
        vectors::fill(call, header.vector, header.vector_length, when, extent);
    }
    let control_length = field(at, CONTROL_LENGTH);
    call.output(header.control, header.control_length, when, Extent::Control { at: control_length });
    call.output(control_length, 8, when, Extent::Whole);
    call.output(field(at, FLAGS), 4, when, Extent::Whole);
}

/// The header of `sendmsg`.
pub fn outgoing(call: &mut Call, index: usize) {
    send(call, call.arg(index));
}

/// The header of `recvmsg`.
pub fn incoming(call: &mut Call, index: usize) {
    receive(call, call.arg(index), index + 1, When::SUCCESS, |skip| Extent::Returned { unit: 1, skip });
}

/// Visits each `mmsghdr`, with the results for which it was transferred.
fn each_message(call: &mut Call, index: usize, count: u64, visit: impl Fn(&mut Call, u64, When)) {
    for position in 0..count {
        let (at, when) = (field(call.arg(index), position * BATCH_STRIDE), When::Above(position as i64));
        visit(call, at, when);
        call.output(field(at, TRANSFERRED), 4, when, Extent::Whole);
        if call.load(at, 0, 8).is_none() {
            return;
        }
    }
}

/// The headers of `sendmmsg`, which also heeds `MSG_EOR` in each one's flags.
pub fn outgoing_batch(call: &mut Call, index: usize) {
    each_message(call, index, call.arg(index + 1).min(MAX_ELEMENTS), |call, at, _| {
        send(call, at);
        call.read(field(at, FLAGS), 1);
    });
}

/// The headers of `recvmmsg`, whose number the kernel does not limit.
pub fn incoming_batch(call: &mut Call, index: usize) {
    each_message(call, index, call.arg(index + 1), |call, at, when| {
        receive(call, at, index + 2, when, |skip| Extent::Stored { at: field(at, TRANSFERRED), skip });
    });
}

/// A `sock_fprog`: a count and a pointer to that many instructions.
pub fn filter(call: &mut Call, index: usize) {
    let program = call.arg(index);
    call.fields(program, &[(0, 2), (8, 8)]);
    if let (Some(count), Some(instructions)) = (call.load(program, 0, 2), call.load(program, 8, 8)) {
        call.read(instructions, 8 * count);
    }
}

/// An `ifreq` that names an interface, and gets an answer of `SIZE` bytes. The rest is copied out and back.
pub fn interface_query<const SIZE: u64>(call: &mut Call, index: usize) {
    let request = call.arg(index);
    call.string(request, INTERFACE_NAME);
    call.may_write(request, INTERFACE_REQUEST);
    call.write(field(request, INTERFACE_NAME), SIZE);
}

/// An `ifreq` that names an interface, and holds a setting of `SIZE` bytes.
pub fn interface_setting<const SIZE: u64>(call: &mut Call, index: usize) {
    let request = call.arg(index);
    call.string(request, INTERFACE_NAME);
    call.read(field(request, INTERFACE_NAME), SIZE);
    call.may_write(request, INTERFACE_REQUEST);
}

/// An `ifreq` that holds an interface's index, and gets its name.
pub fn interface_name(call: &mut Call, index: usize) {
    let request = call.arg(index);
    call.read(field(request, INTERFACE_NAME), 4);
    call.may_write(request, INTERFACE_REQUEST);
    call.output(request, INTERFACE_NAME, When::SUCCESS, Extent::Text);
}

/// An `ifconf`: a size and a pointer to a buffer, which is null to ask for the size.
pub fn interface_list(call: &mut Call, index: usize) {
    let list = call.arg(index);
    call.read(field(list, 8), 8);
    match call.load(list, 8, 8) {
        Some(0) | None => call.write(list, 4),
        Some(buffer) => call.resized(buffer, list, When::SUCCESS),
    }
}
