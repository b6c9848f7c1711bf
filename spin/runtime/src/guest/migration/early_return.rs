//! Going home as soon as a visit's work is done.
//!
//! A process stays abroad until it needs something at home, since it may need the peer again first. But the
//! code after a summarised call runs quicker at home, where it is warm. So a twin learns after which calls it
//! is never needed, and leaves when they return. Now and then it stays, to see whether that still holds.

use std::collections::BTreeMap;

use crate::platform::tricks::Trick;

/// How many visits in a row must have had no more use for the twin. It doubles when the prediction proves wrong.
const FIRST_PROOF: u32 = 8;
const CHECK_EVERY: u32 = 32;

#[derive(Default)]
pub struct ReturnPredictor {
    /// By return address.
    known: BTreeMap<u64, Prediction>,
    /// The call that has returned on this visit, if the twin has not been needed since.
    watched: Option<u64>,
}

struct Prediction {
    streak: u32,
    proof: u32,
}

impl ReturnPredictor {
    /// The outermost call has returned, and left no label in a register. Says whether to go home now.
    pub fn leaves_at(&mut self, address: u64) -> bool {
        self.needed_here();
        let prediction = self.known.entry(address).or_insert(Prediction { streak: 0, proof: FIRST_PROOF });
        let leaves = Trick::EarlyReturn.is_on()
            && prediction.streak >= prediction.proof
            && !prediction.streak.is_multiple_of(CHECK_EVERY);
        prediction.streak = prediction.streak.wrapping_add(leaves.into());
        self.watched = (!leaves).then_some(address);
        leaves
    }

    /// The program has used a labelled byte or a resource of this domain's.
    pub fn needed_here(&mut self) {
        if let Some(prediction) = self.watched.take().and_then(|address| self.known.get_mut(&address)) {
            let was_formed = std::mem::take(&mut prediction.streak) >= prediction.proof;
            prediction.proof = prediction.proof.saturating_mul(if was_formed { 2 } else { 1 });
        }
    }

    /// The visit ends, perhaps because the program makes a call that only home can.
    pub fn leaving(&mut self, for_call: bool) {
        if let Some(prediction) = self.watched.take().and_then(|address| self.known.get_mut(&address)) {
            prediction.streak = prediction.streak.wrapping_add(for_call.into());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of these visits end early.
    fn visit(predictor: &mut ReturnPredictor, times: usize, is_needed_after: bool) -> usize {
        let once = |_: &usize| {
            let leaves = predictor.leaves_at(1);
            if is_needed_after {
                predictor.needed_here();
            }
            predictor.leaving(true);
            leaves
        };
        (0..times).filter(once).count()
    }

    #[test]
    fn a_prediction_takes_proof_is_checked_and_takes_more_once_it_has_been_wrong() {
        let predictor = &mut ReturnPredictor::default();
        assert_eq!(visit(predictor, 100, true), 0);
        assert_eq!([8, 24, 1, 21].map(|times| visit(predictor, times, false)), [0, 24, 0, 21]);
        assert_eq!([10, 100].map(|times| visit(predictor, times, true)), [10, 0]);
        assert_eq!([16, 1].map(|times| visit(predictor, times, false)), [0, 1]);
    }
}
