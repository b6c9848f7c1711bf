//! Explains a trace to someone who is writing a policy.

#![forbid(unsafe_code)]

mod allow;
mod cause;
mod suggest;
mod trace;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Formatter};

use anyhow::{Context, Result, bail};

pub use self::cause::{Cause, Name, Passage};
use self::suggest::{calls, suggest};
use self::trace::Event;
pub use self::trace::{Output, Trace, Verdict};

const STUDY: &str = "run it again with `spin --policy FILE --study --trace FILE`";

impl Trace {
    /// The summary to consider for the first secret that has one, or else for the first stop.
    pub fn suggestion(&self) -> Result<String> {
        if !self.is_studied() {
            bail!("this trace has no detail of functions; {STUDY}");
        }
        let mut reasons = Vec::new();
        for secret in self.offenders() {
            match suggest(&self.events, secret) {
                Ok(summary) => return Ok(summary),
                Err(reason) => reasons.push(format!("; for \"{secret}\", {reason}")),
            }
        }
        let draft = self.causes().find_map(Cause::draft);
        draft.with_context(|| format!("there is no release to suggest{}", reasons.concat()))
    }

    fn causes(&self) -> impl Iterator<Item = &Cause> {
        self.events
            .iter()
            .filter_map(|event| if let Event::Cause(cause) = event { Some(cause) } else { None })
    }

    fn is_studied(&self) -> bool {
        self.events.iter().any(|event| matches!(event, Event::Study {}))
    }

    fn offenders(&self) -> BTreeSet<&String> {
        let secrets = self.events.iter().filter_map(|event| match event {
            Event::Offence { secrets, .. } => Some(secrets),
            _ => None,
        });
        secrets.flatten().collect()
    }

    /// Moves by route and cause, in the order of their first occurrence.
    fn moves(&self, f: &mut Formatter) -> fmt::Result {
        let (mut groups, mut places) = (BTreeMap::new(), BTreeMap::<_, BTreeSet<String>>::new());
        let is_studied = self.is_studied();
        for (index, event) in self.events.iter().enumerate() {
            match event {
                Event::Migrate { from, to, cause, function, bytes } => {
                    let route = (from, to, cause);
                    places.entry(route).or_default().extend(function.clone().filter(|_| !is_studied));
                    let (_, count, total) = groups.entry(route).or_insert((index, 0, 0u64));
                    (*count, *total) = (*count + 1, total.saturating_add(*bytes));
                }
                Event::Depart { domain, to, cause, function, inside } => {
                    let place = if inside.is_empty() { function.clone() } else { inside.join(" < ") };
                    places.entry((domain, to, cause)).or_default().insert(place);
                }
                _ => {}
            }
        }
        let mut groups = Vec::from_iter(groups);
        groups.sort_by_key(|(_, (first, ..))| *first);
        writeln!(f, "Moves{}", if groups.is_empty() { ": none" } else { "" })?;
        for (route @ (from, to, cause), (_, count, bytes)) in groups {
            writeln!(f, "  {count} from {from} to {to}, for {cause} ({bytes} bytes)")?;
            places.get(&route).into_iter().flatten().try_for_each(|place| writeln!(f, "      in {place}"))?;
        }
        Ok(())
    }

    /// A section with a line for each event that has one, repeats being counted.
    fn list(&self, f: &mut Formatter, title: &str, line: impl Fn(&Event) -> Option<String>) -> fmt::Result {
        let mut lines = BTreeMap::new();
        for (index, line) in self.events.iter().filter_map(line).enumerate() {
            lines.entry(line).or_insert((index, 0)).1 += 1;
        }
        let mut lines = Vec::from_iter(lines);
        lines.sort_by_key(|(_, (first, _))| *first);
        if !lines.is_empty() {
            writeln!(f, "\n{title}")?;
        }
        lines.iter().try_for_each(|(line, (_, count))| match count {
            1 => writeln!(f, "  {line}"),
            _ => writeln!(f, "  {line} ({count} times)"),
        })
    }

    /// The functions that handled a secret, with the most revealing thing that each wrote.
    fn functions(&self, f: &mut Formatter, secret: &String) -> fmt::Result {
        let mut functions: BTreeMap<_, Option<Verdict>> = BTreeMap::new();
        for call in calls(&self.events, secret) {
            let worst = functions.entry((&call.object, &call.symbol)).or_default();
            *worst = call.outputs.iter().map(|output| output.verdict).chain(*worst).min();
        }
        let none = if functions.is_empty() { ": none seen" } else { "" };
        writeln!(f, "\nFunctions that handled \"{secret}\"{none}")?;
        functions.into_iter().try_for_each(|((object, symbol), verdict)| {
            let did = match verdict {
                None => "was given labelled bytes",
                Some(Verdict::Copy) => "wrote what may be a copy or an encoding",
                Some(Verdict::Unsure) => "wrote labelled bytes",
                Some(Verdict::Reworked) => "wrote a digest of a digest",
                Some(Verdict::Digest) => "wrote a digest",
            };
            writeln!(f, "  {:<48} {did}", format!("{symbol} ({object})"))
        })
    }
}

impl fmt::Display for Trace {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let has_end = self.events.iter().any(|event| matches!(event, Event::Exit {} | Event::Stop { .. }));
        if self.is_cut || !has_end {
            writeln!(
                f,
                "This trace is cut short: the program is still running or was killed, or the trace or its disk is full.\n"
            )?;
        }
        self.moves(f)?;
        self.list(f, "Releases", |event| {
            let Event::Release { function, secrets, bytes } = event else { return None };
            Some(format!("{bytes} bytes from {function}, computed from {}", secrets.join(" and ")))
        })?;
        self.list(f, "Refusals", |event| match event {
            Event::Refuse { call, reason, function } => Some(format!("{call} in {function}: {reason}")),
            Event::Stop { reason, function } => {
                Some(format!("stopped in {}: {reason}", function.as_deref().unwrap_or("Spin")))
            }
            _ => None,
        })?;
        self.list(f, "Failed visits", |event| {
            let Event::Fault { peer, reason } = event else { return None };
            Some(format!("to {peer}: {reason}"))
        })?;
        if !self.is_studied() {
            return writeln!(f, "\nFor where labels came from, and which functions handled them, {STUDY}.");
        }
        self.list(f, "Where labels came from", |event| {
            let Event::Read { domain, secrets, call, resource, function } = event else { return None };
            Some(format!("{}: {call} of {resource} at {domain}, in {function}", secrets.join(" and ")))
        })?;
        let handled = self.events.iter().flat_map(|event| match event {
            Event::Read { secrets, .. } | Event::Call(trace::Call { secrets, .. }) => &secrets[..],
            _ => &[],
        });
        handled.collect::<BTreeSet<_>>().into_iter().try_for_each(|secret| self.functions(f, secret))?;
        self.causes().take(1).try_for_each(|cause| write!(f, "{cause}"))?;
        self.offenders().into_iter().try_for_each(|secret| match suggest(&self.events, secret) {
            Ok(summary) => write!(f, "\nA release to consider for \"{secret}\"\n{summary}"),
            Err(reason) => writeln!(f, "\nNo release to suggest for \"{secret}\": {reason}."),
        })
    }
}
