//! Spin's messages, on the program's standard error, wherever that now leads.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::platform::descriptors::{self, Own};
use crate::platform::sys;
use crate::spry::{self, Incident};

/// Where the program last stopped running.
static PLACE: AtomicU64 = AtomicU64::new(0);

pub fn say(message: &str) {
    wire::trace::write_within_limit(descriptors::program(2), format!("spin: {message}\n").as_bytes());
}

/// At home. Spry logs it too, since a daemon's standard error often leads nowhere.
pub fn fatal(message: &str) -> ! {
    say(message);
    spry::notify(Incident::Stop, "", message);
    sys::exit(crate::FAILURE)
}

/// For a panic. Spry is not told, since the panic may have come in the middle of a message to it.
pub fn internal_error(panic: &std::panic::PanicHookInfo) {
    let place = panic.location().map(ToString::to_string).unwrap_or_default();
    let (message, address) = (panic.payload_as_str().unwrap_or_default(), PLACE.load(Relaxed));
    // The runtime's own tables may be what is broken, so the kernel is asked.
    let maps = Own::Proc.read_text("thread-self/maps").unwrap_or_default();
    let guest = in_maps(&maps, address).unwrap_or_else(|| format!("{address:#x}"));
    say(&format!("internal error at {place}, with the program at {guest}: {message}"));
    sys::exit(crate::FAILURE)
}

pub fn note_place(address: u64) {
    PLACE.store(address, Relaxed);
}

/// The file that is mapped at an address, and the offset in that file.
fn in_maps(maps: &str, address: u64) -> Option<String> {
    maps.lines().find_map(|line| {
        let field = |index| {
            u64::from_str_radix(line.split(['-', ' ']).filter(|it| it.len() >= 8).nth(index)?, 16).ok()
        };
        let (start, end, offset) = (field(0)?, field(1)?, field(2)?);
        (start..end).contains(&address).then_some(())?;
        Some(format!("{}+{:#x}", &line[line.find('/')?..], address - start + offset))
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_panic_names_the_file_that_the_program_was_in() {
        let maps =
            "00400000-00401000 rw-p 00000000 00:00 0\n00500000-00600000 r-xp 00026000 fe:00 7  /lib/a b.so\n";
        assert_eq!(super::in_maps(maps, 0x500010).unwrap(), "/lib/a b.so+0x26010");
        assert_eq!([0x400000, 0x600000].map(|address| super::in_maps(maps, address)), [None, None]);
    }
}
