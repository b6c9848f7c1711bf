//! Reasons to refuse a call, other than a labelled input.

mod aliases;
mod bounds;
mod closed_world;
mod other_inputs;
mod resident;
mod seccomp;

pub use self::aliases::{
    check_inherited_descriptors, has_secret_files, keep_secrets_in_place, name_by_inode, open_descriptors,
    screen_opened, secret_behind, secret_name_of,
};
pub use self::closed_world::confine;
pub use self::other_inputs::refuse_other_input;
pub use self::resident::{heap_objection, refuse_resident_input};
pub use self::seccomp::{filter, punish, seccomp, seccomp_prctl};
