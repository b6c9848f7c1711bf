//! The loop that runs one thread of the program, natively or tracked, and passes each exit to its handler.
//!
//! A handler may return an [`Action`]. [Home](home) and [a twin](twin) differ in how they carry those out, and in how
//! they make system calls.

mod errand;
mod home;
mod shared;
mod twin;

use fastpath::FastPath;
use taint::Exit;
use taint::layout::PAGE;

use crate::events::{Event, announce};
use crate::guest::action::{need, stop};
use crate::guest::role::{Home, Role, Twin};
use crate::guest::task::{Linger, SLICE};
use crate::guest::{Action, Process, Step, Task};
use crate::platform::signal::Info;
use crate::platform::stub::{self, AUDIT_ARCH_X86_64, SYS_USER_DISPATCH};
use crate::platform::switch;
use crate::platform::sys::extent;
use crate::{secrets, stderr, summaries, visit};

const SEGV_ACCERR: i32 = 2;

trait Side: Sized {
    /// The thread has just executed `syscall`: natively, if there is a `trap`.
    fn make_system_call(task: &mut Task, trap: Option<&Info>) -> Step;

    /// For a thread that is going native.
    fn open_fast_path(task: &mut Task) -> Option<FastPath>;

    /// Runs between any two stretches of the program.
    fn attend_to_signals(task: &mut Task) -> Step;

    /// Runs before each handler and each action.
    fn erase_frames(_: &Task) {}

    /// One action may lead to another.
    fn act(task: &mut Task, action: Action) -> Step;

    fn see_through(task: &mut Task, mut step: Step) {
        while let Err(action) = step {
            Self::erase_frames(task);
            step = Self::act(task, action);
        }
    }

    fn run(task: &mut Task) -> ! {
        loop {
            while let step @ Err(_) = Self::attend_to_signals(task) {
                Self::see_through(task, step);
            }
            if task.needs_tracking() || !task.process.allows_native() {
                let exit = run_tracked(task, summaries::is_stepping(task));
                // After any other exit, the same instruction is to be tried again at once.
                let may_give_way =
                    matches!(exit, Exit::Budget | Exit::Syscall | Exit::Hook | Exit::Foreign { .. });
                let step = handle_exit::<Self>(task, exit);
                Self::see_through(task, step);
                if may_give_way {
                    give_way(task);
                }
            } else {
                let step = run_native::<Self>(task);
                Self::see_through(task, step);
            }
        }
    }
}

pub fn run(task: &mut Task) -> ! {
    match task.process.role {
        Role::Home(_) => Home::run(task),
        Role::Twin(_) => Twin::run(task),
    }
}

/// How long to run tracked before thinking again.
fn budget(task: &Task) -> u32 {
    match task.linger.remaining {
        _ if task.process.settings.always_track || !task.calls.is_empty() => SLICE,
        0 if task.passed_hook.is_some() => 1,
        0 => SLICE / 16,
        remaining => remaining.min(SLICE),
    }
}

fn run_native<S: Side>(task: &mut Task) -> Step {
    if let Err(errno) = task.process.memory.lock() {
        return stop(format!("cannot lock pages that hold secrets ({errno}); raise vm.max_map_count"));
    }
    task.was_tracked = false;
    task.end_isolating_next();
    task.process.note_progress();
    announce(task, Event::Native);
    let fast_path = task.process.stubs.any().then(|| S::open_fast_path(task));
    task.tcb.going_native();
    // SAFETY: entering the program and returning from it use only the thread's own block and the copy.
    let trap = unsafe {
        task.process.unlocked(|| match &fast_path {
            Some(fast_path) => stub::run_native(task.tcb, &mut task.cpu, fast_path.as_ref()),
            None => switch::run_native(task.tcb, &mut task.cpu),
        })
    };
    if let Some(Some(used)) = fast_path {
        (0..used.done.get().min(SLICE.ilog2().into())).for_each(|_| task.linger.paused());
        task.process.role.home().fast_path.stays_on_root.update(|stays| stays && used.stays_on_root.get());
    }
    // One that steps itself would never get through a stub that always started again.
    if !stub::is_stepping(&task.cpu) {
        task.cpu.rip = task.process.stubs.outside_stubs(task.cpu.rip);
    }
    stderr::note_place(task.cpu.rip);
    let Some(trap) = trap else { return Ok(()) };
    S::erase_frames(task);
    let memory = &task.process.memory;
    match (trap.signal, trap.code) {
        (libc::SIGSYS, SYS_USER_DISPATCH) if (trap.rest[0] >> 32) as u32 != AUDIT_ARCH_X86_64 => {
            stop("`int 0x80` makes a 32-bit system call, which Spin does not run")
        }
        (libc::SIGSYS, SYS_USER_DISPATCH) => {
            task.linger.paused();
            S::make_system_call(task, Some(&trap))
        }
        (libc::SIGTRAP, libc::SI_KERNEL) if memory.patches.is_breakpoint(task.cpu.rip - 1) => {
            task.cpu.rip -= 1;
            summaries::at_hook(task)
        }
        (libc::SIGSEGV, _) if memory.heap_at(&extent(trap.address, 1)).is_some() => {
            memory.open(&extent(trap.address, 1));
            summaries::restart_allocator(task, trap.address);
            summaries::restart_string_function(task);
            task.linger.touched();
            Ok(())
        }
        // Another thread may have opened the page since. Tracked, the fault comes again if it is real.
        (libc::SIGSEGV, SEGV_ACCERR) if memory.labels().has_admitted() => {
            memory.open(&extent(trap.address, 1));
            task.linger.touched();
            if let Some(caller) = summaries::restart_string_function(task) {
                visit::isolate_copy_by(task, caller);
            }
            Ok(())
        }
        _ => Err(Action::Fault(trap.into())),
    }
}

