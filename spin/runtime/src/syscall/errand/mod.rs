//! Errands: the system calls that home makes for a twin which [cannot leave](crate::summaries::traces).
//!
//! Home gets the call's arguments and the bytes that the kernel is to read, and nothing else of the process. The buffers
//! are packed into one area, since their own addresses would show how deep the stack is. Those in shared mappings stay
//! where they are.

pub mod home;
mod layout;
pub mod twin;

use libc::*;
use syscalls::Family;
use taint::layout::{PAGE, PROGRAM_END};
use wire::delta::Span;

use super::Call;
use crate::memory::Memory;
use crate::platform::sys::extent;

/// Far from where any mapping is placed.
const AREA: u64 = PROGRAM_END / 2;
/// The most bytes that one errand's buffers may have.
const MOST_ROOM: u64 = 64 << 20;

/// For a message: the pages of an area that are not all zeroes.
fn pages_of(area: &[u8]) -> Vec<Span> {
    let pages = (0..).step_by(PAGE as usize).zip(area.chunks(PAGE as usize));
    let used =
        pages.filter_map(|(start, page)| Some((start, &page[..=page.iter().rposition(|&it| it != 0)?])));
    used.map(|(start, data)| Span { start, data: data.into() }).collect()
}

/// The other way. There is none for pages that do not fit.
fn area_of(room: u64, pages: &[Span]) -> Option<Vec<u8>> {
    let mut area = vec![0; (room <= MOST_ROOM).then_some(room)? as usize];
    for Span { start, data } in pages {
        area.get_mut(*start as usize..)?.get_mut(..data.len())?.copy_from_slice(data);
    }
    Some(area)
}

/// Home's copy of the program is out of date, so a call cannot be about its memory, its registers or a handler.
fn can_be_errand(call: &Call, memory: &Memory) -> bool {
    let is_about_process = matches!(call.family, Family::Map | Family::Clone | Family::Exec)
        || call.is_futex() && !memory.is_shared(&extent(call.arguments[0], 1))
        || call.waiting_mask(memory).is_some();
    !is_about_process
        && !matches!(call.number, SYS_shmat | SYS_shmdt | SYS_mlock | SYS_mlock2 | SYS_munlock | SYS_mlockall)
        && !matches!(
            call.number,
            SYS_msync | SYS_mincore | SYS_mbind | SYS_arch_prctl | SYS_prctl | SYS_seccomp
        )
        && !matches!(call.number, SYS_rt_sigreturn | SYS_sigaltstack | SYS_pause | SYS_exit)
        && !matches!(call.number, SYS_set_tid_address | SYS_set_robust_list)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_area_travels_without_its_zeroes_and_must_fit_its_room() {
        let mut area = vec![0; 3 * PAGE as usize + 5];
        (area[7], area[3 * PAGE as usize + 4]) = (1, 2);
        let pages = pages_of(&area);
        assert_eq!(Vec::from_iter(pages.iter().map(|it| it.data.len())), [8, 5]);
        assert_eq!(area_of(area.len() as u64 - 1, &pages), None);
        assert_eq!(area_of(MOST_ROOM + 1, &pages), None);
        assert_eq!(area_of(area.len() as u64, &pages), Some(area));
    }
}
