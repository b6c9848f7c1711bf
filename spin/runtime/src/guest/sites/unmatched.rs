//! Warning of a summary that seems to have missed its function.

use summary::Function;

use crate::guest::Process;
use crate::stderr::say;

impl Process {
    /// Reports the entries of the user's own summaries that have matched nothing: those for an object that
    /// has just been loaded, or else all of them. A shipped summary that is listed is checked on loading only.
    pub fn warn_of_summaries(&mut self, loaded: Option<&str>) {
        let is_due = |function: &Function| {
            loaded.is_none_or(|name| function.object.is_some() && function.matches_object(name))
        };
        let is_listed = |name| self.view.secrets.values().any(|secret| secret.release.contains(name));
        let summaries = self.view.summaries.iter();
        for summary in
            summaries.filter(|summary| summary.is_users() || loaded.is_some() && is_listed(&summary.name))
        {
            for (index, function) in summary.functions.iter().enumerate() {
                if !is_due(function)
                    || self.sites.has(function)
                    || self.sites.is_for_another_build(function)
                    || !self.sites.warned.insert((summary.name.clone(), index))
                {
                    continue;
                }
                let symbols = function.symbols.join(" or ");
                let cause = match (loaded, &function.object) {
                    (Some(name), _) => format!("{name} has no function {symbols}"),
                    (None, Some(object)) => format!("no {object} with {symbols} has been loaded"),
                    (None, None) => format!("nothing loaded has a function {symbols}"),
                };
                say(&format!(
                    "warning: an entry of the summary {} matches nothing: {cause}; correct its `object` or `symbol`",
                    summary.name
                ));
            }
        }
    }

    /// At a refusal or the end, when a summary that has not matched is too late. A process that has had
    /// no secret, such as a shell that starts the program, needed none.
    pub fn warn_of_unused_summaries(&mut self) {
        if self.memory.is_private || self.secrets.classes.iter().any(|class| !class.secrets.is_empty()) {
            self.warn_of_summaries(None);
        }
    }
}
