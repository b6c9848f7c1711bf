//! Other domains' hosts, and the link to each. `daemon::links` makes the links.

mod counters;
pub mod cpu;
mod failures;
mod host;
mod link;
mod roster;

pub use self::counters::{Counters, ErrorCounter, Latest, LiveCount};
use self::failures::Failures;
pub use self::host::Host;
pub use self::link::{Capture, Driver, Link, decode};
pub use self::roster::{Peers, address, dial_address, listen_address, of};
