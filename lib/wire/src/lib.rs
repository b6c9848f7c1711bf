//! Messages between Spin, Spry and peers. The `.proto` files describe the conversations.

pub mod frame;
mod inode;
pub mod keys;
pub mod places;
pub mod sockets;
pub mod trace;

/// Raised whenever a message changes meaning. Both ends of every connection compare it first.
pub const VERSION: u32 = 4;

/// What the socket is called in a state directory.
pub const SOCKET_NAME: &str = "spry.sock";

/// The file there that holds home's view of the policy in force, as JSON.
pub const VIEW_NAME: &str = "spry.view";

/// The file there that lists home's secret, guarded and denied files, each by its [`local::Inode::listed`].
pub const PROTECTED_NAME: &str = "spry.protected";

/// How long a process goes without looking at that file again.
pub const VIEW_LAG: std::time::Duration = std::time::Duration::from_millis(50);

/// Where a restored twin finds its Spry, inside its own root.
pub const TWIN_SOCKET: &str = "/spry.sock";

/// Between a process and its own Spry.
pub mod local {
    include!(concat!(env!("OUT_DIR"), "/spin.local.rs"));
}

/// Between two copies of a process.
pub mod delta {
    include!(concat!(env!("OUT_DIR"), "/spin.delta.rs"));

    impl Class {
        /// Whether `domain` has the values of these bytes.
        pub fn is_held_by(&self, domain: &str) -> bool {
            self.holder == domain && !self.lost
        }

        /// Whether its bytes are holes in other domains, but have no label in their holder's.
        pub fn is_unlabelled(&self) -> bool {
            self.heap != 0 || self.secrets.is_empty()
        }
    }
}

/// Between two Sprys.
pub mod peer {
    include!(concat!(env!("OUT_DIR"), "/spin.peer.rs"));
}