fn run_tracked(task: &mut Task, stepping: bool) -> Exit {
    if !std::mem::replace(&mut task.was_tracked, true) {
        task.process.tracer.tracked_stretches += 1;
    }
    announce(task, Event::Tracked);
    if task.process.is_threaded() {
        task.process.publish_descriptors();
    }
    let budget = budget(task);
    let (rip, sp) = (task.cpu.rip, task.sp());
    let forbidden = summaries::forbidden_branches(task);
    let Process { memory, sites, study, .. } = &mut *task.process;
    memory.engine.forbid_branches(forbidden);
    if !study.is_on() {
        sites.nested.follow(&task.calls, &mut memory.engine);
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
    stderr::note_place(task.cpu.rip);
    print_listings(&mut task.process);
    summaries::update_calls(task, (rip, sp), written);
    if !matches!(exit, Exit::Hook) {
        summaries::drop_overrun_calls(task);
    }
    if let Exit::Budget = exit {
        task.linger.spent(if stepping { 1 } else { budget }, !task.calls.is_empty());
    }
    exit
}

/// For `--list-translations`.
fn print_listings(Process { memory, objects, settings, .. }: &mut Process) {
    for (address, listing) in memory.engine.listings.iter_mut().flat_map(|new| new.drain(..)) {
        let place = objects.describe(&[address]);
        if settings.listed.as_ref().is_some_and(|wanted| place.contains(wanted)) {
            stderr::say(&format!("translated {place}:\n{listing}"));
        }
    }
}

fn handle_exit<S: Side>(task: &mut Task, exit: Exit) -> Step {
    if let Exit::Hook = exit {
        task.linger.spent(Linger::SHORTEST / 4, !task.calls.is_empty());
        // It moves no value with padding to the runtime's heap, so no dead frame can get there.
        if summaries::at_allocator(task)? {
            return Ok(());
        }
    }
    if !matches!(exit, Exit::Budget) {
        S::erase_frames(task);
    }
    match exit {
        Exit::Budget => Ok(()),
        Exit::Syscall => {
            announce(task, Event::Native);
            task.linger.paused();
            S::make_system_call(task, None)
        }
        Exit::Hook => summaries::at_hook(task),
        Exit::Foreign { needs } => need(&needs),
        Exit::FirstLabel { page } => allow_labels_on(task, page),
        Exit::Fault { info, .. } => {
            let info = Info::from(info);
            let (memory, place) = (&task.process.memory, extent(info.address, 1));
            match memory.absent_heap_at(&place) {
                _ if info.signal != libc::SIGSEGV => Err(Action::Fault(info.into())),
                Some(heap) => Err(Action::NeedHeap(heap)),
                _ if memory.open(&place) => {
                    // Going native would lock the page again, and an instruction under a breakpoint would never run.
                    if !task.needs_tracking() {
                        task.linger.remaining = 1;
                    }
                    Ok(())
                }
                _ => Err(Action::Fault(info.into())),
            }
        }
        // A move would rely on the labels, which may be what it hit.
        Exit::Strayed => visit::abandon(task, &anyhow::anyhow!("the program wrote to Spin's own memory")),
        Exit::Stop { .. } if summaries::allow_branch(task)? => Ok(()),
        Exit::Stop { label, .. } if summaries::note_branch(task, label) => Ok(()),
        Exit::Stop { reason, label } => {
            // Which instruction it is depends on how the call has branched.
            let is_hidden = task.traced_call().is_some() && !task.process.study.is_on();
            let reason = if is_hidden {
                "an instruction in the call, which `--study` shows, is not allowed"
            } else {
                &reason
            };
            match task.process.secrets.names(label).as_slice() {
                [] => stop(reason),
                names => {
                    announce(task, Event::Obstacle(label));
                    stop(format!("{reason} ({})", secrets::describe(&task.process.view, names)))
                }
            }
        }
    }
}

/// Lets a page have labels, unless other processes or a file would get its bytes.
fn allow_labels_on(task: &mut Task, page: u64) -> Step {
    if !task.process.memory.is_shared(&extent(page, PAGE)) {
        visit::note_tripwire_users(task);
        task.process.memory.freeze_title(&extent(page, PAGE));
        task.process.memory.labels_mut().admit(page);
        return Ok(());
    }
    let runs = task.process.memory.labels().all_runs();
    if runs.iter().all(|run| task.process.secrets.has_no_secret(run.label))
        && let Some(reason) = visit::tripwire_reason(task)
    {
        return stop(reason);
    }
    let secrets = task.process.describe_secrets_in(&runs);
    stop(format!("a store to shared memory would let labelled bytes out (the process has {secrets})"))
}

/// Lets a waiting thread run.
fn give_way(task: &mut Task) {
    if let Some(turn) = task.process.turn_of_another().filter(|_| task.may_pause()) {
        task.activity().tracking = task.needs_tracking();
        // SAFETY: it only waits on a futex.
        unsafe { task.unlocked(turn) };
        task.activity().tracking = false;
    }
}
