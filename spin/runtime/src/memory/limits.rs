//! The resource limits that would otherwise fall on the runtime along with the program.
//!
//! The program sees and sets the values kept here, and the kernel's hard limits stay as high as they can be.
//!
//! | Limit | Applied by |
//! | --- | --- |
//! | `RLIMIT_AS`, `RLIMIT_DATA` | The runtime, to the program's mappings alone |
//! | `RLIMIT_STACK` | The loader, at the next `execve` |
//! | `RLIMIT_FSIZE`, `RLIMIT_NPROC` | The kernel, as soft limits that the runtime lifts for its own work |

use std::ops::Range;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};

use super::Memory;
use super::mappings::{Kind, Mapping};
use crate::platform::sys::{Errno, Sys, overlap};

const KEPT: [Resource; 5] = [Resource::As, Resource::Data, Resource::Stack, Resource::Fsize, Resource::Nproc];
const UNLIMITED: u64 = libc::RLIM_INFINITY;

/// As in `struct rlimit`: the soft limit, and then the hard one.
pub type Limit = [u64; 2];

/// In the order of `KEPT`.
#[derive(Clone, Serialize, Deserialize)]
pub struct Limits([Limit; KEPT.len()]);

fn real(resource: Resource) -> Limit {
    let Rlimit { current, maximum } = getrlimit(resource);
    [current, maximum].map(|value| value.unwrap_or(UNLIMITED))
}

fn set_real(resource: Resource, [soft, hard]: Limit) -> Sys<()> {
    setrlimit(resource, Rlimit { current: Some(soft), maximum: Some(hard) })
}

fn kernel_applies(resource: Resource) -> bool {
    matches!(resource, Resource::Fsize | Resource::Nproc)
}

impl Limits {
    /// Makes the limits that `spin` was started with the program's, and raises the kernel's as far as it may.
    pub fn take_over() -> Limits {
        let limits = Limits(KEPT.map(real));
        for resource in KEPT.into_iter().filter(|&resource| resource != Resource::Stack) {
            let [soft, hard] = real(resource);
            let raise = |hard| set_real(resource, [if kernel_applies(resource) { soft } else { hard }, hard]);
            let _ = raise(UNLIMITED).or_else(|_| raise(hard));
        }
        limits
    }

    /// The resource with this number, if its limit is kept here.
    pub fn kept(number: u32) -> Option<Resource> {
        KEPT.into_iter().find(|&resource| resource as u32 == number)
    }

    fn index(resource: Resource) -> usize {
        KEPT.iter().position(|&kept| kept == resource).expect("the limit is one that is kept")
    }

    pub fn get(&self, resource: Resource) -> Limit {
        let kept = self.0[Self::index(resource)];
        if !kernel_applies(resource) {
            return kept;
        }
        // Another process may have changed the kernel's.
        let [soft, hard] = real(resource);
        [soft, hard.min(kept[1]).max(soft)]
    }

    pub fn soft(&self, resource: Resource) -> u64 {
        self.get(resource)[0]
    }

    /// Does some of the runtime's own work with the program's soft limit out of the way. One that another
    /// process has imposed stays.
    pub fn lifted<R>(&self, resource: Resource, work: impl FnOnce() -> R) -> R {
        let [soft, _] = self.0[Self::index(resource)];
        let current = (soft != UNLIMITED).then(|| real(resource));
        let Some([_, hard]) = current.filter(|&[real, hard]| real == soft && soft < hard) else {
            return work();
        };
        // Moving a soft limit below the hard one cannot fail.
        let _ = set_real(resource, [hard, hard]);
        let result = work();
        let _ = set_real(resource, [soft, hard]);
        result
    }

    /// The caller has checked that the program may.
    pub fn set(&mut self, resource: Resource, [soft, hard]: Limit) -> Sys<()> {
        if kernel_applies(resource) {
            set_real(resource, [soft, hard.max(real(resource)[1])])?;
        }
        self.0[Self::index(resource)] = [soft, hard];
        Ok(())
    }
}

/// Whether the kernel would count such memory towards `RLIMIT_DATA`.
pub fn is_data(is_private: bool, protection: i32) -> bool {
    is_private && protection & libc::PROT_WRITE != 0
}

impl Mapping {
    pub fn is_data(&self) -> bool {
        is_data(self.kind != Kind::Shared, self.protection)
    }
}

impl Memory {
    /// Fails if the program's limits do not allow a mapping at `range`, in place of whatever is there and
    /// at `leaving`.
    pub fn check_limits(&self, range: &Range<u64>, is_data: bool, leaving: &Range<u64>) -> Sys<()> {
        let length = |range: &Range<u64>| range.end - range.start;
        let exceeds = |resource, counts: fn(&Mapping) -> bool| {
            let limit = self.limits.soft(resource);
            if limit == UNLIMITED {
                return false;
            }
            let counted =
                || self.mappings.iter().filter(|(_, mapping)| counts(mapping)).map(|(part, _)| part);
            let within =
                |whole| counted().filter_map(|part| overlap(&part, whole)).map(|it| length(&it)).sum::<u64>();
            let freed = within(range) + within(leaving);
            // The first stack is mapped in full, where the kernel's would grow as it is used.
            let used = counted().map(|part| length(&part)).sum::<u64>() - within(&self.first_stack);
            length(range) > freed && used + (length(range) - freed) > limit
        };
        if exceeds(Resource::As, |_| true) || is_data && exceeds(Resource::Data, Mapping::is_data) {
            return Err(Errno::NOMEM);
        }
        Ok(())
    }
}
