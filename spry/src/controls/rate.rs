//! Holding each secret to its `rate`, exactly: the time of every release is kept for one period.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Mutex;
use std::time::Instant;

use anyhow::{Result, ensure};
use policy::Rate;
use spry_common::Locked;

#[derive(Default)]
pub struct Rates(Mutex<BTreeMap<String, VecDeque<Instant>>>);

impl Rates {
    /// Counts one release against all of its secrets, or if one has no room, against none.
    pub fn count(&self, rates: &[(&str, Rate)], now: Instant) -> Result<()> {
        let mut recent = self.0.locked();
        for &(secret, rate) in rates {
            let times = recent.entry(secret.to_owned()).or_default();
            times.drain(..times.partition_point(|&time| now - time >= rate.period));
            ensure!(
                times.len() < rate.count,
                "secret {secret} is at its `rate` of {rate}; wait, or ask its owner"
            );
        }
        rates.iter().for_each(|&(secret, _)| recent.entry(secret.to_owned()).or_default().push_back(now));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const PERIOD: Duration = Duration::from_secs(10);

    #[test]
    fn no_period_has_more_than_the_count() {
        let (rates, start, key) =
            (Rates::default(), Instant::now(), [("key", Rate { count: 2, period: PERIOD })]);
        let is_allowed = |&second: &u64| rates.count(&key, start + Duration::from_secs(second)).is_ok();
        assert_eq!(
            Vec::from_iter([0, 9, 9, 10, 11, 18, 19, 50, 50, 50].into_iter().filter(is_allowed)),
            [0, 9, 10, 19, 50, 50]
        );
    }

    #[test]
    fn a_release_that_one_secret_refuses_costs_the_other_nothing() {
        let (rates, now) = (Rates::default(), Instant::now());
        let [a, b] = ["a", "b"].map(|name| (name, Rate { count: 1, period: PERIOD }));
        rates.count(&[b], now).unwrap();
        assert!(
            rates
                .count(&[a, b], now)
                .unwrap_err()
                .to_string()
                .contains("secret b is at its `rate` of 1 in any 10s")
        );
        rates.count(&[a], now).unwrap();
    }
}
