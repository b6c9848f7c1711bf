//! How many twins one of home's hosts has here, and which go when there are too many.
//!
//! Each twin holds a permit until it has gone. An idle one waits on `evictions`, which serves its waiters in
//! order, so a permit added there reaches whichever has been idle longest.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore, SemaphorePermit};
use tokio::time::{Instant, timeout, timeout_at};

/// Each holds its images in memory, and keeps a core busy.
const PLANTINGS: usize = 4;

pub type TwinPermit = OwnedSemaphorePermit;

pub struct Pool {
    most: usize,
    plantings: Semaphore,
    twins: Arc<Semaphore>,
    evictions: Semaphore,
    /// One planting at a time waits for room, so that any permit in `evictions` is its own.
    looking: Mutex<()>,
}

impl Pool {
    pub fn new(most: usize) -> Self {
        let (plantings, twins) = (Semaphore::new(PLANTINGS), Arc::new(Semaphore::new(most)));
        Self { most, plantings, twins, evictions: Semaphore::new(0), looking: Mutex::new(()) }
    }

    /// Waits for a turn to plant, and a permit for the twin. Not cancel-safe.
    pub async fn reserve(&self, limit: Duration) -> Result<(SemaphorePermit<'_>, TwinPermit)> {
        let deadline = Instant::now() + limit;
        let queue = async { (self.plantings.acquire().await, self.looking.lock().await) };
        let (turn, _looking) =
            timeout_at(deadline, queue).await.ok().context("too many plantings are waiting; try again")?;
        if self.twins.available_permits() == 0 {
            self.evictions.add_permits(1);
        }
        let permit = timeout_at(deadline, self.twins.clone().acquire_owned()).await.ok();
        self.evictions.forget_permits(1);
        let busy =
            || format!("all {} of its twins are busy; the owner can raise `most` under `twins`", self.most);
        Ok((turn?, permit.with_context(busy)??))
    }

    /// Returns when a twin that is idle from now on must go.
    pub async fn await_eviction(&self, idle: Duration) {
        if !idle.is_zero()
            && let Ok(Ok(eviction)) = timeout(idle, self.evictions.acquire()).await
        {
            eviction.forget();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BRIEF: Duration = Duration::from_millis(5);
    const LONG: Duration = Duration::from_secs(20);

    #[tokio::test]
    async fn plantings_take_turns() {
        let (pool, mut turns) = (Pool::new(10), Vec::new());
        for _ in 0..PLANTINGS {
            turns.push(pool.reserve(BRIEF).await.unwrap().0);
        }
        assert!(pool.reserve(BRIEF).await.unwrap_err().to_string().contains("too many plantings"));
        let (next, _) = tokio::join!(pool.reserve(LONG), async { turns.pop().map(drop) });
        assert!(next.is_ok());
    }

    #[tokio::test]
    async fn a_planting_that_gives_up_evicts_nobody_later() {
        let pool = Pool::new(1);
        let _busy = pool.reserve(BRIEF).await.unwrap().1;
        assert!(pool.reserve(BRIEF).await.unwrap_err().to_string().contains("all 1 of its twins are busy"));
        assert!(timeout(BRIEF, pool.await_eviction(LONG)).await.is_err());
    }
}
