//! What `/proc/PID/cmdline` and `/proc/PID/environ` show.
//!
//! The kernel reads them from the strings on the program's first stack, whatever their labels, and any user
//! may read the first. So before a page of those strings can get a label, the kernel is pointed at a copy.

use std::ops::Range;

use super::Memory;
use crate::platform::sys::{Sys, overlap, page_of, page_up, syscall};

/// The addresses in `struct prctl_mm_map` that concern the program.
#[derive(Clone)]
pub struct Title {
    pub code: Range<u64>,
    pub stack: u64,
    /// The arguments, and then from `environment` on the environment.
    pub strings: Range<u64>,
    pub environment: u64,
}

impl Title {
    fn tell_kernel(&self) -> Sys<()> {
        let Title { code, stack, strings, environment } = self.clone();
        let no_new_executable = u64::from(u32::MAX) << 32;
        // SAFETY: the break stays the runtime's own, and the other addresses are only for display.
        unsafe {
            let brk = libc::sbrk(0) as u64;
            let map = [
                &[code.start, code.end, code.end, code.end, brk, brk, stack][..],
                &[strings.start, environment, environment, strings.end, 0, no_new_executable],
            ]
            .concat();
            syscall!(libc::SYS_prctl, libc::PR_SET_MM, libc::PR_SET_MM_MAP, map.as_ptr(), 8 * map.len())
                .map(drop)
        }
    }
}

impl Memory {
    /// Has `ps` and `/proc` show the program rather than `spin`, if the kernel allows it.
    pub fn show_title(&mut self, title: Title) {
        self.title = title.tell_kernel().ok().map(|()| title);
    }

    /// Must come before these places are labelled. If they are near the strings, what is shown stays as it is now.
    pub fn freeze_title(&mut self, places: &Range<u64>) {
        let is_near = |title: &mut Title| {
            overlap(&(page_of(title.strings.start)..page_up(title.strings.end)), places).is_some()
        };
        let Some(title) = self.title.take_if(is_near) else { return };
        let mut copy = vec![0; (title.strings.end - title.strings.start) as usize];
        // If the program has unmapped the strings, zeroes are shown.
        let _ = self.peek(title.strings.start, &mut copy);
        self.frozen_title = copy;
        let start = self.frozen_title.as_ptr() as u64;
        let moved = |address: u64| address - title.strings.start + start;
        let (strings, environment) = (start..moved(title.strings.end), moved(title.environment));
        if let Err(errno) = (Title { strings, environment, ..title }).tell_kernel() {
            crate::stderr::fatal(&format!(
                "the program stores a secret over its arguments or environment, and /proc cannot be kept from \
                 showing it ({errno}); allow prctl(PR_SET_MM) in the sandbox around spin"
            ));
        }
    }
}
