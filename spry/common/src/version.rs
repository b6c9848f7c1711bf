//! Tells whether a file has changed, without reading it.

use std::os::fd::AsFd;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// The kernel stamps files by a clock that ticks at least every 10 ms. Some file systems round that to two seconds.
const TICK: Duration = Duration::from_millis(20);
const COARSEST_TICK: Duration = Duration::from_millis(2020);

#[derive(Clone, Copy, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Version {
    device: u64,
    number: u64,
    pub size: u64,
    /// In seconds and nanoseconds.
    pub modified: (i64, u64),
    changed: (i64, u64),
}

impl Version {
    pub fn of(file: impl AsFd) -> rustix::io::Result<Self> {
        Ok(Self::from_stat(&rustix::fs::fstat(file)?))
    }

    pub fn from_stat(stat: &rustix::fs::Stat) -> Self {
        Self {
            device: stat.st_dev,
            number: stat.st_ino,
            size: stat.st_size.cast_unsigned(),
            modified: (stat.st_mtime, stat.st_mtime_nsec),
            changed: (stat.st_ctime, stat.st_ctime_nsec),
        }
    }

    /// Until when a further write could leave the file's times as they are.
    pub fn settled(self) -> SystemTime {
        let (seconds, nanoseconds) = self.changed;
        UNIX_EPOCH + Duration::new(seconds.max(0).cast_unsigned(), nanoseconds as u32) + self.tick()
    }

    pub fn time_to_settle(self) -> Duration {
        self.settled().duration_since(SystemTime::now()).unwrap_or_default().min(self.tick())
    }

    fn tick(self) -> Duration {
        if self.changed.1 == 0 { COARSEST_TICK } else { TICK }
    }
}
