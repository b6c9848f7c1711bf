//! Applies a row of the table to the arguments of one call.

use crate::call::{Call, PATH_MAX};
use crate::output::{Extent, When};
use crate::usage::{Arg, Follow, Usage};
use crate::{Effects, Memory, Refusal};

pub fn describe(usage: &Usage, registers: &[u64; 6], memory: &dyn Memory) -> Result<Effects, Refusal> {
    match *usage {
        Usage::Refused(refusal) => Err(refusal),
        Usage::By(opcodes) => {
            let opcode = registers[opcodes.index] as u32 & opcodes.mask;
            let unknown = Refusal { errno: opcodes.unknown, why: "Spin does not know this operation" };
            let row = opcodes.rows.iter().find(|row| row.number == opcode).ok_or(unknown)?;
            describe(&row.usage, registers, memory)
        }
        Usage::Takes { args, blocks } => {
            let widths = std::array::from_fn(|index| args.get(index).map_or(0, |arg| arg.width()));
            let is_pointer = std::array::from_fn(|index| args.get(index).is_some_and(|arg| arg.is_pointer()));
            let effects = Effects { widths, blocks, is_pointer, ..Effects::default() };
            let is_directory = std::array::from_fn(|index| matches!(args.get(index), Some(Arg::Dir)));
            let mut call = Call { registers, widths, is_directory, memory, effects };
            for (index, arg) in args.iter().enumerate() {
                argument(&mut call, index, arg)?;
            }
            Ok(call.effects)
        }
    }
}

fn argument(call: &mut Call, index: usize, arg: &Arg) -> Result<(), Refusal> {
    let value = call.arg(index);
    match *arg {
        Arg::Without(bits, refusal) if call.has(index, bits) => return Err(*refusal),
        Arg::Flags(known) if call.has(index, !known) => {
            return Err(Refusal { errno: libc::EINVAL, why: "Spin does not know this flag" });
        }
        Arg::Unused | Arg::Short | Arg::Int | Arg::Long | Arg::Dir | Arg::Without(..) | Arg::Flags(_) => {}
        Arg::Fd => call.fd(value as i32),
        Arg::Path(follow) => path(call, index, follow),
        Arg::Text => call.string(value, PATH_MAX),
        Arg::In(size) => call.read(value, size),
        Arg::Fields(fields) => call.fields(value, fields),
        Arg::Out(size) => call.write(value, size),
        Arg::OutIfAny(size) => call.output(value, size, When::Above(0), Extent::Whole),
        Arg::MayOut(size) => call.may_write(value, size),
        Arg::InOut(size) => call.update(value, size),
        Arg::Reads(count, unit) => call.read(value, call.arg(count).saturating_mul(unit)),
        Arg::Fills(count, unit) => {
            let size = call.arg(count).saturating_mul(unit);
            call.output(value, size, When::SUCCESS, Extent::Returned { unit, skip: 0 });
        }
        Arg::MayFill(count, unit) => call.may_write(value, call.arg(count).saturating_mul(unit)),
        Arg::Resized => call.resized(value, call.arg(index + 1), When::SUCCESS),
        Arg::With(describer) | Arg::Buffer(describer) | Arg::Vector(describer) | Arg::IntWith(describer) => {
            describer(call, index)
        }
    }
    Ok(())
}

fn path(call: &mut Call, index: usize, rule: Follow) {
    let has = |flags, bit: i32| call.has(flags, bit as u32);
    let (follow, may_be_empty) = match rule {
        Follow::Yes => (true, false),
        Follow::No => (false, false),
        Follow::Unless(flags, bit) => (!call.has(flags, bit), false),
        Follow::At(flags) => (!has(flags, libc::AT_SYMLINK_NOFOLLOW), has(flags, libc::AT_EMPTY_PATH)),
        Follow::AtIfAsked(flags) => (has(flags, libc::AT_SYMLINK_FOLLOW), has(flags, libc::AT_EMPTY_PATH)),
    };
    call.path(index, follow, may_be_empty);
}
