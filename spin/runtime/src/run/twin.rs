//! How a twin carries out actions: it can do none of them itself, so it notes each in its report and goes home, if it may.

use fastpath::FastPath;
use taint::Exit;
use wire::delta::Errand;

use super::{Side, handle_exit, run_tracked, shared};
use crate::guest::migration::report::Report;
use crate::guest::role::Twin;
use crate::guest::{Action, Step, Task};
use crate::platform::signal::Info;
use crate::platform::sys::{self, extent};
use crate::{signals, syscall, visit};

impl Side for Twin {
    /// No call is counted towards a stub, since a twin's code must stay as it is at home.
    fn make_system_call(task: &mut Task, _: Option<&Info>) -> Step {
        syscall::twin::handle(task)
    }

    fn open_fast_path(_: &mut Task) -> Option<FastPath> {
        None
    }

    fn attend_to_signals(task: &mut Task) -> Step {
        visit::check_strays(&task.process)?;
        if report(task).broke_pipe && task.is_confined() {
            // Any errand takes the signal home, where it may end the process.
            visit::send_errand(
                task,
                Errand { rax: libc::SYS_getpid as u64, arguments: vec![0; 6], ..Errand::default() },
            );
        }
        signals::heed_recall(task)
    }

    fn act(task: &mut Task, action: Action) -> Step {
        if task.is_confined() || !task.process.migration.stray_traces.is_empty() {
            return act_in_place(task, action);
        }
        let cause = match action {
            Action::Block(stall) => {
                task.process.migration.deferred.stall = Some(stall);
                syscall::call_name(task).to_owned()
            }
            Action::Visit(visit) => visit.cause,
            Action::GoHome(cause) => cause,
            Action::Errand => syscall::call_name(task).to_owned(),
            Action::AwaitThread => "another thread".to_owned(),
            Action::Need { holes, .. } => match visit::withheld_places(task, &holes) {
                // Home meets the same instruction, and sees to it: only its policy has every secret.
                places if places.is_empty() => visit::bytes_cause(task, &holes),
                places => {
                    report(task).needs_withheld = places;
                    "an argument or a variable".to_owned()
                }
            },
            Action::NeedHeap(heap) => {
                let process = &mut *task.process;
                if process.class_of_heap(heap).is_some_and(|it| !it.lost && it.holder == process.view.home) {
                    process.role.need_shared_memory();
                }
                visit::heap_cause(task, heap)
            }
            Action::Fault(info)
                if info.signal == libc::SIGSEGV
                    && task.process.memory.is_shared(&extent(info.address, 1)) =>
            {
                task.process.role.need_shared_memory()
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

/// Going home would show what a call has copied by branching.
fn act_in_place(task: &mut Task, action: Action) -> Step {
    let need = match action {
        Action::Stop(reason) => visit::stop_in_place(task, reason),
        _ if !task.process.migration.stray_traces.is_empty() => return visit::check_strays(&task.process),
        Action::Block(stall) => return syscall::errand::twin::send(task, Some(stall)),
        Action::Errand => return syscall::errand::twin::send(task, None),
        Action::GoHome(cause) => cause,
        Action::AwaitThread => return visit::give_up_visit(task),
        Action::Visit(visit) => visit.cause,
        Action::Need { holes, .. } => match visit::withheld_places(task, &holes) {
            places if places.is_empty() => format!("bytes of {}", task.process.describe_secrets_in(&holes)),
            places => return visit::fetch_withheld(task, places),
        },
        Action::NeedHeap(heap) => visit::heap_cause(task, heap),
        Action::Fault(info) if task.process.memory.is_shared(&extent(info.address, 1)) => {
            let exit = shared::run_instruction(task, |task| run_tracked(task, true))?;
            // A second fault there would be for bytes that were not foreseen.
            match exit {
                Exit::Fault { info, .. }
                    if task.process.memory.is_shared(&extent(Info::from(info).address, 1)) =>
                {
                    "this use of shared memory".to_owned()
                }
                exit => return handle_exit::<Twin>(task, exit),
            }
        }
        Action::Fault(info) => {
            task.process.memory.require_files(&extent(info.address, 1));
            format!("signal {}", info.signal)
        }
    };
    visit::cannot_leave(task, &need)
}

fn report(task: &mut Task) -> &mut Report {
    &mut task.process.role.twin().report
}
