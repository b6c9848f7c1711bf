//! `mremap`, which takes labels along with the pages.

use std::ops::Range;

use libc::*;
use taint::Run;
use taint::layout::PAGE;

use super::mapping::pages;
use crate::memory::Memory;
use crate::memory::mappings::{Kind, Mapping};
use crate::platform::sys::{Errno, Sys, extent, page_of, syscall};

const MUST_MOVE: i32 = MREMAP_FIXED | MREMAP_DONTUNMAP;

/// Gives `old` a new length, and says where it is now.
pub(super) fn remap(memory: &mut Memory, old: Range<u64>, length: u64, flags: i32, wanted: u64) -> Sys {
    let must_move = flags & MUST_MOVE != 0;
    if length == 0 || flags & !(MUST_MOVE | MREMAP_MAYMOVE) != 0 || must_move && flags & MREMAP_MAYMOVE == 0 {
        return Err(Errno::INVAL);
    }
    let (_, mapping) = memory.mappings.at(old.start).ok_or(Errno::FAULT)?;
    let kept = extent(old.start, length.min(old.end - old.start));
    if !must_move && length == kept.end - kept.start {
        if kept != old {
            memory.unmap(&(kept.end..old.end))?;
        }
        return Ok(old.start);
    }
    let differs = |other: &Mapping| (other.kind, other.protection) != (mapping.kind, mapping.protection);
    if !memory.mappings.covers(&old) || memory.mappings.any(&old, differs) {
        return Err(Errno::FAULT);
    }
    let new = place(memory, &old, length, flags, wanted)?;
    let leaving = if new.start == old.start || flags & MREMAP_DONTUNMAP != 0 { 0..0 } else { old.clone() };
    memory.check_limits(&new, mapping.is_data(), &leaving)?;
    memory.freeze_title(&new);
    let runs = memory.labels().runs(kept.clone());
    if !runs.is_empty() {
        memory.exclude_native_threads();
    }
    memory.open(&old);
    memory.pause_watching(&old)?;
    let flags = if new.start == old.start { 0 } else { flags | MREMAP_FIXED };
    match kernel_remap(&old, &new, flags) {
        Err(Errno::FAULT) if mapping.kind == Kind::Anonymous => {
            if new.start != old.start {
                move_in_pieces(kept.clone(), new.start, flags)?;
            }
            let added = new.start + (kept.end - kept.start)..new.end;
            if !added.is_empty() {
                memory.map_anonymous(added, mapping.protection)?;
            }
        }
        result => result?,
    }
    if new.start == old.start {
        adopt(memory, old.end..new.end, mapping);
        return Ok(old.start);
    }
    if flags & MREMAP_DONTUNMAP != 0 {
        adopt(memory, old.clone(), mapping);
    } else if !old.is_empty() {
        memory.unmap(&old)?;
    }
    adopt(memory, new.clone(), mapping);
    for run in runs {
        memory.labels_mut().set(Run { start: run.start - old.start + new.start, ..run });
    }
    Ok(new.start)
}

fn place(memory: &Memory, old: &Range<u64>, length: u64, flags: i32, wanted: u64) -> Sys<Range<u64>> {
    let fits = |grown: &Range<u64>| flags & MUST_MOVE == 0 && memory.mappings.is_free(&(old.end..grown.end));
    match pages(old.start, length).ok().filter(fits) {
        Some(grown) => Ok(grown),
        None if flags & MREMAP_FIXED != 0 && wanted == old.start => Err(Errno::INVAL),
        None if flags & MREMAP_FIXED != 0 => pages(wanted, length),
        None if flags & MREMAP_MAYMOVE != 0 => memory.mappings.place(length, memory.mappings.ceiling),
        None => Err(Errno::NOMEM),
    }
}

fn kernel_remap(old: &Range<u64>, new: &Range<u64>, flags: i32) -> Sys<()> {
    // SAFETY: both ranges are the program's.
    unsafe { syscall!(SYS_mremap, old.start, old.end - old.start, new.end - new.start, flags, new.start) }
        .map(drop)
}

/// What the program knows as one mapping may be several to the kernel, since a move or a locked page
/// can split it for good.
fn move_in_pieces(from: Range<u64>, to: u64, flags: i32) -> Sys<()> {
    let length = from.end - from.start;
    match kernel_remap(&from, &extent(to, length), flags) {
        Err(Errno::FAULT) if length > PAGE => {
            let half = page_of(length / 2);
            move_in_pieces(extent(from.start, half), to, flags)?;
            move_in_pieces(from.start + half..from.end, to + half, flags)
        }
        result => result,
    }
}

/// Records pages that are like `model`. They may have contents, whether or not they can be written now.
fn adopt(memory: &mut Memory, range: Range<u64>, model: Mapping) {
    memory.record(range.clone(), model.kind, model.protection);
    memory.mappings.update(&range, |mapping| {
        mapping.on_fork = model.on_fork;
        mapping.note_written();
    });
}
