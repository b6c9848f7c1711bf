//! How a twin carries out actions: it can do none of them itself, so it notes each in its report and goes home.

use super::Side;
use crate::guest::migration::Twin;
use crate::guest::migration::report::Report;
use crate::guest::{Action, Step, Task};
use crate::platform::signal::Info;
use crate::platform::sys::{self, extent};
use crate::{signals, syscall, visit};

impl Side for Twin {
    fn attend_to_signals(task: &mut Task) -> Step {
        signals::heed_recall(task)
    }

    fn act(task: &mut Task, action: Action) -> Step {
        let cause = match action {
            Action::Block(stall) => {
                task.process.migration.deferred.stall = Some(stall);
                syscall::call_name(task).to_owned()
            }
            Action::Visit(visit) => visit.cause,
            Action::GoHome(cause) => cause,
            Action::Fetch(places) => return visit::fetch_withheld(task, places),
            Action::Fault(info)
                if info.signal == libc::SIGSEGV
                    && task.process.memory.is_shared(&extent(info.address, 1)) =>
            {
                task.process.migration.need_shared_memory()
            }
            Action::Fault(info) => {
                task.process.memory.require_files(&extent(info.address, 1));
                let address = if signals::address_label(task, &info).is_public() { info.address } else { 0 };
                report(task).fault = Some(Info::new(info.signal, info.code, address));
                "fault".to_owned()
            }
            Action::Stop(reason) => {
                report(task).stop = Some(reason);
                visit::go_home(task, "stop".to_owned());
                // Home has sent the process back, where it should have ended it.
                sys::exit(crate::FAILURE)
            }
        };
        visit::go_home(task, cause);
        Ok(())
    }
}

fn report(task: &mut Task) -> &mut Report {
    &mut task.process.migration.twin().expect("only a twin runs this loop").report
}
