//! The loop that runs one thread of the program, natively or tracked, and passes each exit to its handler.

use taint::Exit;
use taint::layout::PAGE;

use crate::guest::task::{Linger, SLICE};
use crate::guest::{Process, Task};
use crate::platform::signal::Info;
use crate::platform::stub::{self, SYS_USER_DISPATCH};
use crate::platform::switch;
use crate::platform::sys::extent;
use crate::{secrets, signals, summaries, syscall, trace, visit};

const SEGV_ACCERR: i32 = 2;

pub fn run(task: &mut Task) -> ! {
    loop {
        take_report(task);
        if let Some(stall) = task.stall.take() {
            syscall::resume_call(task, stall);
            continue;
        }
        signals::deliver_pending(task);
        if task.needs_tracking() || !task.process.allows_native() {
            run_tracked(task);
        } else {
            run_native(task);
        }
    }
}

/// How long to run tracked before thinking again.
fn budget(task: &Task) -> u32 {
    match task.linger.remaining {
        _ if task.process.always_track || !task.calls.is_empty() => SLICE,
        0 if task.passed_hook.is_some() => 1,
        0 => SLICE / 16,
        remaining => remaining,
    }
}

fn run_native(task: &mut Task) {
    if let Err(errno) = task.process.memory.lock() {
        visit::stop(task, &format!("cannot lock pages that hold secrets ({errno}); raise vm.max_map_count"));
    }
    task.was_tracked = false;
    trace::mode(task, false);
    task.tcb.going_native();
    let trap = if !task.process.stubs.any() {
        // SAFETY: entering the program and returning from it use only the thread's own block.
        unsafe { task.process.unlocked(|| switch::run_native(task.tcb, &mut task.cpu)) }
    } else if syscall::open_fast_path(task) {
        // There is no other thread to let in.
        let trap = stub::run_native(task.tcb, &mut task.cpu, Some(&task.process.fast_path));
        (0..task.process.fast_path.done.take().min(SLICE.ilog2().into())).for_each(|_| task.linger.paused());
        trap
    } else {
        // SAFETY: as above.
        unsafe { task.process.unlocked(|| stub::run_native(task.tcb, &mut task.cpu, None)) }
    };
    // One that steps itself would never get through a stub that always started again.
    if !stub::is_stepping(&task.cpu) {
        task.cpu.rip = task.process.stubs.outside_stubs(task.cpu.rip);
    }
    let Some(trap) = trap else { return };
    let memory = &task.process.memory;
    match (trap.signal, trap.code) {
        (libc::SIGSYS, SYS_USER_DISPATCH) => {
            task.linger.paused();
            syscall::handle_trap(task, &trap);
        }
        (libc::SIGTRAP, libc::SI_KERNEL) if memory.patches.is_breakpoint(task.cpu.rip - 1) => {
            task.cpu.rip -= 1;
            summaries::at_hook(task);
        }
        // Another thread may have opened the page since. Tracked, the fault comes again if it is real.
        (libc::SIGSEGV, SEGV_ACCERR) if memory.labels().has_admitted() => {
            memory.open(&extent(trap.address, 1));
            summaries::restart_string_function(task);
            task.linger.touched();
        }
        _ => signals::fault(task, trap),
    }
}

fn run_tracked(task: &mut Task) {
    if !std::mem::replace(&mut task.was_tracked, true) {
        task.process.tracked_stretches += 1;
        task.process.migration.predictor.needed_here();
    }
    trace::mode(task, true);
    let budget = budget(task);
    let (stepping, sp) = (summaries::is_stepping(task), task.sp());
    let Process { memory, sites, study, .. } = &mut *task.process;
    if !study.is_on() {
        sites.rest_hooks(&task.calls, memory);
    }
    memory.engine.set_lowest_sp(sp);
    if task.passed_hook.take() == Some(task.cpu.rip) {
        memory.engine.pass_hook();
    }
    let (exit, written) = if stepping {
        memory.step_tracked(&mut task.cpu)
    } else {
        (memory.run_tracked(&mut task.cpu, budget), None)
    };
    summaries::update_calls(task, written);
    match exit {
        Exit::Budget => {
            task.linger.spent(if stepping { 1 } else { budget });
            give_way(task);
        }
        Exit::Syscall => {
            trace::mode(task, false);
            task.linger.paused();
            syscall::handle(task);
            give_way(task);
        }
        Exit::Hook => {
            task.linger.spent(Linger::SHORTEST / 4);
            summaries::at_hook(task);
            give_way(task);
        }
        Exit::Foreign { needs } => {
            visit::go_to_bytes(task, &needs);
            give_way(task);
        }
        Exit::FirstLabel { page } => allow_labels_on(task, page),
        Exit::Fault { info, .. } => {
            let info = Info::from(info);
            if info.signal != libc::SIGSEGV || !task.process.memory.open(&extent(info.address, 1)) {
                signals::fault(task, info);
            }
        }
        // A move would rely on the labels, which may be what it hit.
        Exit::Strayed => visit::abandon(task, &anyhow::anyhow!("the program wrote to Spin's own memory")),
        Exit::Stop { reason, label } => match task.process.secrets.names(label).as_slice() {
            [] => visit::stop(task, &reason),
            names => {
                visit::stop(task, &format!("{reason} ({})", secrets::describe(&task.process.view, names)))
            }
        },
    }
}

/// Lets a page have labels, unless other processes or a file would get its bytes.
fn allow_labels_on(task: &mut Task, page: u64) {
    if !task.process.memory.is_shared(&extent(page, PAGE)) {
        visit::note_tripwire_users(task);
        task.process.memory.freeze_title(&extent(page, PAGE));
        return task.process.memory.labels_mut().admit(page);
    }
    let names = task.process.secrets.names_in(&task.process.memory.labels().all_runs());
    let secrets = secrets::describe(&task.process.view, &names);
    visit::stop(
        task,
        &format!("a store to shared memory would let labelled bytes out (the process has {secrets})"),
    );
}

/// Lets a waiting thread run, once the visit that may just have ended has had all its effects.
fn give_way(task: &mut Task) {
    take_report(task);
    if task.process.is_wanted() && !task.is_scrubbing() {
        task.activity().tracking = task.needs_tracking();
        // SAFETY: nothing is done meanwhile.
        unsafe { syscall::unlocked(task, || ()) };
        task.activity().tracking = false;
    }
}

/// Does what a twin has left for home to do.
fn take_report(task: &mut Task) {
    let Some((peer, mut report)) = task.report.take() else { return };
    if let Some(deferred) = report.deferred.take() {
        syscall::follow_up(task, deferred);
    }
    visit::tell_of_report(task, &peer, &report);
    if !report.stop.is_empty() {
        visit::stop(task, &report.stop);
    }
    if report.sent == libc::SIGPIPE {
        signals::send_at_home(task, report.sent);
    }
    if let Some(wanted) = report.wanted {
        visit::fetch_for_reader(task, wanted);
        take_report(task);
    }
    if let Some(fault) = report.fault.filter(|fault| (1..=64).contains(&fault.signal)) {
        signals::fault(task, Info::new(fault.signal, fault.code, fault.address));
    }
}
