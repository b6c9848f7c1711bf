//! The labels that a twin may send home.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use taint::regs;
use wire::delta::{Class, Labelling, Run};

use super::Visit;
use crate::memory::mappings::{Kind, Mapping};
use crate::platform::sys::overlap;
use crate::secrets::{class_of, origin, origin_place};
use crate::visit::process::redact::{places_of, source_of};

/// No message could carry the values of more.
pub(super) const MOST_LABELLED: u64 = wire::frame::MAX_LENGTH as u64;

impl Visit<'_> {
    pub(super) fn labelling(&self, Labelling { classes, runs }: &Labelling) -> Result<()> {
        let (home, sent) = (&self.process.view.domain, self.sent.labelling.as_ref());
        let sent = sent.context("home sent no labels")?;
        let may_hold = |Class { holder, lost, .. }: &Class| {
            holder == self.peer
                || !lost && (holder == home || self.sent.recipient.as_ref() == Some(holder))
                || sent.classes.iter().any(|class| class.holder == *holder && class.lost == *lost)
        };
        let is_sound =
            |class: &Class| may_hold(class) && (!class.secrets.is_empty() || sent.classes.contains(class));
        ensure!(classes.iter().all(is_sound), "a label names no secret, or a holder that has had none");
        let (mut end, mut total) = (0, 0);
        for run in runs {
            let fits = class_of(origin(run.class, 0)) == run.class;
            let class = classes.get(run.class as usize).filter(|_| fits).context("a label has no class")?;
            let (places, source) = (places_of(run), source_of(run));
            ensure!(end <= places.start && !places.is_empty(), "labels overlap, or are out of order");
            ensure!(source.end == origin_place(source.end), "a label is on memory that does not exist");
            (end, total) = (places.end, total + run.length);
            ensure!(total <= MOST_LABELLED, "more than {MOST_LABELLED} bytes are labelled");
            self.labelled_places(&places, sent)?;
            if class.is_held_by(home) && (class.parcel.is_empty() || class.is_unlabelled()) {
                let kept = around(sent, &source).map(|run| &sent.classes[run.class as usize]);
                ensure!(
                    kept.is_some_and(|kept| kept.is_held_by(home)
                        && (&kept.secrets, kept.heap) == (&class.secrets, class.heap)),
                    "it gives another label to bytes that stayed at home"
                );
            }
        }
        Ok(())
    }

    /// Refilling writes whatever is labelled, whether or not the program could have.
    fn labelled_places(&self, places: &Range<u64>, sent: &Labelling) -> Result<()> {
        ensure!(overlap(places, &regs::gpr(regs::RSP)).is_none(), "the stack pointer is labelled");
        let is_fixed = |mapping: &Mapping| mapping.kind == Kind::Shared || mapping.is_read_only_file();
        let mut parts = self.process.memory.mappings.within(places).into_iter();
        ensure!(
            parts.all(|(part, mapping)| !is_fixed(&mapping) || around(sent, &part).is_some()),
            "it labels shared memory, or file-backed code or constants"
        );
        Ok(())
    }
}

/// The run that has all of these places.
fn around<'a>(labelling: &'a Labelling, wanted: &Range<u64>) -> Option<&'a Run> {
    let index = labelling.runs.partition_point(|run| run.place <= wanted.start).checked_sub(1)?;
    Some(&labelling.runs[index]).filter(|run| wanted.end <= places_of(run).end)
}
