//! Where Spry's files are, unless an option says otherwise.

use std::env::var_os;
use std::path::PathBuf;

pub struct Places {
    /// Holds the policy and the key.
    pub config: PathBuf,
    /// Holds the socket and whatever Spry writes.
    pub state: PathBuf,
}

impl Places {
    /// Those of the user's own Spry if `spry init` has made one, and otherwise the machine's.
    pub fn in_use() -> Self {
        Self::personal().filter(|it| it.policy().exists()).unwrap_or_else(Self::system)
    }

    pub fn system() -> Self {
        Self { config: "/etc/spry".into(), state: "/run/spry".into() }
    }

    /// By the XDG Base Directory Specification. Root has none.
    pub fn personal() -> Option<Self> {
        let variable = |name| var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
        let place = |name, default| {
            Some(variable(name).or_else(|| Some(variable("HOME")?.join(default)))?.join("spry"))
        };
        let (config, state) =
            (place("XDG_CONFIG_HOME", ".config")?, place("XDG_STATE_HOME", ".local/state")?);
        (!rustix::process::geteuid().is_root()).then_some(Self { config, state })
    }

    pub fn policy(&self) -> PathBuf {
        self.config.join("policy.yaml")
    }

    pub fn key(&self) -> PathBuf {
        self.config.join("key")
    }

    pub fn socket(&self) -> PathBuf {
        self.state.join(crate::SOCKET_NAME)
    }
}
