//! What the names in a call mean, and so which domain is to perform it.

mod names;
mod parents;
mod route;

pub use self::names::{
    absolute, change_directory, chroot, outside_root, place, read_link, resolve, spelled_out,
    working_directory,
};
pub use self::parents::{Obstacle, read_answer};
pub use self::route::{Target, choose_access, origin, route};
